"""Reads Gemma 4's tool calls, whose arguments are JSON but for bare keys and a token of its own around strings."""

from typing import NamedTuple

import regex

from spanwise.prompts.chat.messages import json_text
from spanwise.replies.cursor import GAP, SPACE, Cursor, Match, Parse, Sink, literal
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
HEAD = regex.compile(rf"{_OPENING}{GAP}call:{GAP}(?P<name>{NAME}){GAP}(?=\{{)")
TAIL, QUOTE, JSON_QUOTE = regex.compile(GAP + _CLOSING), regex.compile(_QUOTE), literal('"')
STRING_ENDS = regex.compile(rf"{_QUOTE}(?={GAP}[,:}}\]])"), regex.compile(rf"{_QUOTE}\Z")
"""A string may hold the quotation mark, unless what follows that looks like the rest of the call."""
KEY, SCALAR = regex.compile(BARE_KEY), regex.compile(r"[^,{}\[\]<]*")
BRACKET, COLON, COMMA = regex.compile(r"[{\[]"), literal(":"), literal(",")
CLOSINGS = {"{": "}", "[": "]"}
CLOSING_PATTERNS = {closing: literal(closing) for closing in CLOSINGS.values()}


def read_call(head: Match, text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Reads a call from its arguments on. They stream as JSON."""
    if not (name := out.tools.find(head["name"])):
        return out.content(head[0])
    text.start_record(head[0])
    out.open_call(name)
    if is_complete := (yield from _pass_object(text, out.arguments)):
        yield from text.skip(TAIL)
    out.close_call(is_complete, text.end_record())


def _pass_object(text: Cursor, sink: Sink) -> Parse[bool]:
    """Passes the object that comes next to `sink` as JSON, and tells whether it is complete."""
    unclosed: list[str] = []  # and no recursion, since the model chooses the depth
    while True:
        if bracket := (yield from text.take(BRACKET)):
            sink(bracket[0])
            unclosed.append(CLOSINGS[bracket[0]])
        elif not (yield from _pass_string(text, sink)) and not (yield from _pass_scalar(text, sink)):
            return False
        depth = len(unclosed)
        has_comma = yield from _pass_closings(unclosed, text, sink)
        if not unclosed:
            return True
        if not (bracket and len(unclosed) == depth):  # this is not a container's first member
            if not has_comma:
                return False
            sink(", ")
        if unclosed[-1] == "}" and not (yield from _pass_key(text, sink)):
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


def _pass_key(text: Cursor, sink: Sink) -> Parse[bool]:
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
    """Tells whether a string comes next, in the model's quotation marks or in JSON's."""
    if (yield from text.take(JSON_QUOTE)):
        sink('"')
        yield from text.pass_string(sink)
        return True
    if not (yield from text.take(QUOTE)):
        return False
    sink('"')
    if (yield from text.until(STRING_ENDS, lambda piece: sink(json_text(piece)[1:-1]))):
        sink('"')
    return True


def _pass_scalar(text: Cursor, sink: Sink) -> Parse[bool]:
    """Some of Gemma's templates write null as `None`. Any other word is a string whose marks the model forgot."""
    if word := (yield from text.run(SCALAR)).strip():
        sink(json_text(typed_value(word, set())))
    return bool(word)
