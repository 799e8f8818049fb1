"""The tool parsers: one for each format in which models write tool calls."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import regex

from spanwise.replies.cursor import GAP, Cursor, Match, Parse, Pattern, Sink, literal
from spanwise.replies.deltas import DeltaCollector
from spanwise.replies.formats import gemma_calls
from spanwise.replies.formats.gemma_calls import GemmaLayout
from spanwise.replies.formats.json_calls import (
    SEMICOLON,
    checked_call,
    parse_bare_calls,
    read_json_arguments,
    read_json_calls,
)
from spanwise.replies.formats.python_calls import python_calls
from spanwise.replies.formats.tagged_calls import Tags
from spanwise.replies.tool_set import NAME, ToolSet

ParseFunction = Callable[[Cursor, DeltaCollector], Parse[None]]
Reader = Callable[[Match, Cursor, DeltaCollector], Parse[object]]
"""Reads a section of a reply, given the match of the pattern that opened it."""
Decode = Callable[[str, dict[str, str], ToolSet], list[Any]]
"""Decodes calls from their text and the named groups of the patterns around it, or raises `ValueError`."""


def parse_sections(readers: Mapping[Pattern, Reader], text: Cursor, out: DeltaCollector, sink: Sink) -> Parse[None]:
    """Hands each section to the reader of the pattern that opens it, and the text between sections to `sink`."""
    while opening := (yield from text.until(readers, sink)):
        yield from readers[opening.re](opening, text, out)


def read_whole_calls(
    decode: Decode, closing: Pattern, opening: Match, text: Cursor, out: DeltaCollector
) -> Parse[None]:
    """Reads calls that cannot stream."""
    pieces: list[str] = []
    end = yield from text.until([closing], pieces.append)
    groups = {key: value for found in (opening, end) if found for key, value in found.groupdict().items() if value}
    try:
        calls = [checked_call(call, out.tools) for call in decode("".join(pieces), groups, out.tools)]
    except ValueError:
        calls = []
    out.whole_calls(calls, "".join([opening[0], *pieces, end[0] if end else ""]))


class JsonLayout(NamedTuple):
    """What a grammar needs to generate calls that are written as JSON."""

    opening: str
    closing: str = ""
    in_array: bool = False
    needs_opening: bool = True
    arguments_key: str = "arguments"


Layout = JsonLayout | Tags | GemmaLayout


class ToolParser(NamedTuple):
    """A tool call format: how to parse it, how to recognise it, and how to generate it."""

    readers: Mapping[Pattern, Reader]
    template_pattern: str
    """A regular expression that matches the chat templates that use this format."""
    example: str
    """A call of `f` with `a` set to "b". The special tokens in it must not be skipped."""
    layout: Layout | None
    """What a grammar needs to generate the format, or None if none can."""

    def parse(self, text: Cursor, out: DeltaCollector) -> Parse[None]:
        if isinstance(self.layout, JsonLayout) and not self.layout.needs_opening:
            yield from parse_bare_calls(text, out)
        yield from parse_sections(self.readers, text, out, out.content)


def _read_llama_calls(opening: Match, text: Cursor, out: DeltaCollector) -> Parse[None]:
    if (yield from read_json_calls(opening, text, out)):
        yield from text.take(SEMICOLON)
        yield from parse_bare_calls(text, out)


def _tagged(tags: Tags, template_pattern: str) -> ToolParser:
    parameter = "".join(tags.parameter).format("a")
    example = "".join([tags.opening, tags.function.format("f"), parameter, "b", tags.value_closing, *tags.closing])
    return ToolParser({tags.head: tags.read, **HERMES_READERS}, template_pattern, example, tags)


def _xml(wrapper: str) -> ToolParser:
    closing = "</function>", f"</{wrapper}>"
    tags = Tags(f"<{wrapper}>", "<function={}>", ("<parameter={}>",), "</parameter>", closing, pads_values=True)
    return _tagged(tags, f"(?s)<{wrapper}>.*<function=")


# Where a template cannot render tools or calls, the model sees Hermes' format, and may go on in that.
HERMES_READERS: dict[Pattern, Reader] = {
    literal("<tool_call>"): partial(read_json_calls, closing=regex.compile(f"{GAP}</tool_call>"))
}
MISTRAL_READERS: dict[Pattern, Reader] = {
    regex.compile(rf"\[TOOL_CALLS\]{GAP}(?P<name>{NAME})(?:\[CALL_ID\]{NAME})?(?:\[ARGS\])?"): read_json_arguments,
    literal("[TOOL_CALLS]"): read_json_calls,
}
LFM2_READERS: dict[Pattern, Reader] = {
    literal("<|tool_call_start|>"): partial(
        read_whole_calls, lambda body, *_: python_calls(body), literal("<|tool_call_end|>")
    ),
    **HERMES_READERS,
}
GLM_TAGS = Tags("<tool_call>", "{}", ("<arg_key>{}</arg_key>", "<arg_value>"), "</arg_value>", ("</tool_call>",))

TOOL_PARSERS = {
    "gemma4": ToolParser(
        {gemma_calls.HEAD: gemma_calls.read_call, **HERMES_READERS},
        r"<\|tool_call>call:",
        '<|tool_call>call:f{a:<|"|>b<|"|>}<tool_call|>',
        GemmaLayout(),
    ),
    "qwen3_coder": _xml("tool_call"),
    "seed_oss": _xml("seed:tool_call"),
    "glm45": _tagged(GLM_TAGS, "<arg_key>"),
    "hermes": ToolParser(
        HERMES_READERS,
        r"(?s)\A(?!.*<(function=|invoke|tool_calls>)).*<tool_call>",  # other families put XML between Hermes' tags
        '<tool_call>{"name": "f", "arguments": {"a": "b"}}</tool_call>',
        JsonLayout("<tool_call>", "</tool_call>"),
    ),
    "mistral": ToolParser(
        MISTRAL_READERS,
        r"\[TOOL_CALLS\]",
        '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": "b"}',
        JsonLayout("[TOOL_CALLS]", in_array=True),
    ),
    "llama3_json": ToolParser(
        {literal("<|python_tag|>"): _read_llama_calls},
        r"(?s)\A(?!.*<(function=|tool_calls>)).*(<\|python_tag\|>|ipython)",
        '<|python_tag|>{"name": "f", "parameters": {"a": "b"}}',
        JsonLayout("<|python_tag|>", needs_opening=False, arguments_key="parameters"),
    ),
    "lfm2": ToolParser(
        LFM2_READERS,
        r"<\|tool_(call|list)_start\|>|List of tools: ",
        '<|tool_call_start|>[f(a="b")]<|tool_call_end|>',
        None,
    ),
}
"""The parsers by vLLM's names, in the order in which templates are tested for them."""
TOOL_PARSERS |= {"qwen3_xml": TOOL_PARSERS["qwen3_coder"], "glm47": TOOL_PARSERS["glm45"]}


def detect_tool_parser(template: str) -> ToolParser | None:
    return next((parser for parser in TOOL_PARSERS.values() if re.search(parser.template_pattern, template)), None)
