"""The ways in which models write tool calls.

A call that the model wrote freely is held until it is whole, as only then is it known to be one. A call that a grammar
forced streams as it is written.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from spanwise.replies.cursor import ANYTHING, SPACE, Cursor, Reading
from spanwise.replies.pieces import Collector

Reader = Callable[[Cursor, Collector], Reading[None]]
NAME, BEFORE_BRACE = re.compile(r"[\w.:/-]*"), re.compile("[^{]*")


def read_content(text: Cursor, out: Collector) -> Reading[None]:
    yield from text.pass_on(ANYTHING, out.content)


def read_hermes(text: Cursor, out: Collector) -> Reading[None]:
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>, anywhere."""
    while opening := (yield from text.until("<tool_call>", out.content)):
        body = (yield from text.json()) + (yield from text.run(SPACE))
        out.calls_or_content(opening + body + (yield from text.take("</tool_call>")), body)


def read_llama(text: Cursor, out: Collector) -> Reading[None]:
    """{"name": ..., "parameters": ...}, at the start or after <|python_tag|>, with semicolons between several."""
    opening = ""
    while True:
        body = yield from text.json()
        if out.calls_or_content(opening + body, body):
            opening = yield from text.run(SPACE)
            yield from text.take(";")
        elif not (opening := (yield from text.until("<|python_tag|>", out.content))):
            return


def read_mistral(text: Cursor, out: Collector) -> Reading[None]:
    """[TOOL_CALLS] before an array of calls, or in newer models before each name[CALL_ID]id[ARGS]{...}."""
    while opening := (yield from text.until("[TOOL_CALLS]", out.content)):
        opening += yield from text.run(SPACE)
        name = yield from text.run(NAME)
        opening += name + (yield from text.take("[CALL_ID]")) + (yield from text.run(NAME))
        opening += yield from text.take("[ARGS]")
        body = yield from text.json()
        out.calls_or_content(opening + body, body, name)


def read_named(name: str, text: Cursor, out: Collector) -> Reading[None]:
    """The arguments alone."""
    space = yield from text.run(SPACE)
    if (yield from text.peek()) != "{":
        out.content(space)
        return (yield from read_content(text, out))
    out.call(name)
    yield from text.pass_json(out.arguments)


def read_required(text: Cursor, out: Collector) -> Reading[None]:
    """[{"name": ..., "arguments": ...}, ...], with the keys in that order."""
    while True:
        gap = yield from text.run(BEFORE_BRACE)
        head = (yield from text.take("{")) + (yield from text.run(BEFORE_BRACE))
        if not (yield from text.peek()) or len(quoted := head.split('"')) != 7:
            out.content(head if out.calls else gap + head)  # cut off before its arguments
            return (yield from read_content(text, out))
        out.call(quoted[3])
        yield from text.pass_json(out.arguments)


class CallFormat(NamedTuple):
    read: Reader
    sign: str
    """A pattern that finds it in a chat template."""
    markers: tuple[str, ...]
    """The first opens a call."""
    closing: str = ""
    in_array: bool = False
    needs_opening: bool = True
    arguments_key: str = "arguments"


FORMATS = {
    # Other families put XML between Hermes' tags.
    "hermes": CallFormat(
        read_hermes, r"(?s)\A(?!.*<(function=|arg_key>)).*<tool_call>", ("<tool_call>", "</tool_call>"), "</tool_call>"
    ),
    "mistral": CallFormat(read_mistral, r"\[TOOL_CALLS\]", ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"), in_array=True),
    "llama3_json": CallFormat(
        read_llama, r"<\|python_tag\|>|ipython", ("<|python_tag|>",), needs_opening=False, arguments_key="parameters"
    ),
}


def format_of(template: str) -> CallFormat | None:
    return next((form for form in FORMATS.values() if re.search(form.sign, template)), None)
