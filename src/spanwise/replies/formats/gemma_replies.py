"""Reads what follows the opening thought in a reply of Gemma 4, which uses its markers loosely.

It thinks again after some content, repeats markers or leaves them out, and closes what it never opened.
"""

from collections.abc import Mapping

import regex

from spanwise.replies.cursor import Cursor, Parse, Pattern, literal
from spanwise.replies.deltas import DeltaCollector
from spanwise.replies.formats.gemma_calls import BARE_HEAD, HEAD, read_call
from spanwise.replies.reasoning_parser import THOUGHT_CHANNEL, read_thought
from spanwise.replies.tool_parsers import Reader

THOUGHT, UNOPENED_THOUGHT = literal(THOUGHT_CHANNEL[0]), regex.compile(r"thought\n?<channel\|>")
STRAY_MARKER = regex.compile(r"<\|channel>|<channel\|>")


def parse_reply(call_readers: Mapping[Pattern, Reader], text: Cursor, out: DeltaCollector) -> Parse[None]:
    yield from text.take(UNOPENED_THOUGHT)
    if HEAD in call_readers and (head := (yield from text.take(BARE_HEAD))):
        yield from read_call(head, text, out)
    while found := (yield from text.until([*call_readers, THOUGHT, STRAY_MARKER], out.content)):
        if found.re is THOUGHT:
            yield from read_thought(call_readers, text, out)
        elif found.re in call_readers:
            yield from call_readers[found.re](found, text, out)
