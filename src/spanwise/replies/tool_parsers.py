"""The ways in which models write tool calls.

A call that the model wrote freely is held until it is whole, as only then is it known to be one. A call that a grammar
forced streams as it is written.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from spanwise.replies.cursor import ANYTHING, SPACE, Cursor, Parse
from spanwise.replies.deltas import DeltaCollector

ParseFunction = Callable[[Cursor, DeltaCollector], Parse[None]]
NAME, BEFORE_BRACE = re.compile(r"[\w.:/-]*"), re.compile("[^{]*")


def parse_content(text: Cursor, out: DeltaCollector) -> Parse[None]:
    yield from text.pass_on(ANYTHING, out.content)


def parse_hermes(text: Cursor, out: DeltaCollector) -> Parse[None]:
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>, anywhere."""
    while opening := (yield from text.until("<tool_call>", out.content)):
        body = (yield from text.json()) + (yield from text.run(SPACE))
        out.calls_or_content(opening + body + (yield from text.take("</tool_call>")), body)


def parse_llama3_json(text: Cursor, out: DeltaCollector) -> Parse[None]:
    """{"name": ..., "parameters": ...}, at the start or after <|python_tag|>, with semicolons between several."""
    opening = ""
    while True:
        body = yield from text.json()
        if out.calls_or_content(opening + body, body):
            opening = yield from text.run(SPACE)
            yield from text.take(";")
        elif not (opening := (yield from text.until("<|python_tag|>", out.content))):
            return


def parse_mistral(text: Cursor, out: DeltaCollector) -> Parse[None]:
    """[TOOL_CALLS] before an array of calls, or in newer models before each name[CALL_ID]id[ARGS]{...}."""
    while opening := (yield from text.until("[TOOL_CALLS]", out.content)):
        opening += yield from text.run(SPACE)
        name = yield from text.run(NAME)
        opening += name + (yield from text.take("[CALL_ID]")) + (yield from text.run(NAME))
        opening += yield from text.take("[ARGS]")
        body = yield from text.json()
        out.calls_or_content(opening + body, body, name)


def parse_named_call(name: str, text: Cursor, out: DeltaCollector) -> Parse[None]:
    """The arguments alone."""
    space = yield from text.run(SPACE)
    if (yield from text.peek()) != "{":
        out.content(space)
        return (yield from parse_content(text, out))
    out.call(name)
    yield from text.pass_json(out.arguments)


def parse_required_calls(text: Cursor, out: DeltaCollector) -> Parse[None]:
    """[{"name": ..., "arguments": ...}, ...], with the keys in that order."""
    while True:
        gap = yield from text.run(BEFORE_BRACE)
        head = (yield from text.take("{")) + (yield from text.run(BEFORE_BRACE))
        if not (yield from text.peek()) or len(quoted := head.split('"')) != 7:
            out.content(head if out.calls else gap + head)  # cut off before its arguments
            return (yield from parse_content(text, out))
        out.call(quoted[3])
        yield from text.pass_json(out.arguments)


class ToolParser(NamedTuple):
    parse: ParseFunction
    template_pattern: str
    """A pattern that finds it in a chat template."""
    markers: tuple[str, ...]
    """The first opens a call."""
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
