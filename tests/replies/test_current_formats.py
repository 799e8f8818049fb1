"""Harmony, Gemma 4's format and Qwen3.5's early calls: their parsers, grammars and way back into a prompt."""

import json
import random
from functools import partial
from unittest.mock import Mock

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwise import InvalidInputError, SamplingParams
from spanwise.json_schemas import simplified_schema
from spanwise.prompts.chat.conversation import Conversation
from spanwise.readouts.guide import Guide
from spanwise.replies.cursor import Cursor, literal
from spanwise.replies.formats import gemma_replies, harmony
from spanwise.replies.parser import ReplyFormat, ReplyParser
from spanwise.replies.planner import ChatPlanner
from spanwise.replies.reasoning_parser import THOUGHT_CHANNEL
from spanwise.replies.tool_parsers import TOOL_PARSERS
from spanwise.replies.tool_set import ToolSet, read_tools
from spanwise.structured_outputs import StructuredOutputsParams
from tests.json_schemas.test_random_schemas import is_comparable, random_schema
from tests.support import chat_formats, serving, tiny
from tests.support.chat_formats import GEMMA, HARMONY, QWEN
from tests.support.replies import parsed_reply

ASK = [{"role": "user", "content": "Weather?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
OSLO = '{"city": "Oslo"}'
CALLED = [["f", OSLO]]
NEXT, Q = "<|end|><|start|>assistant", '<|"|>'
ANALYSIS, PREAMBLE, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))
HARMONY_CALL = f" to=functions.f<|channel|>commentary json<|message|>{OSLO}"
GEMMA_CALL = f"<|tool_call>call:f{{city:{Q}Oslo{Q}}}<tool_call|>"
XML_CALL = "<tool_call>\n<function=f>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"


def tools_of(schema=CITY, **fields):
    return [{"type": "function", "function": {"name": "f", "parameters": schema, **fields}}]


def form_of(name, streams=False, **fields):
    tools = ToolSet("auto", {"f": CITY, "get.time": {}}, **fields)
    if name == "harmony":
        return ReplyFormat(parse=partial(harmony.parse_reply, True), tools=tools, streams_calls=streams)
    parser, markers = TOOL_PARSERS[name], dict([THOUGHT_CHANNEL]) if name == "gemma4" else {"": "</think>"}
    parse = partial(gemma_replies.parse_reply, parser.readers) if name == "gemma4" else parser.parse
    return ReplyFormat(markers, parse, tools, streams_calls=streams, call_readers=parser.readers)


