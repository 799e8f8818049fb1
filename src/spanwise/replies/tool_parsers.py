"""The tool parsers: one for each format in which models write tool calls.

A call that the model wrote freely is held back until it is complete, as only then is it known to be valid. A call that
a grammar forced is streamed as it is written.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from spanwise.replies.cursor import ANYTHING, SPACE, Cursor, Parse
from spanwise.replies.deltas import DeltaCollector

ParseFunction = Callable[[Cursor, DeltaCollector], Parse[None]]
NAME, BEFORE_BRACE = re.compile(r"[\w.:/-]*"), re.compile("[^{]*")


def parse_content(text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Treats all the text as content."""
    yield from text.pass_on(ANYTHING, out.content)


def parse_hermes(text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Parses `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, anywhere in the reply."""
    while opening := (yield from text.until("<tool_call>", out.content)):
        body = (yield from text.json()) + (yield from text.run(SPACE))
        out.calls_or_content(opening + body + (yield from text.take("</tool_call>")), body)


def parse_llama3_json(text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Parses `{"name": ..., "parameters": ...}`, at the start or after `<|python_tag|>`. Semicolons separate calls."""
    opening = ""
    while True:
        body = yield from text.json()
        if out.calls_or_content(opening + body, body):
            opening = yield from text.run(SPACE)
            yield from text.take(";")
        elif not (opening := (yield from text.until("<|python_tag|>", out.content))):
            return


def parse_mistral(text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Parses `[TOOL_CALLS]` before an array of calls, or in newer models before each `name[CALL_ID]id[ARGS]{...}`."""
    while opening := (yield from text.until("[TOOL_CALLS]", out.content)):
        opening += yield from text.run(SPACE)
        name = yield from text.run(NAME)
        opening += name + (yield from text.take("[CALL_ID]")) + (yield from text.run(NAME))
        opening += yield from text.take("[ARGS]")
        body = yield from text.json()
        out.calls_or_content(opening + body, body, name)


def parse_named_call(name: str, text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Parses the reply when `tool_choice` names a function: the arguments alone."""
    space = yield from text.run(SPACE)
    if (yield from text.peek()) != "{":
        out.content(space)
        return (yield from parse_content(text, out))
    out.call(name)
    yield from text.pass_json(out.arguments)


def parse_required_calls(text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Parses the reply to `tool_choice="required"`: `[{"name": ..., "arguments": ...}, ...]`, in that key order."""
    while True:
        gap = yield from text.run(BEFORE_BRACE)
        opening = (yield from text.take("{")) + (yield from text.run(BEFORE_BRACE))
        if not (yield from text.peek()) or len(quoted := opening.split('"')) != 7:
            out.content(opening if out.calls else gap + opening)  # cut off before its arguments
            return (yield from parse_content(text, out))
        out.call(quoted[3])
        yield from text.pass_json(out.arguments)


class ToolParser(NamedTuple):
    """A tool call format: how to parse it, how to recognise it, and what a grammar needs to generate it."""

    parse: ParseFunction
    template_pattern: str
    """A regular expression that matches the chat templates that use this format."""
    markers: tuple[str, ...]
    """The format's special strings, which must not be skipped as special tokens. The first one opens a call."""
    closing: str = ""
    in_array: bool = False
    needs_opening: bool = True
    arguments_key: str = "arguments"


TOOL_PARSERS = {
    # Other families put XML between Hermes' tags.
    "hermes": ToolParser(
        parse_hermes, r"(?s)\A(?!.*<(function=|arg_key>)).*<tool_call>", ("<tool_call>", "</tool_call>"), "</tool_call>"
    ),
    "mistral": ToolParser(parse_mistral, r"\[TOOL_CALLS\]", ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"), in_array=True),
    "llama3_json": ToolParser(
        parse_llama3_json,
        r"<\|python_tag\|>|ipython",
        ("<|python_tag|>",),
        needs_opening=False,
        arguments_key="parameters",
    ),
}


def detect_tool_parser(template: str) -> ToolParser | None:
    return next((parser for parser in TOOL_PARSERS.values() if re.search(parser.template_pattern, template)), None)
