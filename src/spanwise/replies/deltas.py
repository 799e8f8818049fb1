"""The deltas that a parsed reply consists of, and the collector that parsers write them to."""

import json
import secrets
import string
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from spanwise.prompts.chat.tool_messages import ID_LENGTH

DeltaKind = Literal["reasoning", "content", "call", "arguments"]


class Delta(NamedTuple):
    kind: DeltaKind
    text: str
    """For a "call", this is the tool's name, and the arguments follow in deltas of their own."""


def new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))


class DeltaCollector:
    """Collects deltas, and drops whitespace that only separates reasoning and tool calls from the content."""

    def __init__(self, tools: Collection[str], parallel: bool) -> None:
        self.deltas: list[Delta] = []
        self.calls = 0
        self._tools, self._parallel = tools, parallel
        self._spaces: list[str] = []  # held until what follows them is known
        self._has_text = self._follows_marker = False

    def begin_section(self) -> None:
        self._spaces, self._has_text, self._follows_marker = [], False, True

    def reasoning(self, text: str) -> None:
        self._add_text("reasoning", text, holds_spaces=True)

    def content(self, text: str) -> None:
        if not self._is_full:
            self._add_text("content", text, holds_spaces=bool(self._tools))

    def call(self, name: str) -> None:
        self.deltas.append(Delta("call", name))
        self.calls += 1
        self._follows_marker = True

    def arguments(self, text: str) -> None:
        if text:
            self.deltas.append(Delta("arguments", text))

    def calls_or_content(self, written: str, body: str, name: str = "") -> bool:
        """Emits the tool calls in the JSON `body`, and returns True. With a `name`, `body` is only the arguments.

        If they are not valid calls, it emits `written`, the whole text with its markers, as content and returns False.
        """
        try:
            value = from_json(body.strip(), allow_inf_nan=False)
            value = {"name": name, "arguments": value} if name else value
            calls = [self._checked(call) for call in (value if isinstance(value, list) else [value])]
        except ValueError:
            calls = []
        for tool, arguments in calls:
            if not self._is_full:
                self.call(tool)
                self.arguments(arguments)
        if not calls:
            self.content(written)
        return bool(calls)

    def end(self) -> None:
        if not self.calls and (spaces := "".join(self._spaces)):
            self.deltas.append(Delta("content", spaces))

    @property
    def _is_full(self) -> bool:
        return self.calls > 0 and not self._parallel

    def _add_text(self, kind: DeltaKind, text: str, holds_spaces: bool) -> None:
        if self._follows_marker and not self._has_text:
            text, self._spaces = text.lstrip(), []
        if kept := text.rstrip() if holds_spaces else text:
            self.deltas.append(Delta(kind, "".join(self._spaces) + kept))
            self._spaces, self._has_text = [], True
        self._spaces.append(text[len(kept) :])

    def _checked(self, call: Any) -> tuple[str, str]:
        if not isinstance(call, dict) or not isinstance(name := call.get("name"), str) or name not in self._tools:
            raise ValueError("not a call of an offered tool")
        others = {key: value for key, value in call.items() if key not in ("name", "id", "type")}
        arguments = others.pop("arguments" if "arguments" in others else "parameters", {})
        arguments = from_json(arguments) if isinstance(arguments, str) else arguments
        if others or not isinstance(arguments, dict):
            raise ValueError("no single object of arguments")
        return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)
