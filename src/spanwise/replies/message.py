"""Builds an assistant's message, in the form of OpenAI's chat API, from the text of a reply."""

from typing import Any

from spanwise.replies.deltas import new_call_id
from spanwise.replies.parser import ReplyFormat, ReplyParser


class MessageWriter:
    """Turns one reply's text into OpenAI's deltas, or into a whole message."""

    def __init__(self, form: ReplyFormat) -> None:
        self._parser, self._custom = ReplyParser(form), form.tools.custom
        self._kind, self._key = "function", "arguments"  # of the latest call

    @property
    def calls(self) -> int:
        return self._parser.calls

    def delta(self, text: str, is_last: bool) -> dict[str, Any]:
        """What more of the reply's text adds to the message. Each call has its `index`."""
        delta: dict[str, Any] = {}
        calls: dict[int, dict[str, Any]] = {}
        index = self.calls - 1
        for kind, piece in self._parser.feed(text, is_last):
            if kind == "call":
                index += 1
                self._kind, self._key = ("custom", "input") if piece in self._custom else ("function", "arguments")
                call = {"id": new_call_id(), "type": self._kind, self._kind: {"name": piece, self._key: ""}}
                calls[index] = {"index": index, **call}
            elif kind == "arguments":
                calls.setdefault(index, {"index": index, self._kind: {}})[self._kind][self._key] = piece
            else:
                delta[kind] = delta.get(kind, "") + piece
        return delta | {"tool_calls": list(calls.values())} if calls else delta

    def whole(self, text: str, role: str = "assistant") -> dict[str, Any]:
        """The message of a finished reply. `tool_calls` is None if there are none."""
        delta = self.delta(text, is_last=True)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        return {"role": role, "content": None if self.calls else "", "reasoning": None, "tool_calls": None, **delta}
