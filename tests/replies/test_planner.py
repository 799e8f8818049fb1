"""Formats come from the checkpoint, and `LLM.chat` parses replies by them."""

import json

import jsonschema
import pytest
from transformers.utils.chat_parsing import parse_response

from spanwise import SamplingParams
from spanwise.prompts.chat.conversation import Conversation
from spanwise.replies.parser import ReplyFormat
from spanwise.replies.planner import ChatPlanner
from spanwise.replies.tool_parsers import TOOL_PARSERS
from spanwise.replies.tool_set import read_tools
from tests.support import serving, tiny
from tests.support.replies import parsed_reply

ASK = [{"role": "user", "content": "Weather?"}]
STOP = {"type": "object", "properties": {"hour": {"enum": [6, 18]}}, "required": ["hour"]}
PROPERTIES = {"city": {"enum": ["Oslo", "Lima"]}, "note": {"type": "string"}, "stop": {"$ref": "#/$defs/Stop"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city", "stop"], "$defs": {"Stop": STOP}}
TOOLS = [{"type": "function", "function": {"name": "trip", "parameters": SCHEMA}}]
ARGUMENTS = {"city": "Oslo", "note": "12", "stop": {"hour": 6}}
CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def template(hint=""):
    return "{{ tools | tojson if tools }}{# " + hint + " #}" + tiny.TEMPLATE


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder, backend = tmp_path_factory.mktemp("planned"), tiny.byte_level_tokenizer()
    tiny.save_model(folder, max_position_embeddings=2000)
    backend.add_special_tokens(["<tool_call>", "</tool_call>", "<arg_value>", "</arg_value>", "[THINK]", "[/THINK]"])
    tiny.save_tokenizer(folder, backend, chat_template=template())
    with tiny.load(folder) as engine:
        yield engine


def reply(llm, text, ending="</s>", params=None, **options):
    """The output of a model that begins with `text`."""
    processors = [serving.begin(text + ending, llm.get_tokenizer())]
    params = SamplingParams(**{"max_tokens": 400, "seed": 0, "logits_processors": processors} | (params or {}))
    return llm.chat(ASK, params, use_tqdm=False, **{"parse": True} | options)[0].outputs[0]


def calls_of(output):
    return [json.loads(call["function"]["arguments"]) for call in output.message["tool_calls"]]


DECLARED = {
    "own markers": (
        {
            "thinking": {"open": "<plan>", "close_pattern": r"</plan>\s*"},
            "tool_calls": {"open": "<do>", "close": "</do>", "content": "json", "repeats": True},
            "content": {"close_pattern": r"\s*</reply>|$"},
        },
        f"<plan>Hm.</plan> So.<do>{json.dumps({'name': 'trip', 'arguments': ARGUMENTS})}</do></reply>",
    ),
    "channels": (
        {
            "thinking": {"open": "<to>self<m>", "close": "<end>"},
            "content": {"open": "<to>user<m>", "close": ["<end>", "<done>"]},
            "tool_calls": {"open_pattern": r"<to>tool\.(?P<name>\w+)<m>", "close": "<end>"}
            | {"content": "json", "transform": CALL, "repeats": True},
        },
        f"<to>self<m>Hm.<end>bot<to>user<m>So.<end>bot<to>tool.trip<m>{json.dumps(ARGUMENTS)}<end>",
    ),
    "a dialect of JSON": (
        {
            "reasoning_content": {"open_pattern": "<(plan|idea)>", "close_pattern": "</(plan|idea)>"},
            "tool_calls": {"open_pattern": r"call:(?P<name>\w+)", "close": ";", "content": "json", "repeats": True}
            | {"content_args": {"unquoted_keys": True, "string_delims": [["«", "»"]]}, "transform": CALL},
            "content": {},
        },
        "<idea>Hm.</idea>So.call:trip{city:«Oslo»,note:«12»,stop:{hour:6}};",
    ),
    "tags": (
        {
            "reasoning": {"open": "<plan>", "close": "</plan>"},
            "tool_calls": {"open_pattern": r"<use (?P<name>\w+)>", "close": "</use>", "content": "xml-inline"}
            | {"content_args": {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</>"}, "transform": CALL, "repeats": True},
            "content": {},
        },
        '<plan>Hm.</plan>So.<use trip><city>Oslo</><note>12</><stop>{"hour": 6}</></use>',
    ),
    "Python": (
        {
            "reasoning": {"open": "<plan>", "close": "</plan>"},
            "tool_calls": {"open": "<do>", "close": "</do>", "content": "python-call-list", "transform_each": True}
            | {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}},
            "content": {},
        },
        "<plan>Hm.</plan>So.<do>[trip(city='Oslo', note='12', stop={'hour': 6})]</do>",
    ),
}


@pytest.mark.parametrize("name", DECLARED)
def test_a_response_template_reads_as_in_transformers(llm, monkeypatch, name):
    fields, text = DECLARED[name]
    declared = {"start_anchor": "[assistant] ", "fields": fields}
    tools = [
        {"type": "function", "function": {"name": "trip", "parameters": {"properties": PROPERTIES | {"stop": STOP}}}}
    ]
    expected = parse_response(text, declared, prefix="", tools=tools)
    (call,) = (call.get("function", call) for call in expected["tool_calls"])
    assert call == {"name": "trip", "arguments": ARGUMENTS}

    monkeypatch.setattr(llm.get_tokenizer(), "response_template", declared)
    output = reply(llm, text, tools=TOOLS)
    assert (output.message["reasoning"], output.message["content"]) == ("Hm.", expected["content"])
    assert calls_of(output) == [ARGUMENTS]
    planner = ChatPlanner(llm._engine.input_processor.parser)
    form = planner.plan(Conversation(ASK, tools=TOOLS), read_tools(TOOLS, None, True)[1], None).form
    assert parsed_reply(form, text, range(len(text))) == parsed_reply(form, text)
    assert reply(llm, "No markers at all").message["content"] == "No markers at all"


def test_a_response_template_that_cannot_be_followed_is_named(llm, monkeypatch, caplog):
    monkeypatch.setattr(llm.get_tokenizer(), "response_template", {"fields": {"tool_calls": {"content": "toml"}}})
    assert reply(llm, "Hi").message["content"] == "Hi"
    assert "response_template cannot be used" in caplog.text


@pytest.mark.parametrize(
    ("hint", "text"),
    [
        ("<tool_call><function=", "<tool_call>\n<function=trip>\n<parameter=city>\nOslo\n</parameter>"),
        ("<arg_key>", "<tool_call>trip<arg_key>city</arg_key><arg_value>Oslo</arg_value>"),
    ],
    ids=["Qwen's XML", "GLM's tags"],
)
def test_a_strict_tool_is_enforced_in_a_format_of_tags(llm, hint, text):
    def called(schema, text):
        tools = [{"type": "function", "function": {"name": "trip", "parameters": schema, "strict": True}}]
        output = reply(llm, text, "", tools=tools, chat_template=template(hint), parallel_tool_calls=False)
        (arguments,) = calls_of(output)
        jsonschema.validate(arguments, schema)
        return arguments

    free_text = text.partition("trip")[2].lstrip(">").replace("city", "note").replace("Oslo", "a <b>")
    assert called(SCHEMA, text + free_text).items() >= {"city": "Oslo", "note": "a <b>"}.items()
    limited = {"properties": {"code": {"type": "string", "pattern": "^[A-Z]{3}$"}}, "required": ["code"]}
    assert called(limited, '<tool_call>{"name"').keys() == {"code"}  # only JSON can enforce it, so Hermes' is asked for


@pytest.mark.parametrize("options", [{}, {"tag_pattern": "("}, {"tag_pattern": "(?P<key>a)", "value_parser": "int"}])
def test_malformed_content_args_leave_a_call_as_text(llm, monkeypatch, caplog, options):
    calls = {"open": "<do>", "close": "</do>", "content": "xml-inline", "content_args": options}
    monkeypatch.setattr(llm.get_tokenizer(), "response_template", {"fields": {"tool_calls": calls}})
    assert reply(llm, "<do>a</do>", tools=TOOLS).message["content"] == "<do>a</do>"
    assert "content_args cannot be used" in caplog.text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Write <function=trip> to call it.", ("", "Write <function=trip> to call it.", [])),
        ('<tool_call>{"name": "trip", "arguments": null}</tool_call>', ("", "", [["trip", "{}"]])),
    ],
)
def test_a_stream_tells_calls_from_prose(text, expected):
    tools = read_tools(TOOLS, None, True)[1]
    form = ReplyFormat(parse=TOOL_PARSERS["qwen3_coder"].parse, tools=tools, streams_calls=True)
    assert parsed_reply(form, text, range(len(text))) == expected


def test_a_parsed_message_can_be_sent_back(llm):
    output = reply(llm, "[THINK]Hm.[/THINK]" + json.dumps({"name": "trip", "arguments": ARGUMENTS}), tools=TOOLS)
    assert (output.message["reasoning"], output.message["content"], calls_of(output)) == ("Hm.", None, [ARGUMENTS])
    history = [*ASK, output.message, {"role": "tool", "content": "Booked."}]
    assert json.dumps(ARGUMENTS) in llm.chat(history, tiny.greedy(0), tools=TOOLS, use_tqdm=False)[0].prompt
    forced = reply(llm, '[{"name":"trip","arguments":{"city":"Lima","stop"', "", tools=TOOLS, tool_choice="required")
    jsonschema.validate(calls_of(forced)[0], SCHEMA)
    assert reply(llm, "[THINK]Hm.[/THINK]Hi", parse=False).message is None


@pytest.mark.parametrize(
    ("text", "stop", "reasoning", "content"),
    [
        ("[THINK]a\nb[/THINK]\n\nc\nd", "\n", "a\nb", "c"),
        (" <think>a.</think>b.c", ".", "a.", "b"),
        ("<thin>a", "<", None, ""),
        ("a.b", ".", None, "a"),
        ("<think>a</think>b", "</think>", "a", ""),
    ],
)
def test_stop_strings_apply_after_the_reasoning(llm, text, stop, reasoning, content):
    output = reply(llm, text, params={"stop": stop})
    assert (output.message["reasoning"], output.message["content"], output.stop_reason) == (reasoning, content, stop)


def test_parsing_keeps_the_markers_and_special_tokens_that_the_caller_set(llm):
    kept = llm.get_tokenizer().convert_tokens_to_ids(["<arg_value>"])
    params = {"reasoning_markers": {"(": ")"}, "keep_special_token_ids": kept}
    message = reply(llm, "(Hm.)a<arg_value>", params=params).message
    assert (message["reasoning"], message["content"]) == ("Hm.", "a<arg_value>")


def test_a_thinking_budget_closes_reasoning_that_is_still_open(llm):
    params, ids_of = (
        {"thinking_token_budget": 5, "max_tokens": 12, "ignore_eos": True},
        llm.get_tokenizer().convert_tokens_to_ids,
    )
    closing = ids_of("[/THINK]")
    params["logit_bias"] = {closing: -100}
    assert reply(llm, "[THINK]", "", params).token_ids.index(closing) == 6
    opened = llm.chat(ASK, tiny.greedy(**params), chat_template=template() + "[THINK]", parse=True, use_tqdm=False)
    assert opened[0].outputs[0].token_ids.index(closing) == 5
    assert reply(llm, "[THINK]a[/THINK]", "", params).token_ids.count(closing) == 1
    assert closing not in reply(llm, "Hi", "", params).token_ids
    with pytest.raises(ValueError, match="needs reasoning_markers"):
        llm.generate("a", tiny.greedy(thinking_token_budget=5))


@pytest.mark.parametrize(
    ("switch", "asked", "opens"),
    [("enable_thinking is false", None, True), ("enable_thinking", None, False), ("enable_thinking", True, True)],
    ids=["on by default", "off by default", "asked for"],
)
def test_a_grammar_opens_the_reasoning_only_if_the_model_would(llm, switch, asked, opens):
    source = "{{ 'Mode.' if " + switch + " }}" + template("[THINK][/THINK]")
    options = {"chat_template": source, "chat_template_kwargs": {"enable_thinking": asked} if asked else {}}
    (result,) = llm.chat(ASK, tiny.greedy(1, structured_outputs={"regex": "a"}), parse=True, use_tqdm=False, **options)
    assert result.prompt.endswith("[THINK]\n") == opens
