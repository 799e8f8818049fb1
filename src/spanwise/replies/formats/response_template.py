"""Parses replies as a checkpoint's `response_template` declares, which is Transformers' format for that.

It names the fields of a message, each with a literal or a pattern that opens it and one that closes it.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import regex

from spanwise.replies.cursor import GAP, Cursor, Parse, Pattern
from spanwise.replies.deltas import DeltaCollector
from spanwise.replies.formats.declared_content import CONTENT_PARSERS, transformed
from spanwise.replies.formats.json_calls import checked_call, read_json_arguments, read_json_calls
from spanwise.replies.formats.values import parameter_types, typed_value
from spanwise.replies.reasoning_parser import read_reasoning
from spanwise.replies.tool_parsers import HERMES_READERS, Reader, parse_sections, read_whole_calls
from spanwise.replies.tool_set import ToolSet
from spanwise.utils.logs import warn_once

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
NOTHING = "(?!)"
MALFORMED = (TypeError, KeyError, AttributeError, regex.error)
"""What a declaration with a missing or ill-formed value raises."""
LITERAL_PATTERN = regex.compile(r"(?:\\[sn][*?])*(?P<text>(?:\\[^\w]|[^\\.^$*+?()\[\]{}|])+)(?:\\[sn][*?])*")


class Field:
    """One field of a `response_template`: the patterns around it, and how its text is parsed."""

    def __init__(self, declared: Mapping[str, Any]) -> None:
        self.sources = _source(declared, "open"), _source(declared, "close")
        self.is_implicit = self.sources[0] == NOTHING
        # An opening that matched no text would be found again at once.
        self.opening = regex.compile(rf"(?:{self.sources[0]})(?!\G)", regex.DOTALL)
        self.closing = regex.compile(self.sources[1], regex.DOTALL)
        self._kind, self._options = declared.get("content", "text"), dict(declared.get("content_args") or {})
        self._transform, self._transforms_each = declared.get("transform"), declared.get("transform_each")
        if self._kind not in CONTENT_PARSERS:
            raise ValueError(f"the content parser {self._kind!r} is unknown")

    def markers(self) -> tuple[str, str] | None:
        """The opening and the closing as plain text, if they are that but for whitespace."""
        found = [LITERAL_PATTERN.fullmatch(source) for source in self.sources]
        opening, closing = (regex.sub(r"(?s)\\(.)", r"\1", each["text"]).strip() if each else "" for each in found)
        return (opening, closing) if opening and closing else None

    def call_reader(self) -> Reader:
        """The reader of this field's tool calls. If they are plain JSON, their arguments stream."""
        function = self._transform.get("function", self._transform) if isinstance(self._transform, dict) else None
        if self._kind == "json" and not self._options:
            closing = regex.compile(f"{GAP}(?:{self.sources[1]})", regex.DOTALL)
            if function == "{content}" or self._transform is None:
                return partial(read_json_calls, closing=closing)
            if function == {"name": "{name}", "arguments": "{content}"} and "name" in self.opening.groupindex:
                return partial(read_json_arguments, closing=closing)
        return partial(read_whole_calls, self._calls, self.closing)

    def _calls(self, body: str, groups: dict[str, str], tools: ToolSet) -> list[Any]:
        try:
            value = CONTENT_PARSERS[self._kind](body, self._options)
        except MALFORMED as error:  # content_args are first read here
            warn_once("The response_template's content_args cannot be used (%s), so calls stay text.", repr(error))
            raise ValueError("malformed content_args") from error
        if self._transforms_each and isinstance(value, list):
            value = [transformed(self._transform, groups | item) for item in value if isinstance(item, dict)]
        elif self._transform is not None:
            value = transformed(self._transform, groups | {"content": value})
        calls = value if isinstance(value, list) else [value]
        has_types = self._kind in ("json", "python-call-list") or "value_parser_by" in self._options
        return calls if has_types else [_typed(call, tools) for call in calls]


class ResponseTemplate:
    """A checkpoint's `response_template`. One that cannot be followed raises `ValueError` or one of `MALFORMED`."""

    def __init__(self, declared: Mapping[str, Any]) -> None:
        if declared.get("version", 1) != 1:
            raise ValueError(f"version {declared['version']!r} is unknown")
        fields = {name: Field(field) for name, field in declared["fields"].items()}
        self._reasoning = next(filter(None, map(fields.get, REASONING_FIELDS)), None)
        self._calls, self._content = fields.get("tool_calls"), fields.get("content") or Field({})
        self.reasoning_markers = self._reasoning.markers() if self._reasoning else None
        self.has_calls, self.wraps_content = self._calls is not None, not self._content.is_implicit
        self.marker_text = " ".join(source for field in fields.values() for source in field.sources).replace("\\", "")
        """Text that holds every special token that the parser must see."""

    def opens_content(self, prompt_ending: str) -> bool:
        """Whether a reply to this prompt starts within its content."""
        found = self._content.opening.finditer(prompt_ending[-256:])
        return not self.wraps_content or any(not match.string[match.end() :].strip() for match in found)

    def parse(self, in_content: bool, reads_reasoning: bool, text: Cursor, out: DeltaCollector) -> Parse[None]:
        """Parses a reply. Unless it starts `in_content`, text outside all fields counts only if it is alone."""
        readers: dict[Pattern, Reader] = {}
        # A pattern that looks ahead for the closing means reasoning that the prompt opened, which was read before.
        if reads_reasoning and (reasoning := self._reasoning) and not reasoning.opening.fullmatch("\0", partial=True):
            readers[reasoning.opening] = lambda _, text, out: read_reasoning(reasoning.closing, text, out)
        if self._calls and out.tools.schemas:
            readers |= {self._calls.opening: self._calls.call_reader(), **HERMES_READERS}
        readers[self._content.opening] = lambda _, text, out: text.until([self._content.closing], out.content)
        readers[regex.compile(rf"(?:{self._content.sources[1]})(?!\G)", regex.DOTALL)] = lambda _, text, out: (
            text.peek()
        )
        outside: list[str] = []
        yield from parse_sections(readers, text, out, out.content if in_content else outside.append)
        if not out.has_answer:
            out.content("".join(outside))


def _source(field: Mapping[str, Any], end: str) -> str:
    """The regular expression for a field's "open" or "close"."""
    literals = [field[end]] if isinstance(field.get(end), str) else field.get(end) or ()
    spelled = "|".join(map(regex.escape, sorted(literals, key=len, reverse=True)))
    return str(field.get(f"{end}_pattern") or spelled or NOTHING)


def _typed(call: Any, tools: ToolSet) -> dict[str, Any]:
    """Gives a call's arguments, which were read as text, the types in its tool's schema."""
    name, arguments = checked_call(call, tools)
    for key, value in arguments.items():
        if isinstance(value, str):
            arguments[key] = typed_value(value, parameter_types(tools.schemas[name], key))
    return {"name": name, "arguments": arguments}
