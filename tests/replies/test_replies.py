"""The parsers of reasoning and tool calls, on written cases and on generated ones."""

import json
import re
import sys
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwise.replies.formats.json_calls import parse_named_call, parse_required_calls
from spanwise.replies.parser import ReplyFormat, ReplyParser, parse_content
from spanwise.replies.tool_parsers import TOOL_PARSERS, detect_tool_parser
from spanwise.replies.tool_set import ToolSet
from tests.support.replies import parsed_reply

TYPED = {"properties": {"a": {"type": "integer"}, "s": {"type": "string"}, "v": {"type": "array"}}}
TOOLS = {"f": TYPED, "get.time": TYPED, "crm__find-all": TYPED}
FORMATS = ("hermes", "llama3_json", "mistral", "qwen3_coder", "glm45", "lfm2", "gemma4")
PARSERS = {name: TOOL_PARSERS[name].parse for name in FORMATS}
PARSERS |= {"required": parse_required_calls, "named": partial(parse_named_call, "f"), "none": parse_content}
THINKING = {"never": {}, "possible": {"<think>": "</think>"}, "begun": {"<think>": "</think>", "": "</think>"}}
F = '{"name": "f", "arguments": {"a": 1}}'
CALLED = [["f", '{"a": 1}']]
XML = "<function=f>\n<parameter=a>\n1\n</parameter>\n</function>"
UNCLOSED = "<function=f>\n<parameter=s>\nb\n<parameter=a>\n1\n</function>\n</tool_call>"


def form_of(reader, thinking="possible", parallel=True, streams=False, tools=TOOLS):
    tool_set = ToolSet("auto", {} if reader == "none" else tools, parallel=parallel)
    is_forced = reader in ("required", "named")
    return ReplyFormat(THINKING[thinking], PARSERS[reader], tool_set, reader in FORMATS, streams or is_forced)


def parsed(reader, text, cuts=(), **options):
    return parsed_reply(form_of(reader, **options), text, cuts)


@pytest.mark.parametrize(
    ("reader", "text", "content", "calls"),
    [
        ("hermes", f"Sure.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{F}", "Sure.", CALLED * 2),
        ("hermes", f"One\n<tool_call>{F}</tool_call>two", "One\ntwo", CALLED),
        ("hermes", f'<tool_call>{{"a"</tool_call><tool_call>{F}</tool_call>', '<tool_call>{"a"</tool_call>', CALLED),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\":1}"}</tool_call>', "", CALLED),
        ("hermes", '<tool_call>{"name": "get.time"}</tool_call>', "", [["get.time", "{}"]]),
        ("llama3_json", ' {"type": "function", "name": "f", "parameters": {"a": 1}} ; ' + F, "", CALLED * 2),
        ("llama3_json", f"Well.<|python_tag|>{F}", "Well.", CALLED),
        ("mistral", f"[TOOL_CALLS] [{F}, {F}] Done.", "Done.", CALLED * 2),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS]{"a": 1}', "", CALLED * 2),
        ("hermes", f"```json\n{F}\n```", "", CALLED),
        ("mistral", f' [{F}, {{"arguments": {{"a": 1}}, "name": "functions.f"}}] So.', "So.", CALLED * 2),
        ("hermes", '{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', []),
        ("hermes", f"Write {F}", f"Write {F}", []),
        ("hermes", '<tool_call>{"name": "find-all", "arguments": {}}</tool_', "", [["crm__find-all", "{}"]]),
        ("qwen3_coder", f"Sure.\n<tool_call>\n{XML}\n</tool_call>\n{XML}<tool_call>{F}", "Sure.", CALLED * 3),
        ("qwen3_coder", XML.replace("=f", "=g"), XML.replace("=f", "=g"), []),
        ("glm45", "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", "", CALLED),
        ("qwen3_coder", UNCLOSED, "", [["f", '{"s": "b", "a": 1}']]),
        ("glm45", "<tool_call>get.time</tool_call>", "", [["get.time", "{}"]]),
        ("lfm2", "<|tool_call_start|>[f(a=1), f(a=1)]<|tool_call_end|>So.", "So.", CALLED * 2),
        ("lfm2", "<|tool_call_start|>[crm__find-all(v=[true, None])]", "", [["crm__find-all", '{"v": [true, null]}']]),
        ("lfm2", "<|tool_call_start|>[f(a=open('x'))]", "<|tool_call_start|>[f(a=open('x'))]", []),
        ("required", f'[{F}, {{"name": "f", "arguments": {{"b', "", [*CALLED, ["f", '{"b']]),
        ("required", '[{"name": "f", "arg', '[{"name": "f", "arg', []),
        ("named", ' {"a": 1}\n', "", CALLED),
    ],
)
def test_calls_are_found(reader, text, content, calls):
    assert parsed(reader, text) == parsed(reader, text, range(len(text)), streams=True) == ("", content, calls)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "    x = '</parameter>'\n", "    x = '</parameter>'\n"),
        ({"type": "string"}, "007", "007"),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "3", 3),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': [None]}", {"a": [None]}),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, '"12"', '"12"'),
        ({"anyOf": [{"$ref": "#/$defs/Level"}, {"type": "null"}]}, "2", 2),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
    ],
)
def test_a_bare_value_takes_the_type_of_its_parameter(schema, written, value):
    tools = {"f": {"properties": {"a": schema}, "$defs": {"Level": {"enum": [1, 2]}}}}
    _, _, [(_, arguments)] = parsed("qwen3_coder", XML.replace("1", written), tools=tools)
    assert arguments == json.dumps({"a": value})


