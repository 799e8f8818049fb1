"""Reads Gemma 4's tool calls, whose arguments are JSON but for bare keys and a token of its own around strings."""

from collections.abc import Container
from typing import NamedTuple

import regex

from spanwise.prompts.chat.messages import json_text
from spanwise.replies.cursor import GAP, SPACE, Cursor, Match, Parse, Pattern, Sink, literal
from spanwise.replies.deltas import DeltaCollector
from spanwise.replies.formats.values import typed_value
from spanwise.replies.tool_set import NAME


class GemmaLayout(NamedTuple):
    """The markers of a call."""

    opening: str = "<|tool_call>"
    closing: str = "<tool_call|>"
    quote: str = '<|"|>'


BARE_KEY = r'[^\s:,{}<"](?:[^:{}<"\n]{0,254}[^\s:{}<"])?'
_OPENING, _CLOSING, _QUOTE = map(regex.escape, GemmaLayout())
BARE_HEAD = regex.compile(rf"{GAP}call:{GAP}(?P<name>{NAME}){GAP}(?=\{{)")
HEAD = regex.compile(_OPENING + BARE_HEAD.pattern)
TAIL = regex.compile(GAP + _CLOSING)
QUOTE, JSON_QUOTE, APOSTROPHE = regex.compile(_QUOTE), literal('"'), literal("'")
STRING_ENDS: dict[Pattern, Pattern] = {
    QUOTE: regex.compile(rf"{_QUOTE}(?={GAP}(?:[,:}}\]]|{_CLOSING})|\Z)"),
    APOSTROPHE: regex.compile(rf"'(?:{_QUOTE})?(?={GAP}[,}}\]])"),
}
"""The end of a string, by its opening. A quotation mark ends it only if what follows looks like the rest of a call."""
ASSIGNMENT = regex.compile(rf"(?P<key>[\w-]{{1,64}}){GAP}=")
KEY, SCALAR = regex.compile(BARE_KEY), regex.compile(r"[^,{}\[\]<]*")
BRACKET, COLON, COMMA = regex.compile(r"[{\[]"), literal(":"), literal(",")
CLOSINGS = {"{": "}", "[": "]"}
CLOSING_PATTERNS = {closing: literal(closing) for closing in CLOSINGS.values()}


def read_call(head: Match, text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Reads a call from its arguments on. They stream as JSON. The model may invent a namespace for the name."""
    if not (name := out.tools.find(head["name"]) or out.tools.find(head["name"].rpartition(":")[2])):
        return out.content(head[0])
    text.start_record(head[0])
    out.open_call(name)
    listed = out.tools.schemas[name].get("properties")
    if is_complete := (yield from _pass_object(listed if isinstance(listed, dict) else (), text, out.arguments)):
        while (yield from text.take(TAIL)):  # the model may repeat it
            pass
        yield from text.skip(TAIL)
    out.close_call(is_complete, text.end_record())


def _pass_object(parameters: Container[str], text: Cursor, sink: Sink) -> Parse[bool]:
    """Passes the object that comes next to `sink` as JSON, and tells whether it is complete."""
    unclosed: list[str] = []  # and no recursion, since the model chooses the depth
    while True:
        if bracket := (yield from text.take(BRACKET)):
            sink(bracket[0])
            unclosed.append(CLOSINGS[bracket[0]])
        elif not (yield from _pass_plain_value(text, sink)):
            return False
        depth = len(unclosed)
        has_comma = yield from _pass_closings(unclosed, text, sink)
        if not unclosed:
            return True
        if unclosed == ["}"] and (yield from text.ahead(TAIL)):  # the model forgot the last brace
            sink("}")
            return True
        if not (bracket and len(unclosed) == depth):  # this is not a container's first member
            if not has_comma:
                return False
            sink(", ")
        if unclosed[-1] == "}" and not (yield from _pass_key(parameters if len(unclosed) == 1 else (), text, sink)):
            return False


def _pass_closings(unclosed: list[str], text: Cursor, sink: Sink) -> Parse[bool]:
    """Passes on the brackets that close next, and tells whether a comma follows them. One before them is dropped."""
    while unclosed:
        yield from text.run(SPACE)
        comma = yield from text.take(COMMA)
        yield from text.run(SPACE)
        if not (yield from text.take(CLOSING_PATTERNS[unclosed[-1]])):
            return bool(comma)
        sink(unclosed.pop())
    return False


def _pass_key(parameters: Container[str], text: Cursor, sink: Sink) -> Parse[bool]:
    """Passes on a key and its colon, and tells whether both came.

    The model may write `=` for the colon. A key may hold that sign too, so it counts only after one of `parameters`.
    """
    if (assigned := (yield from text.ahead(ASSIGNMENT))) and assigned["key"] in parameters:
        yield from text.take(ASSIGNMENT)
        yield from text.run(SPACE)
        sink(f"{json_text(assigned['key'])}: ")
        return True
    if not (yield from _pass_string(text, sink)):
        if not (key := (yield from text.take(KEY))):
            return False
        sink(json_text(key[0]))
    yield from text.run(SPACE)
    if colon := (yield from text.take(COLON)):
        sink(": ")
        yield from text.run(SPACE)
    return bool(colon)


def _pass_string(text: Cursor, sink: Sink) -> Parse[bool]:
    """Passes on the string that comes next, in the model's quotation marks or in JSON's. Tells whether one did."""
    if (yield from text.take(JSON_QUOTE)):
        sink('"')
        yield from text.pass_string(sink)
        return True
    return (yield from _pass_raw_string(QUOTE, text, sink))


def _pass_raw_string(opening: Pattern, text: Cursor, sink: Sink) -> Parse[bool]:
    """Passes on the string with this opening, and no escapes, that comes next. Tells whether one did."""
    if not (yield from text.take(opening)):
        return False
    sink('"')
    if (yield from text.until([STRING_ENDS[opening]], lambda piece: sink(json_text(piece)[1:-1]))):
        sink('"')
    return True


def _pass_plain_value(text: Cursor, sink: Sink) -> Parse[bool]:
    """Passes on the string, number or constant that comes next, and tells whether one did.

    Some of Gemma's templates write null as `None`. Any other word is a string whose marks the model forgot.
    """
    if (yield from _pass_string(text, sink)) or (yield from _pass_raw_string(APOSTROPHE, text, sink)):
        return True
    if word := (yield from text.run(SCALAR)).strip():
        sink(json_text(typed_value(word, set())))
    return bool(word)
