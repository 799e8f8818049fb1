"""Reads tool calls that are written as JSON."""

from typing import Any

import regex

from spanwise.prompts.chat.messages import json_text
from spanwise.replies.cursor import ANYTHING, GAP, SPACE, Cursor, Match, Parse, Pattern
from spanwise.replies.deltas import DeltaCollector, decoded_json
from spanwise.replies.tool_set import NAME, ToolSet

_LABEL = rf'{GAP}"(?:type|id)"{GAP}:{GAP}"[^"\\]{{0,64}}"{GAP}'
BEFORE_ARGUMENTS = regex.compile(
    rf'{GAP}\{{(?:{_LABEL},){{0,2}}{GAP}"name"{GAP}:{GAP}"(?P<name>{NAME})"{GAP},'
    rf'{GAP}"(?:arguments|parameters)"{GAP}:{GAP}(?=\{{)'
)
AFTER_ARGUMENTS = regex.compile(rf"(?:{GAP},{_LABEL}){{0,2}}{GAP}\}}")
OPEN_ARRAY, COMMA, CLOSE_ARRAY, SEMICOLON, FENCE = (
    regex.compile(GAP + mark) for mark in (r"\[", ",", r"\]", ";", "```")
)
BARE_OPENING = regex.compile(
    rf'{GAP}(?P<fence>```(?:json)?{GAP})?(?=\[?{GAP}\{{{GAP}"(?:name|type|id|function|arguments|parameters)")'
)


def read_json_calls(
    opening: Match | None, text: Cursor, out: DeltaCollector, closing: Pattern | None = None
) -> Parse[bool]:
    """Reads `{"name": ..., "arguments": ...}` or an array of those. Returns whether the last one was a call."""
    text.start_record(opening[0] if opening else "")
    in_array = yield from text.take(OPEN_ARRAY)
    while True:
        is_complete = yield from _read_object(text, out)
        if not (in_array and (yield from text.take(COMMA))):
            break
        out.close_call(is_complete, text.end_record())
        text.start_record()
    for end in filter(None, (CLOSE_ARRAY if in_array else None, closing)):
        yield from text.skip(end)
    return out.close_call(is_complete, text.end_record())


def read_json_arguments(
    opening: Match, text: Cursor, out: DeltaCollector, closing: Pattern | None = None, name: str | None = None
) -> Parse[None]:
    """Reads the arguments of the tool `name`, or of the one that `opening` has as its group "name"."""
    text.start_record(opening[0])
    yield from text.run(SPACE)
    if (name := out.tools.find(name or opening["name"])) and (yield from text.peek()) == "{":
        out.open_call(name)
        yield from text.pass_json(out.arguments)
        yield from text.skip(closing) if closing else ()
    out.close_call(True, text.end_record())


def parse_bare_calls(text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Reads the calls that open a reply with no marker, or in a code fence. Semicolons may separate them."""
    while opening := (yield from text.take(BARE_OPENING)):
        if not (yield from read_json_calls(opening, text, out, FENCE if opening["fence"] else None)):
            return
        yield from text.take(SEMICOLON)


def parse_named_call(name: str, text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Parses the reply when `tool_choice` names a function: the arguments alone."""
    space = yield from text.run(SPACE)
    if (yield from text.peek()) != "{":
        out.content(space)
        return (yield from text.pass_on(ANYTHING, out.content))
    out.open_call(name)
    yield from text.pass_json(out.arguments)


def parse_custom_call(name: str, text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Parses the reply when `tool_choice` names a custom tool: its input alone."""
    out.open_call(name)
    yield from text.pass_on(ANYTHING, out.arguments)


def parse_required_calls(text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Parses the reply to `tool_choice="required"`: an array of calls."""
    yield from read_json_calls(None, text, out)
    yield from text.pass_on(ANYTHING, out.content)


def checked_call(call: Any, tools: ToolSet) -> tuple[str, dict[str, Any]]:
    """The name and arguments in a decoded call. Raises `ValueError` unless it is a call of an offered tool."""
    call = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not (name := tools.find(call.get("name"))):
        raise ValueError("not a call of an offered tool")
    others = {key: value for key, value in call.items() if key not in ("name", "id", "type")}
    arguments = others.pop("arguments" if "arguments" in others else "parameters", None)
    arguments = decoded_json(arguments) if isinstance(arguments, str) else arguments
    if others or not isinstance(arguments, dict | None):
        raise ValueError("no single object of arguments")
    return name, arguments or {}


def _read_object(text: Cursor, out: DeltaCollector) -> Parse[bool]:
    """Reads one call, and tells whether it is complete. Its arguments can stream only if its name comes first."""
    head = yield from text.ahead(BEFORE_ARGUMENTS)
    if head and (name := out.tools.find(head["name"])):
        yield from text.take(BEFORE_ARGUMENTS)
        out.open_call(name)
        yield from text.pass_json(out.arguments)
        return bool((yield from text.take(AFTER_ARGUMENTS)))
    try:
        name, arguments = checked_call(decoded_json((yield from text.json()).strip()), out.tools)
    except ValueError:
        return False
    out.open_call(name)
    out.arguments(json_text(arguments))
    return True
