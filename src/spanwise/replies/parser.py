"""Splits a streamed reply into reasoning, content and tool calls. The result is the same however the text is cut."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import groupby

from spanwise.replies.cursor import Cursor, Parse
from spanwise.replies.deltas import Delta, DeltaCollector
from spanwise.replies.reasoning_parser import ReasoningParser
from spanwise.replies.tool_parsers import ParseFunction, parse_content


@dataclass(frozen=True)
class ReplyFormat:
    """How to parse the replies to one request."""

    reasoning_parser: ReasoningParser = field(default_factory=ReasoningParser)
    parse: ParseFunction = parse_content
    """Parses what follows the reasoning."""
    tools: Collection[str] = ()
    """The names of the tools that may be called. A call to any other is returned as content."""
    parallel: bool = True
    """If False, the reply ends with its first call."""


class ReplyParser:
    """The streaming parser of one reply."""

    def __init__(self, form: ReplyFormat) -> None:
        self._text, self._out = Cursor(), DeltaCollector(form.tools, form.parallel)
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
    yield from form.reasoning_parser.parse(text, out)
    yield from form.parse(text, out)
    out.end()