def parsed(name, text, **fields):
    """The parts of a reply, which are the same when it is streamed by the character."""
    whole = parsed_reply(form_of(name, **fields), text)
    assert parsed_reply(form_of(name, streams=True, **fields), text, range(len(text))) == whole
    return whole


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"{ANALYSIS} a <b>\n\n{NEXT}{FINAL}c\n", " a <b>\n\n", "c\n", []),
        (f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{PREAMBLE}c{NEXT}{FINAL}d<|return|>", "a\n\nb", "c\n\nd", []),
        (f"{ANALYSIS}a{NEXT}{PREAMBLE}Wait.{NEXT}{HARMONY_CALL}<|call|>", "a", "Wait.", CALLED),
        (HARMONY_CALL + NEXT + HARMONY_CALL, "", "", CALLED * 2),
        (f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{OSLO}", "", "", CALLED),
        (f"<|channel|>commentary to=functions.f<|constrain|>json<|message|>\n{OSLO}\n", "", "", CALLED),
        (f"<|channel|>analysis to=functions.f code<|message|>{OSLO}", "", "", CALLED),
        ("<|channel|>commentary to=functions.get.time<|channel|>commentary<|message|>{}", "", "", [["get.time", "{}"]]),
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}", []),
        (f"{ANALYSIS}a{FINAL}b", "a", "b", []),
        (f"{ANALYSIS}a{NEXT}<|channel|>fin", "a", "", []),
        (f"{ANALYSIS}a<|end|>b", "a", "b", []),
        (f"{ANALYSIS}a{NEXT}<|channel|>commentary to=", "a", "", []),
        ("<|channel|>final to=user<|message|>a", "", "a", []),
        ("<|channel|>Hello there", "", "Hello there", []),
        (f"<|channel|>analysis We think.{NEXT}<|channel|>final So.", "We think.", "So.", []),
        (f"<|channel|>commentary?<|message|>a{NEXT}<|channel|>??<|message|>b", "", "a\n\nb", []),
        (f"{ANALYSIS}a<|constrain|>b<|end|><|start|>final<|message|>c<|message|><|start|>", "ab", "c", []),
        ("<|channel|>analysis<|channel|>commentary<|message|>a", "a", "", []),
        *(
            (f"{header}{OSLO}", "", "", CALLED)
            for header in (
                "<|channel|>commentary to=functions.fjson<|message|>",
                "<|channel|>commentary to=functions.f <|constrain|>application/json<|message|>",
                "<|channel|>commentary to=functions.f to=assistant<|channel|>commentary?<|message|>",
                "<|channel|>commentary to=functions.f <|constrain|>json",
                "<|start|>assistant<|channel|>f<|channel|>commentary<|message|>",
            )
        ),
        (f"{FINAL}<tool_call>{json.dumps({'name': 'f', 'arguments': OSLO})}</tool_call>", "", "", CALLED),
        *(
            (text, "", text, [])
            for text in (
                "to be or not",
                "<|channel|>analysis to=python<|message|>print(1)",
                "<|channel|>commentary to=functions.f <|constrain|>",
                "<|channel|>commentary to=functions.f<|message|>Oslo",
            )
        ),
    ],
)
def test_harmony_is_read_by_its_headers(text, reasoning, content, calls):
    assert parsed("harmony", text) == (reasoning, content, calls)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{}", {}),
        ("{a:[],b:{},c:[[1,-2.5e3],{d:null}],e:true}", {"a": [], "b": {}, "c": [[1, -2500.0], {"d": None}], "e": True}),
        (f'{{a:{Q}"x":\\{{1,\n]<tool_call|>{Q},b:{Q}{Q}}}', {"a": '"x":\\{1,\n]<tool_call|>', "b": ""}),
        (f"{{a:{Q}a {Q} mark{Q}}}", {"a": f"a {Q} mark"}),
        (f'{{ {Q}a:b{Q} : None , "c": "d\\n", e-f g: [1, Oslo,], }}', {"a:b": None, "c": "d\n", "e-f g": [1, "Oslo"]}),
        (f"{{a:'it's {{x}}, y',b:['\\w'{Q}]}}", {"a": "it's {x}, y", "b": ["\\w"]}),
        ("{city='Oslo',a=b:{city=c:1}}", {"city": "Oslo", "a=b": {"city=c": 1}}),
        (f"{{a:[{{b:1}}],c:{Q}d{Q}", {"a": [{"b": 1}], "c": "d"}),
    ],
)
def test_gemmas_arguments_become_json(written, arguments):
    text = f"<|channel>thought\n a\n\n<channel|>So.<|tool_call>call:f{written}<tool_call|>{GEMMA_CALL}"
    assert parsed("gemma4", text) == (" a\n", "So.", [["f", json.dumps(arguments)], *CALLED])


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"<|channel>thought\n<channel|>So.<channel|>{GEMMA_CALL}<tool_call|>", "", "So.", CALLED),
        ("<|channel><|channel>thought\na\n<channel|>b", "a", "b", []),
        ("thought\n<channel|>A thought <|channel>thought\nb<channel|>came.", "b", "A thought came.", []),
        (f"<|channel>thought\na<channel|>call:f{{city:{Q}Oslo{Q}}}", "a", "", CALLED),
        (f"<|channel>thought\na{GEMMA_CALL.replace('call:f', 'call:api:f')}", "a", "", CALLED),
        (GEMMA_CALL.replace("Oslo", "<channel|>"), "", "", [["f", '{"city": "<channel|>"}']]),
        ("call:g{} or call:f{}", "", "call:g{} or call:f{}", []),
    ],
)
def test_gemma_uses_its_markers_loosely(text, reasoning, content, calls):
    assert parsed("gemma4", text) == (reasoning, content, calls)


@pytest.mark.parametrize("body", ["g{}", "f{a}", "f{a:1]}", "f{a:}", f"f{{a:{Q}b}}", "f{a:" + "[" * 2000], ids=range(6))
def test_a_malformed_call_of_gemmas_is_content(body):
    text = f"<|tool_call>call:{body}<tool_call|>"
    assert parsed_reply(form_of("gemma4"), text) == ("", text, [])