@pytest.mark.parametrize(
    ("reader", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "a long'),
        ("hermes", '{"name": "f", "arguments": {"s": "a long'),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"s": "a long'),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=s>\na long"),
    ],
)
def test_arguments_stream_before_the_call_ends_and_a_cut_call_that_did_not_stream_is_content(reader, text):
    assert ReplyParser(form_of(reader, streams=True)).feed(text, False) == [
        ("call", "f"),
        ("arguments", '{"s": "a long'),
    ]
    assert parsed(reader, text) == ("", text, [])


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "unknown", "arguments": {}}',
        '{"name": ["f"]}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "city": "Oslo"}',
        '{"name": "f", "arguments": {"a": NaN}}',
        '{"name": "f", "arguments": {"a": 1e999}}',
        '{"name": "f", "arguments": {"a": "\\ud800"}}',
        '{"name": "f", "arguments": {"a": 1}',
        "[5]",
        "[]",
        pytest.param("[" * 2000 + "]" * 2000, id="deep"),
    ],
)
def test_a_malformed_call_is_content(body):
    written = {"hermes": f"<tool_call>{body}</tool_call> ", "llama3_json": body, "mistral": f"a [TOOL_CALLS]{body}"}
    for reader, text in written.items():
        assert parsed(reader, text) == ("", text, [])


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        ("possible", "\n<think>\na <b> \n</think>\n\nc </think>\n", "a <b>", "c </think>\n"),
        ("possible", " a <think>b</think>", "", " a <think>b</think>"),
        ("possible", "<think>cut </thi", "cut </thi", ""),
        ("possible", " <thi", "", " <thi"),
        ("begun", "a</think>b", "a", "b"),
        ("begun", "<think>a</think>b", "a", "b"),
        ("never", "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_reasoning_is_what_an_opening_block_holds(thinking, text, reasoning, content):
    assert parsed("none", text, range(len(text)), thinking=thinking) == (reasoning, content, [])


def test_a_call_within_reasoning_is_not_made_and_a_lone_call_ends_the_answer():
    call = f"<tool_call>{F}</tool_call>"
    assert parsed("hermes", f"<think>{call}</think>{call}and{call}", parallel=False) == (call, "", CALLED)


MARKERS = [*{marker for name in FORMATS for marker in re.findall(r"<.*?>|\[\w+\]", TOOL_PARSERS[name].example)}]
MARKERS = [*sorted(MARKERS), "<think>", "</think>", "```", XML]
SCRAPS = st.sampled_from([*MARKERS, F, *F.split(), *'{}[]"\\<;, \nf', "<tool", "[TOOL"]) | st.text(max_size=2)
NOISE, CUTS = st.lists(SCRAPS, max_size=14).map("".join), st.lists(st.integers(0, 999), max_size=40)
VALUES = st.recursive(NOISE | st.integers() | st.none(), lambda inner: st.lists(inner, max_size=2), max_leaves=3)
CALLS = st.lists(
    st.tuples(st.sampled_from(list(TOOLS)), st.dictionaries(SCRAPS, VALUES, max_size=2)), min_size=1, max_size=3
)


@settings(max_examples=150)
@given(NOISE, CUTS, st.sampled_from(["never", "possible", "begun"]), st.booleans(), st.booleans())
def test_any_text_reads_alike_however_it_is_cut_and_none_is_lost(text, cuts, thinking, parallel, streams):
    for reader in PARSERS:
        read = partial(parsed, reader, text, thinking=thinking, parallel=parallel, streams=streams)
        reasoning, content, calls = whole = read()
        assert read(cuts) == read(range(len(text))) == whole
        if reader in FORMATS and not streams:
            assert all(name in TOOLS and isinstance(json.loads(arguments), dict) for name, arguments in calls)
        if not calls and thinking == "never":
            assert content == text
        elif not calls:
            bare = text.lstrip().removeprefix("<think>")
            bare = bare.replace("</think>", "", 1) if thinking == "begun" or bare != text.lstrip() else bare
            assert "".join((reasoning + content).split()) == "".join(bare.split())


@settings(max_examples=60)
@given(CALLS, CUTS, st.booleans(), st.booleans())
def test_any_arguments_come_back_from_every_format(calls, cuts, is_ascii, streams):
    dumps = partial(json.dumps, ensure_ascii=is_ascii)
    objects = [{"name": name, "arguments": arguments} for name, arguments in calls]
    for reader, text in [
        ("hermes", "\n".join(f"<tool_call>\n{dumps(call)}\n</tool_call>" for call in objects)),
        ("llama3_json", "; ".join(dumps({"name": name, "parameters": arguments}) for name, arguments in calls)),
        ("mistral", f"[TOOL_CALLS]{dumps(objects)}"),
        ("mistral", "".join(f"[TOOL_CALLS]{name}[ARGS]{dumps(arguments)}" for name, arguments in calls)),
        ("required", dumps(objects)),
    ]:
        reasoning, content, found = parsed(reader, f"<think>Hm.</think>\n{text}", cuts, streams=streams)
        assert (reasoning, content, [(name, json.loads(text)) for name, text in found]) == ("Hm.", "", calls)


@pytest.mark.parametrize("unit", ["<tool_call>", " ", "<", "{", '"\\', "[TOOL_CALLS]f"])
def test_the_work_is_linear_and_little_is_read_twice(unit):
    def calls_made(reader, count):
        parser, made = ReplyParser(form_of(reader)), []
        sys.setprofile(lambda *_: made.append(None))
        try:
            for chunk in [TOOL_PARSERS[reader].example.partition("b")[0], *[unit] * count]:
                parser.feed(chunk, is_last=False)
        finally:
            sys.setprofile(None)
        assert len(parser._text._text) < 200
        return len(made)

    for reader in FORMATS:
        assert calls_made(reader, 400) < 4.2 * calls_made(reader, 100)


def test_the_template_tells_the_format():
    assert detect_tool_parser("{{ tools }}<tool_call>") is TOOL_PARSERS["hermes"]
    assert detect_tool_parser("[TOOL_CALLS]") is TOOL_PARSERS["mistral"]
    assert detect_tool_parser("<|start_header_id|>ipython") is TOOL_PARSERS["llama3_json"]
    assert detect_tool_parser("<tool_call>\n<function=") is TOOL_PARSERS["qwen3_coder"]
    assert detect_tool_parser("<tool_call>\n<invoke name=") is detect_tool_parser("{{ tools }}") is None
