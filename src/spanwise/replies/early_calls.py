"""Finds the tool calls that a model makes without closing its reasoning first, as Qwen3.5 often does."""

from collections.abc import Mapping
from dataclasses import replace

from spanwise.replies.cursor import Cursor, Pattern, Sink
from spanwise.replies.deltas import DeltaCollector
from spanwise.replies.tool_parsers import Reader, parse_sections
from spanwise.replies.tool_set import ToolSet


class EarlyCalls:
    """Passes reasoning on to `sink`, but holds back the calls that it ends with so far.

    If any other text follows them, they were only quoted, and are reasoning too.
    """

    def __init__(self, readers: Mapping[Pattern, Reader], tools: ToolSet, sink: Sink) -> None:
        self._held: list[str] = []
        self._text, self._sink = Cursor(self._held.append), sink
        # No grammar holds the reasoning, so a strict tool cannot be called there.
        schemas = {name: schema for name, schema in tools.schemas.items() if name not in tools.strict}
        self._found = _CallCollector(replace(tools, schemas=schemas, custom={}, parallel=True), self)
        self._parsing = parse_sections(readers, self._text, self._found, self._found.content)

    @property
    def has_calls(self) -> bool:
        return bool(self._found.deltas)

    def add(self, chunk: str) -> None:
        self._text.add(chunk, is_last=False)
        next(self._parsing, None)

    def end(self) -> None:
        self._text.add("", is_last=True)
        next(self._parsing, None)

    def release(self) -> None:
        """Passes the held text on as reasoning, and forgets the calls in it."""
        self._sink("".join(self._held))
        self._held.clear()
        self._found.deltas.clear()

    def emit(self, out: DeltaCollector) -> None:
        """Emits the calls that are still held."""
        deltas = self._found.deltas
        for name, arguments in zip(deltas[::2], deltas[1::2], strict=True):
            out.open_call(name.text)
            out.arguments(arguments.text)
            out.close_call(True, "")


class _CallCollector(DeltaCollector):
    """Collects whole calls alone. Any content but the whitespace after one releases them."""

    def __init__(self, tools: ToolSet, owner: EarlyCalls) -> None:
        super().__init__(tools, streams_calls=False, include_reasoning=False)
        self._owner = owner

    def content(self, text: str) -> None:
        if text.strip() or not self._owner.has_calls:
            self._owner.release()