@pytest.mark.parametrize(("name", "call"), [("harmony", HARMONY_CALL), ("gemma4", GEMMA_CALL)])
def test_arguments_stream_and_a_cut_call_that_did_not_is_content(name, call):
    text = call.partition("lo")[0]
    assert ReplyParser(form_of(name, streams=True)).feed(text, False) == [("call", "f"), ("arguments", '{"city": "Os')]
    assert parsed_reply(form_of(name), text) == ("", text, [])


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"Hm.\n\n{XML_CALL}\n{XML_CALL}\n", "Hm.", "", CALLED * 2),
        (f"Hm.\n{XML_CALL}\n</think>\n\n", "Hm.", "", CALLED),
        (f"Try {XML_CALL} or not.\n{XML_CALL}", f"Try {XML_CALL} or not.", "", CALLED),
        (f"{XML_CALL}\n</think>\n\nNo.", XML_CALL, "No.", []),
        (f"{XML_CALL}</think>{XML_CALL}", XML_CALL, "", CALLED),
        (f"{XML_CALL[:45]}</think>No.", XML_CALL[:45], "No.", []),
        (f"{XML_CALL}\n{XML_CALL[:45]}", f"{XML_CALL}\n{XML_CALL[:45]}", "", []),
        (XML_CALL.replace("=f", "=g"), XML_CALL.replace("=f", "=g"), "", []),
    ],
)
def test_a_call_in_the_reasoning_is_made_if_the_reply_ends_with_it(text, reasoning, content, calls):
    assert parsed("qwen3_coder", text) == (reasoning, content, calls)


def test_a_call_in_the_reasoning_keeps_to_the_requests_limits():
    assert parsed("qwen3_coder", XML_CALL * 2, parallel=False) == ("", "", CALLED)
    assert parsed("qwen3_coder", XML_CALL, strict=frozenset("f")) == (XML_CALL, "", [])


SCRAPS = [*chat_formats.MARKERS, NEXT, ANALYSIS, FINAL, HARMONY_CALL, GEMMA_CALL, XML_CALL, XML_CALL[:45]]
SCRAPS += ["<|channel>thought", "<|tool_call>call:f{", "a:", " to=functions.f", "<|", " 7 ", *"{}[]\",\n '"]
SCRAPS += ["city=", "call:f{", "thought", "final"]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(SCRAPS), max_size=12).map("".join), st.lists(st.integers(0, 999)), st.booleans())
def test_any_text_reads_alike_however_it_is_cut_and_none_is_lost(text, cuts, streams):
    for name in ("harmony", "gemma4", "qwen3_coder"):
        read = partial(parsed_reply, form_of(name, streams), text)
        assert read(cuts) == read(range(len(text))) == (whole := read())
        if not streams and name != "harmony":  # there, a word in a header is markup
            assert str(whole).count("7") == text.count("7")


def test_a_long_chunk_is_searched_once_for_a_marker_that_it_lacks():
    text, absent = Cursor(), Mock(wraps=literal("b"))
    text.add("a" * 50, is_last=True)
    for _ in range(50):
        list(text.until([literal("a"), absent], len))
    assert absent.search.call_count == 1


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with tiny.load(chat_formats.save_checkpoint(tmp_path_factory.mktemp("formats"))) as engine:
        yield engine


def chat(llm, source, text="", params=None, messages=ASK, **options):
    """The result of a model that begins with `text`."""
    processors = [serving.begin(text, llm.get_tokenizer())]
    params = SamplingParams(**{"max_tokens": 200, "seed": 0, "logits_processors": processors} | (params or {}))
    return llm.chat(messages, params, chat_template=source, parse=True, use_tqdm=False, **options)[0]


def parts_of(result):
    message = result.outputs[0].message
    calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message["tool_calls"] or ()]
    return message["reasoning"], message["content"], calls


@pytest.mark.parametrize(
    ("source", "text", "ending"),
    [
        (HARMONY, f"{ANALYSIS}Hm.{NEXT}{PREAMBLE}So.{NEXT}{HARMONY_CALL.replace(': ', ':')}", "<|call|>"),
        (GEMMA, f"<|channel>thought\nHm.\n<channel|>So.{GEMMA_CALL}{GEMMA_CALL}", "<|tool_response>"),
    ],
    ids=["Harmony", "Gemma"],
)
def test_a_reply_ends_at_its_formats_token_and_renders_as_it_was_generated(llm, source, text, ending):
    first = chat(llm, source, f"{text}{ending}More", tools=tools_of())
    reasoning, content, calls = parts_of(first)
    assert (reasoning, content, json.loads(calls[0][1])) == ("Hm.", "So.", {"city": "Oslo"})
    history = [*ASK, first.outputs[0].message, {"role": "tool", "content": "Rain."}]
    second = chat(llm, source, params={"max_tokens": 0}, messages=history, tools=tools_of())
    known = first.prompt_token_ids + first.outputs[0].token_ids[:-1]
    assert second.prompt_token_ids[: len(known)] == known


