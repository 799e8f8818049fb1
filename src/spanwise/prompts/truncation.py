"""Truncates prompts. `side` is the end that is cut off."""

from collections.abc import Sequence
from dataclasses import replace

from spanwise.core.errors import InvalidInputError
from spanwise.core.span import Encoded, Prompt


def truncated(whole: Prompt, keep: int, side: str, opening: Sequence[int] = (), closing: Sequence[int] = ()) -> Prompt:
    """Cuts a prompt to `keep` positions, keeping its `opening` or `closing` special tokens if it has them."""
    ids = whole.token_ids
    if side == "left":
        prefix = min(keep, len(opening)) if ids[: len(opening)] == list(opening) else 0
    else:
        prefix = keep - (min(keep, len(closing)) if ids[len(ids) - len(closing) :] == list(closing) else 0)
    spans = [*whole.cut(0, prefix), *whole.cut(len(whole) - keep + prefix, len(whole))]
    kept = replace(whole, spans=tuple(span for span in spans if len(span)), truncated=True)
    if _image_positions(kept) != _image_positions(whole):
        raise InvalidInputError("truncate_prompt_tokens would cut an image: raise it.", "truncate_prompt_tokens")
    return kept


def truncated_pair(pair: list[Prompt], room: int, side: str) -> list[Prompt]:
    """Truncates two prompts to `room` positions in all, cutting the longer one first."""
    lengths = [len(prompt) for prompt in pair]
    if sum(lengths) <= room:
        return pair
    short = int(lengths[1] < lengths[0])
    lengths[short] = min(lengths[short], room // 2)
    lengths[1 - short] = room - lengths[short]
    return [truncated(prompt, length, side) for prompt, length in zip(pair, lengths, strict=True)]


def _image_positions(prompt: Prompt) -> int:
    return sum(len(span) for span in prompt.spans if isinstance(span, Encoded))
