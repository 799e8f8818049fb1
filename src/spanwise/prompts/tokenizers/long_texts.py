"""Tokenises no more of a text than a prompt can use. A tokenizer takes hundreds of bytes of memory for each token."""

from collections.abc import Callable
from typing import NamedTuple

from spanwise.utils import preparation

WINDOW = 1 << 14  # characters
LIGHT_WINDOWS = 8
CUT_TOKENS = 128  # an upper bound on the tokens that change when a text is cut
BYTES_PER_TOKEN, BYTES_PER_TEXT_BYTE = 400, 60

Encode = Callable[[str], list[int]]


class Measure(NamedTuple):
    """The part of a text that is worth tokenising."""

    text: str
    tokens: int
    """An estimate of the number of tokens in `text`."""
    is_over: bool
    """Whether the whole text certainly has more tokens than the limit."""


def measured(text: str, encode: Encode, most: float, from_end: bool = False) -> Measure:
    """Counts a text's tokens a window at a time, and stops once there are certainly over `most`.

    In that case it returns enough of the text's start (or end) to give the same `most` tokens as the whole text would.
    """
    if len(text) <= WINDOW:
        return Measure(text, len(text.encode()), False)
    taken = tokens = windows = 0
    while taken < len(text):
        if windows >= LIGHT_WINDOWS:
            preparation.mark_heavy()
        start, taken = taken, _next_cut(text, taken, from_end)
        window = text[len(text) - taken : len(text) - start] if from_end else text[start:taken]
        tokens, windows = tokens + len(encode(window)), windows + 1
        if tokens - windows * CUT_TOKENS > most and taken < len(text):
            return Measure(text[-taken:] if from_end else text[:taken], tokens, True)
    return Measure(text, tokens, False)


def encoded(measure: Measure, encode: Encode) -> list[int]:
    """Tokenises a measured text, and claims the tokenizer's scratch memory meanwhile."""
    with preparation.scratch(
        measure.tokens * BYTES_PER_TOKEN + len(measure.text.encode()) * BYTES_PER_TEXT_BYTE, "prompt"
    ):
        return encode(measure.text)


def _next_cut(text: str, taken: int, from_end: bool) -> int:
    """The characters taken after one more window. It cuts before a space if it can, where tokens split anyway."""
    if len(text) - taken <= WINDOW:
        return len(text)
    if from_end:
        space = text.find(" ", len(text) - taken - WINDOW, len(text) - taken - WINDOW // 2)
        return taken + WINDOW if space < 0 else len(text) - space
    space = text.rfind(" ", taken + WINDOW // 2, taken + WINDOW)
    return taken + WINDOW if space < 0 else space