@pytest.mark.parametrize("tools", [None, tools_of()], ids=["plain", "tools"])
def test_gemmas_stray_markers_stay_out_of_a_chats_content(llm, tools):
    result = chat(llm, GEMMA, "So<channel|>.<|channel>thought\nHm.<channel|><turn|>", tools=tools)
    assert parts_of(result) == ("Hm.", "So.", [])


def test_harmony_gets_each_call_with_its_result(llm):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "ba"]
    for turns in ([calls], [calls[:1], calls[1:]]):
        history = [*ASK, *({"role": "assistant", "tool_calls": each} for each in turns), *results]
        prompt = chat(llm, HARMONY, params={"max_tokens": 0}, messages=history).prompt
        places = [prompt.index(text) for text in ("functions.b", ">B<", "functions.a", ">A<")]
        assert places == sorted(places)


@pytest.mark.parametrize(
    "structure", [{"json": CITY}, {"regex": r'\{"city": "(Oslo|Lima)"\}'}, {"grammar": f"root ::= {json.dumps(OSLO)}"}]
)
def test_a_structured_output_holds_only_harmonys_final_message(llm, structure):
    result = chat(llm, HARMONY, f"{ANALYSIS}Not JSON.{NEXT}", {"structured_outputs": structure})
    reasoning, content, _ = parts_of(result)
    assert reasoning == "Not JSON."
    jsonschema.validate(json.loads(content), CITY)


@pytest.mark.parametrize(
    ("source", "thought", "head"),
    [
        (HARMONY, f"{ANALYSIS}Hm.{NEXT}", " to="),
        (GEMMA, "Hm.<channel|>", "<|tool_call>"),
        (QWEN, "Hm.</think>", "<tool_call>"),
    ],
    ids=["Harmony", "Gemma", "Qwen"],
)
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "f"}}, "auto"], ids=str)
def test_forced_and_strict_calls_are_in_the_models_own_format(llm, source, thought, head, choice):
    options = {"tool_choice": choice, "parallel_tool_calls": False, "chat_template_kwargs": {"enable_thinking": True}}
    is_strict = choice == "auto"
    result = chat(llm, source, thought + head * is_strict, tools=tools_of(strict=is_strict), **options)
    reasoning, content, [(_, arguments)] = parts_of(result)
    assert (reasoning, content) == ("Hm.", None)
    assert "to=functions.f" in result.outputs[0].text if source is HARMONY else head in result.outputs[0].text
    jsonschema.validate(json.loads(arguments), CITY)


def test_harmony_cannot_call_a_tool_that_it_only_sees(llm):
    result = chat(llm, HARMONY, ANALYSIS + NEXT, tools=tools_of(), tool_choice="none")
    assert result.outputs[0].text.startswith(f"{ANALYSIS}{NEXT}<|channel|>final")


def test_harmony_forces_a_custom_tools_grammar(llm):
    shape = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "ab{3}"}}
    tools = [{"type": "custom", "custom": {"name": "f", "format": shape}}]
    (output,) = chat(llm, HARMONY, f"{ANALYSIS}{NEXT}", tools=tools, tool_choice="required").outputs
    assert output.message["tool_calls"][0]["custom"] == {"name": "f", "input": "abbb"}


def test_harmonys_reasoning_can_be_bounded_or_turned_off(llm):
    for text, reasoning in (("1234", "1234"), ("123<|end|>", "123")):  # the model may have begun to close it
        result = chat(llm, HARMONY, ANALYSIS + text, {"thinking_token_budget": 4})
        assert result.outputs[0].text.startswith(ANALYSIS + reasoning + NEXT)
        assert parts_of(result)[0] == reasoning
    result = chat(llm, HARMONY, chat_template_kwargs={"enable_thinking": False, "reasoning_effort": "none"})
    assert result.prompt.startswith("low")
    assert result.outputs[0].text.startswith("<|channel|>final")


@pytest.mark.parametrize("thought", ["", f"{ANALYSIS}a|n{NEXT}"])
def test_stop_strings_pass_over_harmonys_reasoning_and_headers(llm, thought):
    assert parts_of(chat(llm, HARMONY, f"{thought}{FINAL}b|c", {"stop": ["|", "n"]}))[1] == "b"


