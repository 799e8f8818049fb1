"""Reads tool calls whose arguments are bare text between tags, as in Qwen3-Coder's XML and GLM's format."""

from dataclasses import dataclass
from functools import cached_property

import regex

from spanwise.prompts.chat.messages import json_text
from spanwise.replies.cursor import GAP, Cursor, Match, Parse, Pattern
from spanwise.replies.deltas import DeltaCollector
from spanwise.replies.formats.values import parameter_types, typed_value
from spanwise.replies.tool_set import NAME

KEY = r"[^<>\n]{1,256}"


@dataclass(frozen=True)
class Tags:
    """The tags of a call, in order. `{}` stands for a name, and whitespace may stand between any two tags."""

    opening: str
    function: str
    parameter: tuple[str, ...]
    value_closing: str
    closing: tuple[str, ...]
    pads_values: bool = False
    """Whether a line break at either end of a value is layout, and not part of it."""

    @cached_property
    def head(self) -> Pattern:
        """Matches a call up to its first parameter. Models often leave out an opening that is not needed."""
        opening = f"(?:{regex.escape(self.opening)}{GAP})" + "?" * (self.function != "{}")
        return regex.compile(opening + _pattern([self.function], f"(?P<name>{NAME})"))

    @cached_property
    def _before_value(self) -> Pattern:
        return regex.compile(GAP + _pattern(self.parameter, f"(?P<key>{KEY})") + "\n?" * self.pads_values)

    @cached_property
    def _after_value(self) -> Pattern:
        """Matches the end of a value: its closing tag, if what follows looks like the rest of the call.

        A value may hold that tag too, as XML code does. Models sometimes forget it, so if values have lines of their
        own, the next line of tags also ends one.
        """
        following = "|".join(map(regex.escape, (self.parameter[0].partition("{}")[0], *self.closing)))
        closed = f"{regex.escape(self.value_closing)}(?={GAP}(?:{following}))"
        if not self.pads_values:
            return regex.compile(closed)
        return regex.compile(f"\n?{closed}|\n(?={_pattern(self.parameter, KEY)}\n|{_pattern(self.closing, '')})")

    @cached_property
    def _tail(self) -> Pattern:
        """Matches the closing tags, of which one is enough."""
        tags = [GAP + regex.escape(tag) for tag in self.closing]
        return regex.compile("|".join(["".join(tags), *tags]))

    def read(self, head: Match, text: Cursor, out: DeltaCollector) -> Parse[None]:
        """Reads a call after its `head`. The arguments stream as JSON."""
        is_call = (yield from text.ahead(self._before_value)) or (yield from text.ahead(self._tail))
        if not is_call or not (name := out.tools.find(head["name"])):  # prose may mention a tag
            return out.content(head[0])
        text.start_record(head[0])
        out.open_call(name)
        out.arguments("{")
        separator, is_complete = "", True
        while is_complete and (found := (yield from text.take(self._before_value))):
            key = found["key"].strip()
            out.arguments(f"{separator}{json_text(key)}: ")
            is_complete = yield from self._read_value(parameter_types(out.tools.schemas[name], key), text, out)
            separator = ", "
        if is_complete := is_complete and bool((yield from text.take(self._tail))):
            out.arguments("}")
        out.close_call(is_complete, text.end_record())

    def _read_value(self, types: set[str], text: Cursor, out: DeltaCollector) -> Parse[bool]:
        """Passes a value on as JSON, and tells whether it is complete. A string streams, and any other type cannot."""
        if types == {"string"}:
            out.arguments('"')
            end = yield from text.until([self._after_value], lambda piece: out.arguments(json_text(piece)[1:-1]))
            out.arguments('"' if end else "")
        else:
            pieces: list[str] = []
            end = yield from text.until([self._after_value], pieces.append)
            out.arguments(json_text(typed_value("".join(pieces), types)))
        return bool(end)


def _pattern(tags: tuple[str, ...] | list[str], name: str) -> str:
    return GAP.join(name.join(map(regex.escape, tag.split("{}"))) for tag in tags)
