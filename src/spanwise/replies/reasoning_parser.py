"""Separates a model's reasoning, between markers such as `<think>` and `</think>`, from the rest of its reply."""

from collections.abc import Mapping

from spanwise.replies.cursor import SPACE, Cursor, Parse, Pattern, literal
from spanwise.replies.deltas import DeltaCollector

THINK = "<think>", "</think>"
REASONING_MARKERS = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "glm45"), THINK),
    "mistral": ("[THINK]", "[/THINK]"),
    "seed_oss": ("<seed:think>", "</seed:think>"),
    "gemma4": ("<|channel>thought", "<channel|>"),
}
"""The opening and the closing marker of each of vLLM's reasoning parsers."""


def parse_reasoning(markers: Mapping[str, str], text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Consumes the reasoning that opens a reply, if any. `markers` is as `SamplingParams.reasoning_markers`."""
    space = (yield from text.run(SPACE)) if markers else ""
    for opening, closing in markers.items():
        if (yield from text.take(literal(opening))):
            return (yield from read_reasoning(literal(closing), text, out))
    out.content(space)


def read_reasoning(closing: Pattern, text: Cursor, out: DeltaCollector) -> Parse[None]:
    out.begin_section()
    yield from text.until([closing], out.reasoning)
    out.begin_section()
