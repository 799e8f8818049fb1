"""The deltas that a parsed reply consists of, and the collector that parsers write them to."""

import json
import secrets
import string
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from spanwise.prompts.chat.messages import CUSTOM_INPUT, json_text
from spanwise.prompts.chat.rewrites import ID_LENGTH
from spanwise.replies.tool_set import ToolSet

DeltaKind = Literal["reasoning", "content", "call", "arguments"]


class Delta(NamedTuple):
    kind: DeltaKind
    text: str
    """For a "call", this is the tool's name. Its arguments, or a custom tool's input, follow in deltas of their own."""


def new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))


def decoded_json(text: str) -> Any:
    """Parses JSON, and raises `ValueError` for a number that is not finite too."""
    value = from_json(text, allow_inf_nan=False)
    json.dumps(value, allow_nan=False)
    return value


class DeltaCollector:
    """Collects deltas, and drops whitespace that only separates reasoning and tool calls from the content.

    If it `streams_calls`, a call is passed on as it is written, valid or not. Otherwise it is held until it ends, and
    becomes content if it is malformed. A custom tool's call is always held, to take its input out of the JSON.
    """

    def __init__(self, tools: ToolSet, streams_calls: bool, include_reasoning: bool) -> None:
        self.deltas: list[Delta] = []
        self.calls = 0
        self.has_answer = False
        """Whether there has been any content or call."""
        self.tools, self._streams_calls, self._include_reasoning = tools, streams_calls, include_reasoning
        self._spaces: list[str] = []  # held until what follows them is known
        self._has_text = self._follows_marker = False
        self._open_call = ""
        self._held_arguments: list[str] | None = None

    def begin_section(self) -> None:
        """Marks the start or the end of reasoning. Whitespace on either side of it is dropped."""
        self._spaces, self._has_text, self._follows_marker = [], False, True

    def reasoning(self, text: str) -> None:
        if self._include_reasoning:
            self._add_text("reasoning", text, holds_spaces=True)

    def content(self, text: str) -> None:
        if not self._is_full:
            self._add_text("content", text, holds_spaces=bool(self.tools.schemas))

    def verbatim(self, kind: Literal["reasoning", "content"], text: str) -> None:
        """Adds text with all its whitespace, for a format whose template puts none around it and trims none."""
        if text and (self._include_reasoning if kind == "reasoning" else not self._is_full):
            self.deltas.append(Delta(kind, text))
            self.has_answer |= kind == "content"

    def open_call(self, name: str) -> None:
        is_wrapped = name in self.tools.custom and self.tools.choice != "named"
        is_held = not self._streams_calls or is_wrapped or self._is_full
        self._open_call, self._held_arguments = name, [] if is_held else None
        if not is_held:
            self._add_call(name)

    def arguments(self, text: str) -> None:
        if self._held_arguments is not None:
            self._held_arguments.append(text)
        elif text:
            self.deltas.append(Delta("arguments", text))

    def close_call(self, is_complete: bool, written: str) -> bool:
        """Ends the open call. If there is none, or it is held and malformed, `written` becomes content instead.

        Returns whether it was a call.
        """
        name, held, self._open_call, self._held_arguments = self._open_call, self._held_arguments, "", None
        if name and held is None:
            return True
        if not (name and is_complete and isinstance(value := _object(arguments := "".join(held or ())), dict)):
            self.content(written)
            return False
        if not self._is_full:
            self._add_call(name)
            text = value.get(CUSTOM_INPUT) if name in self.tools.custom else None
            self.arguments(text if isinstance(text, str) else arguments)
        return True

    def whole_calls(self, calls: list[tuple[str, dict[str, Any]]], written: str) -> None:
        """Emits calls that were read whole, or else `written` as content if there are none."""
        for name, arguments in calls:
            self.open_call(name)
            self.arguments(json_text(arguments))
            self.close_call(True, written)
        if not calls:
            self.content(written)

    def end(self) -> None:
        """Ends the reply. Whitespace that was held back is content, unless there was a call."""
        if not self.calls and (spaces := "".join(self._spaces)):
            self.deltas.append(Delta("content", spaces))

    @property
    def _is_full(self) -> bool:
        """Whether the reply has the one call that it may have, after which content and calls are dropped."""
        return self.calls > 0 and not self.tools.parallel

    def _add_call(self, name: str) -> None:
        self.deltas.append(Delta("call", name))
        self.calls += 1
        self.has_answer = self._follows_marker = True

    def _add_text(self, kind: DeltaKind, text: str, holds_spaces: bool) -> None:
        if self._follows_marker and not self._has_text:
            text, self._spaces = text.lstrip(), []
        if kept := text.rstrip() if holds_spaces else text:
            self.deltas.append(Delta(kind, "".join(self._spaces) + kept))
            self._spaces, self._has_text = [], True
            self.has_answer |= kind == "content"
        self._spaces.append(text[len(kept) :])


def _object(text: str) -> Any:
    try:
        return decoded_json(text)
    except ValueError:
        return None