def test_harmony_continues_a_final_message(llm):
    source = HARMONY.replace("{{ reasoning_effort }}", "")
    options = {"add_generation_prompt": False, "continue_final_message": True}
    messages = [*ASK, {"role": "assistant", "content": "It"}]
    assert parts_of(chat(llm, source, " rains.<|return|>", messages=messages, **options)) == (None, " rains.", [])


def test_vllms_names_choose_harmony(llm):
    parser, text = llm._engine.input_processor.parser, f"{ANALYSIS}a{NEXT}{FINAL}b"
    for names, expected in (
        (("openai", None), ("a", "b", [])),
        ((None, "openai_gptoss"), ("a", "b", [])),
        (("openai", "none"), ("", f"{ANALYSIS}a<|end|>\n\nb", [])),
    ):
        plan = ChatPlanner(parser, *names).plan(Conversation(ASK), ToolSet(), None)
        assert parsed_reply(plan.form, text) == expected


TREE = {"properties": {"leaf": {"type": "boolean"}, "twigs": {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}}}
PLACE = {"type": "object", "properties": {"code": {"type": "string", "pattern": "^[A-Z]{2}$"}}, "required": ["code"]}
PROPERTIES = {
    "Text": {"type": "string"},
    "short": {"type": "string", "minLength": 2, "maxLength": 3},
    "hour": {"type": "integer", "minimum": 3, "maximum": 20},
    "a:b": {"enum": ["", "é", 1.5, None]},
    "pair": {"type": "array", "items": {"$ref": "#/$defs/Place"}, "minItems": 2, "maxItems": 3},
    "tuple": {"type": "array", "prefixItems": [{"$ref": "#/$defs/Place"}], "items": False},
    "map": {"type": "object", "additionalProperties": {"type": ["boolean", "null"]}},
    "any": {},
}


def random_arguments(llm, source, schema, count):
    """The parsed arguments of random walks through the grammar of a forced call, as far as they end in time."""
    processor, tokenizer, draw = llm._engine.input_processor, llm.get_tokenizer(), random.Random(0)
    tools = read_tools(tools_of(schema, strict=True), "required", False)[1]
    conversation = Conversation(ASK, source, tools=tools_of(schema), variables={"enable_thinking": False})
    plan = ChatPlanner(processor.parser).plan(conversation, tools, None)
    grammars = processor.grammars()
    grammar = grammars.compile(StructuredOutputsParams(**plan.constraint.options))
    closers = tokenizer.convert_tokens_to_ids([Q, *'}]:,"'])
    weights = np.array([60.0 if token in closers else 1.0 for token in range(len(grammars.pieces))])
    for _ in range(count):
        guide, ids = Guide(grammars, grammar, frozenset([tiny.EOS])), []
        while len(ids) < 500:
            allowed = np.unpackbits(guide.mask(), count=len(weights), bitorder="little")
            ids += draw.choices(range(len(weights)), allowed * weights)
            if ids[-1] == tiny.EOS or guide.advance(ids[-1]):
                _, content, [(_, arguments)] = parsed_reply(plan.form, tokenizer.decode(ids).removesuffix("</s>"))
                assert not content.strip(), tokenizer.decode(ids)
                yield arguments
                break


@pytest.mark.parametrize(
    "schema", [TREE, {"properties": PROPERTIES, "required": ["short", "pair"], "$defs": {"Place": PLACE}}], ids=range(2)
)
def test_whatever_gemmas_grammar_allows_follows_the_schema(llm, schema):
    found = list(random_arguments(llm, GEMMA, schema, 5))
    assert len(found) > 2
    for arguments in found:
        jsonschema.validate(json.loads(arguments), schema)


@pytest.mark.slow
@pytest.mark.parametrize("source", [GEMMA, QWEN], ids=["Gemma", "Qwen"])
def test_a_forced_call_follows_random_schemas(llm, source):
    checked = 0
    for seed in range(600):
        schema = {"type": "object", "properties": {"v": random_schema(random.Random(seed), 2)}, "required": ["v"]}
        schema = schema if seed % 4 else {"allOf": [schema]}
        try:
            simplified_schema("tools", schema, strict=True)
        except InvalidInputError:
            continue
        if "patternProperties" in str(schema) and "#" in str(schema):
            continue  # llguidance refuses some of these in JSON too
        for arguments in filter(is_comparable, random_arguments(llm, source, schema, 4)):
            jsonschema.validate(json.loads(arguments), schema)
            checked += 1
    assert checked > 1000
