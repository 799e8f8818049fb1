"""Tokenises no more of a text than a prompt can use. A tokenizer takes hundreds of bytes of memory for each token."""

from collections.abc import Callable
from typing import NamedTuple

from spanwise.utils import preparation

WINDOW = 1 << 14  # characters
LIGHT_WINDOWS = 8
CUT_TOKENS = 128  # more than a cut through a text changes of its tokens
BYTES_A_TOKEN, BYTES_A_BYTE = 400, 60

Encode = Callable[[str], list[int]]


class Measure(NamedTuple):
    text: str
    tokens: int
    """About how many it has."""
    is_over: bool
    """Whether it surely has more than were asked about."""


def measured(text: str, encode: Encode, most: float, from_end: bool = False) -> Measure:
    """The text or, if it has over `most` tokens, enough of its start or end to hold those as the whole text would."""
    if len(text) <= WINDOW:
        return Measure(text, len(text.encode()), False)
    taken = tokens = windows = 0
    while taken < len(text):
        if windows >= LIGHT_WINDOWS:
            preparation.working_hard()
        start, taken = taken, _next_cut(text, taken, from_end)
        window = text[len(text) - taken : len(text) - start] if from_end else text[start:taken]
        tokens, windows = tokens + len(encode(window)), windows + 1
        if tokens - windows * CUT_TOKENS > most and taken < len(text):
            return Measure(text[-taken:] if from_end else text[:taken], tokens, True)
    return Measure(text, tokens, False)


def encoded(measure: Measure, encode: Encode) -> list[int]:
    with preparation.scratch(measure.tokens * BYTES_A_TOKEN + len(measure.text.encode()) * BYTES_A_BYTE, "prompt"):
        return encode(measure.text)


def _next_cut(text: str, taken: int, from_end: bool) -> int:
    """How many characters a further window brings it to. It cuts before a space if it can, where tokens part anyway."""
    if len(text) - taken <= WINDOW:
        return len(text)
    if from_end:
        space = text.find(" ", len(text) - taken - WINDOW, len(text) - taken - WINDOW // 2)
        return taken + WINDOW if space < 0 else len(text) - space
    space = text.rfind(" ", taken + WINDOW // 2, taken + WINDOW)
    return taken + WINDOW if space < 0 else space
