"""Splits a streamed reply into reasoning, content and tool calls. The result is the same however the text is cut."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby

from spanwise.replies.cursor import ANYTHING, Cursor, Parse, Pattern
from spanwise.replies.deltas import Delta, DeltaCollector
from spanwise.replies.formats.json_calls import parse_bare_calls
from spanwise.replies.reasoning_parser import parse_reasoning
from spanwise.replies.tool_parsers import ParseFunction, Reader
from spanwise.replies.tool_set import ToolSet


def parse_content(text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Treats all the text as content."""
    yield from text.pass_on(ANYTHING, out.content)


@dataclass(frozen=True)
class ReplyFormat:
    """How to parse the replies to one request."""

    reasoning_markers: Mapping[str, str] = field(default_factory=dict)
    """The closing marker for each one that opens reasoning, as in `SamplingParams`."""
    parse: ParseFunction = parse_content
    """Parses what follows the reasoning."""
    tools: ToolSet = field(default_factory=ToolSet)
    """The tools that may be called. A call to any other is returned as content."""
    reads_bare_calls: bool = False
    """Whether a call may also open the reply as JSON with no marker."""
    streams_calls: bool = False
    include_reasoning: bool = True
    call_readers: Mapping[Pattern, Reader] = field(default_factory=dict)
    """The readers of calls that a model writes before it has closed its reasoning."""


class ReplyParser:
    """The streaming parser of one reply."""

    def __init__(self, form: ReplyFormat) -> None:
        self._text, self._out = Cursor(), DeltaCollector(form.tools, form.streams_calls, form.include_reasoning)
        self._parsing = _parse(form, self._text, self._out)

    @property
    def calls(self) -> int:
        """How many tool calls have been found so far."""
        return self._out.calls

    def feed(self, chunk: str, is_last: bool) -> list[Delta]:
        """Parses more text and returns the new deltas. Neighbours of one kind are joined, unless they are calls."""
        self._text.add(chunk, is_last)
        next(self._parsing, None)
        found, self._out.deltas, deltas = self._out.deltas, [], list[Delta]()
        for kind, run in groupby(found, lambda delta: delta.kind):
            texts = [delta.text for delta in run]
            deltas += [Delta(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
        return deltas


def _parse(form: ReplyFormat, text: Cursor, out: DeltaCollector) -> Parse[None]:
    yield from parse_reasoning(form.reasoning_markers, form.call_readers, text, out)
    if form.reads_bare_calls:
        yield from parse_bare_calls(text, out)
    yield from form.parse(text, out)
    out.end()
