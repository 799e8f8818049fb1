"""Separates a model's reasoning, between markers such as `<think>` and `</think>`, from the rest of its reply."""

from collections.abc import Mapping
from functools import partial

import regex

from spanwise.replies.cursor import SPACE, Cursor, Parse, Pattern, Sink, literal
from spanwise.replies.deltas import DeltaCollector
from spanwise.replies.early_calls import EarlyCalls
from spanwise.replies.tool_parsers import Reader

THINK, THOUGHT_CHANNEL = ("<think>", "</think>"), ("<|channel>thought", "<channel|>")
REASONING_MARKERS = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "glm45"), THINK),
    "mistral": ("[THINK]", "[/THINK]"),
    "seed_oss": ("<seed:think>", "</seed:think>"),
    "gemma4": THOUGHT_CHANNEL,
}
"""The opening and the closing marker of each of vLLM's reasoning parsers."""
LINE_BREAK, THOUGHT_CLOSING = literal("\n"), regex.compile(f"\n?{regex.escape(THOUGHT_CHANNEL[1])}")


def parse_reasoning(
    markers: Mapping[str, str], call_readers: Mapping[Pattern, Reader], text: Cursor, out: DeltaCollector
) -> Parse[None]:
    """Consumes the reasoning that opens a reply, if any. `markers` is as `SamplingParams.reasoning_markers`."""
    space = (yield from text.run(SPACE)) if markers else ""
    for opening, closing in markers.items():
        if (yield from text.take(literal(opening))):
            out.begin_section()
            if closing == THOUGHT_CHANNEL[1]:
                yield from read_thought(call_readers, text, out)
            else:
                yield from _read_with_calls(literal(closing), call_readers, text, out, out.reasoning)
            return out.begin_section()
    out.content(space)


def read_reasoning(closing: Pattern, text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Reads reasoning after its opening, up to and including `closing`."""
    out.begin_section()
    yield from text.until([closing], out.reasoning)
    out.begin_section()


def read_thought(call_readers: Mapping[Pattern, Reader], text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Reads Gemma's reasoning after its opening. The template adds a line break at each end, and trims nothing."""
    yield from text.take(LINE_BREAK)
    yield from _read_with_calls(THOUGHT_CLOSING, call_readers, text, out, partial(out.verbatim, "reasoning"))


def _read_with_calls(
    closing: Pattern, call_readers: Mapping[Pattern, Reader], text: Cursor, out: DeltaCollector, sink: Sink
) -> Parse[None]:
    """Passes reasoning to `sink`, but makes the calls that end it if the reply ends there too."""
    early = EarlyCalls(call_readers, out.tools, sink)
    yield from text.until([closing], early.add)
    early.end()
    if early.has_calls:
        yield from text.run(SPACE)
        if (yield from text.peek()):
            early.release()
    early.emit(out)
