"""Reads Harmony, the format of gpt-oss. A reply is a series of messages, each with a header that says what it is.

<|channel|>analysis<|message|>Reasoning<|end|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{"a": 1}<|call|>
"""

from collections.abc import Mapping
from functools import partial
from typing import Literal

import regex

from spanwise.replies.cursor import ANYTHING, GAP, Cursor, Match, Parse, Pattern, Sink
from spanwise.replies.deltas import DeltaCollector
from spanwise.replies.formats.json_calls import read_json_arguments
from spanwise.replies.tool_parsers import HERMES_READERS, Reader
from spanwise.replies.tool_set import NAME, ToolSet

PARSER_NAMES = {"openai", "openai_gptoss"}
"""vLLM's names for Harmony's tool parser and its reasoning parser."""
START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
MARKER_TEXT = START + CHANNEL + CONSTRAIN + MESSAGE + END

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = map(regex.escape, (START, CHANNEL, CONSTRAIN, MESSAGE))
_KNOWN = "analysis|commentary|final"
_RECIPIENT = rf"to=(?:functions\.)?(?P<name>(?>{NAME}))"
_FIELD = rf"{_RECIPIENT}|{_CHANNEL}{GAP}(?P<channel>(?!to=){NAME})?|{_CONSTRAIN}|[^\s<{{]{{1,64}}"
_FIELDS = rf"(?:{GAP}(?>{_FIELD})){{0,8}}{GAP}(?:{_MESSAGE}|(?(name)(?:(?=\{{)|\Z)|(?!)))"
"""The model repeats, misspells and invents fields. In a call it may also leave out the marker that ends them."""
_WHOLE = rf"(?:{_START}(?P<channel>{_KNOWN})?|(?={_CHANNEL})){_FIELDS}"
_UNENDED = rf"(?:{_START}assistant)?{_CHANNEL}(?P<channel>{_KNOWN})(?: to=?\Z| )?"
HEADER = regex.compile(f"{_WHOLE}|{_UNENDED}")
FIRST_HEADER = regex.compile(rf"{GAP}(?:{_WHOLE}|(?={_MESSAGE}|to=){_FIELDS}|{_UNENDED})")
"""The reply's first header, whose start is in the prompt."""
STRAY_MARKER = regex.compile(f"{_START}(?:assistant)?|{_CHANNEL}|{_CONSTRAIN}|{_MESSAGE}")
MARKED = regex.compile(f"{_START}|{_CHANNEL}")
PLAIN_HEADER = regex.compile(f"(?:{_START}assistant)?{_CHANNEL}(?:{_KNOWN}){_MESSAGE}")
ENDING = regex.compile(rf"<\|(?:end|call|return)\|>{GAP}")
BETWEEN_MESSAGES = "\n\n"


def engine_markers(has_budget: bool) -> dict[str, str]:
    """The `SamplingParams.reasoning_markers` of a reply.

    Stop strings apply after the first header that is not the reasoning's. A budget needs a closing that it can force.
    """
    reasoning = {f"{CHANNEL}analysis{MESSAGE}": f"{END}{START}assistant" if has_budget else MESSAGE}
    others = () if has_budget else (f"{CHANNEL}final", f"{CHANNEL}commentary", f"{CHANNEL}analysis ", "to=")
    return reasoning | dict.fromkeys(others, MESSAGE)


def parse_reply(reads_reasoning: bool, text: Cursor, out: DeltaCollector) -> Parse[None]:
    """Parses a whole reply. Text that is in no message, as when a final one is continued, is content."""
    messages = _Messages(reads_reasoning, text, out)
    header = yield from text.take(FIRST_HEADER)
    while header or (yield from text.peek()):
        header = yield from messages.read(header)


class _Messages:
    def __init__(self, reads_reasoning: bool, text: Cursor, out: DeltaCollector) -> None:
        self._reads_reasoning, self._text, self._out = reads_reasoning, text, out
        self._said: set[str] = set()
        self._is_new = True

    def read(self, header: Match | None) -> Parse[Match | None]:
        """Reads a message up to its ending, or up to the next header if it has none. Returns that header."""
        text, out, self._is_new = self._text, self._out, True
        sink: Sink = partial(self._add, "content")
        readers: Mapping[Pattern, Reader] = HERMES_READERS if out.tools.schemas else {}
        is_shown = False
        if header is None:
            if (yield from text.ahead(MARKED)) and not (yield from text.ahead(HEADER)):
                yield from text.skip(PLAIN_HEADER)  # which max_tokens cut off
        elif name := _recipient(header, out.tools):
            yield from self._read_call(header, name)
            sink = out.content
        elif _is_analysis(header) and self._reads_reasoning:
            sink, readers = partial(self._add, "reasoning"), {}
        elif is_shown := _is_analysis(header):
            sink(header[0])
        found = yield from self._read_body(readers, sink)
        if found and is_shown and found.re is ENDING:
            sink(found[0])
        return found if found and found.re is HEADER else (yield from text.take(HEADER))

    def _read_body(self, readers: Mapping[Pattern, Reader], sink: Sink) -> Parse[Match | None]:
        """Reads a message's text, and returns the ending or the header that follows it."""
        while found := (yield from self._text.until([HEADER, ENDING, STRAY_MARKER, *readers], sink)):
            if found.re in readers:
                yield from readers[found.re](found, self._text, self._out)
            elif found.re is not STRAY_MARKER:
                break
        return found

    def _read_call(self, header: Match, name: str) -> Parse[None]:
        text, out = self._text, self._out
        if out.tools.choice == "named" and out.tools.custom:
            out.open_call(next(iter(out.tools.custom)))
            yield from text.pass_on(ANYTHING, out.arguments)
        else:
            yield from read_json_arguments(header, text, out, name=name)

    def _add(self, kind: Literal["reasoning", "content"], text: str) -> None:
        self._out.verbatim(kind, BETWEEN_MESSAGES * (self._is_new and kind in self._said) + text)
        self._said.add(kind)
        self._is_new = False


def _is_analysis(header: Match) -> bool:
    channels = header.captures("channel")
    return "analysis" in channels and "final" not in channels


def _recipient(header: Match, tools: ToolSet) -> str | None:
    """Whom a message is for, unless that is the user. The model may join `json` to a name, or use one as a channel."""
    names, channels = header.captures("name"), header.captures("channel")
    guesses = [*names, *(name.removesuffix("json") for name in names)]
    if "final" not in channels:
        guesses += [name for name in channels if not regex.fullmatch(_KNOWN, name)]
    others = (name for name in names if name not in ("assistant", "user"))
    return next(filter(tools.find, guesses), None) or next(others, None)
