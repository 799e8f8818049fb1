"""With each family's real chat template, a reply that a client sends back renders to the tokens that were generated."""

import json
import re
from itertools import product

import anthropic
import pytest

from spanwise import SamplingParams
from tests.support import chat_formats, serving, templates, tiny

pytestmark = pytest.mark.slow

ASK = {"role": "user", "content": "Weather?"}
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer", "enum": [1, 2], "default": 1},
    "more": {"type": "object", "properties": {"at": {"type": "array"}, "wet": {"type": "boolean"}}},
}
TOOL = {"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": TOOL}]
ARGUMENTS = {"city": 'Tromsø "N"\n', "days": 2, "more": {"at": [1.5, "a"], "wet": True}}
JSON, Q, NEXT = json.dumps(ARGUMENTS, ensure_ascii=False), '<|"|>', "<|end|><|start|>assistant"
HARMONY_CALL = f" to=functions.weather<|channel|>commentary json<|message|>{JSON}<|call|>"
GEMMA_CALL = (
    f"<|tool_call>call:weather{{city:{Q}{ARGUMENTS['city']}{Q},days:2,more:{{at:[1.5,{Q}a{Q}],wet:true}}}}<tool_call|>"
)
XML_CALL = (
    f"<tool_call>\n<function=weather>\n<parameter=city>\n{ARGUMENTS['city']}\n</parameter>\n<parameter=days>\n2\n"
    f"</parameter>\n<parameter=more>\n{json.dumps(ARGUMENTS['more'])}\n</parameter>\n</function>\n</tool_call>"
)
JSON_CALL = f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>'
ANALYSIS, THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}", "<|channel>thought\nHm.\n<channel|>"
GEMMA_REPLIES = [f"{THOUGHT}So.{GEMMA_CALL * 2}<|tool_response>", f"{THOUGHT}{GEMMA_CALL}<|tool_response>"]
QWEN_REPLIES = [f"So.\n\n{XML_CALL}\n{XML_CALL}<|im_end|>", f"{XML_CALL}<|im_end|>"]
CASES = [
    ("gptoss", True, [f"{ANALYSIS}<|channel|>commentary<|message|>So.{NEXT}{HARMONY_CALL}", ANALYSIS + HARMONY_CALL]),
    *((name, True, GEMMA_REPLIES) for name in ("gemma4", "gemma4_v7")),
    *((name, True, [GEMMA_REPLIES[0], GEMMA_REPLIES[1].partition("\n")[2]]) for name in ("gemma4_v5", "gemma4_v10")),
    ("gemma4_v5", False, [reply.removeprefix(THOUGHT) for reply in GEMMA_REPLIES]),
    *(
        (name, thinks, ["Hm.\n</think>\n\n" * thinks + reply for reply in QWEN_REPLIES])
        for name in ("qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8")
        for thinks in (True, False)
    ),
    ("qwen3_vl", False, [f"So.\n{JSON_CALL}\n{JSON_CALL}<|im_end|>", f"{JSON_CALL}<|im_end|>"]),
]
"""A template, whether the model thinks, and its replies in two steps of an agent."""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return templates.of_trl(tmp_path_factory.mktemp("templates"))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return chat_formats.save_checkpoint(tmp_path_factory.mktemp("formats"))


@pytest.fixture(scope="module")
def llm(checkpoint):
    with tiny.load(checkpoint) as engine:
        yield engine


def chat_step(server, history, streams, extra):
    """Each step adds a reply and its results to `history`, and returns the arguments and the counts of tokens."""
    chat, body = server.client().chat.completions, {"model": "tiny", "messages": history, "extra_body": extra}
    if streams:
        with chat.stream(**body, tools=TOOLS, stream_options={"include_usage": True}) as stream:
            reply = stream.get_final_completion()
    else:
        reply = chat.create(**body, tools=TOOLS)
    message, usage = reply.choices[0].message, reply.usage
    history += [
        message,
        *({"role": "tool", "tool_call_id": call.id, "content": "Rain."} for call in message.tool_calls),
    ]
    arguments = [json.loads(call.function.arguments) for call in message.tool_calls]
    return arguments, usage.prompt_tokens_details.cached_tokens, usage.total_tokens


def responses_step(server, history, streams, extra):
    body = {"model": "tiny", "input": history, "tools": [{"type": "function", **TOOL}], "extra_body": extra}
    reply = server.client().responses.create(**body, stream=streams)
    reply = list(reply)[-1].response if streams else reply
    calls = [item for item in reply.output if item.type == "function_call"]
    history += reply.output
    history += [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain."} for call in calls]
    arguments = [json.loads(call.arguments) for call in calls]
    return arguments, reply.usage.input_tokens_details.cached_tokens, reply.usage.total_tokens


def messages_step(server, history, streams, extra):
    messages = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
    tools = [{"name": TOOL["name"], "input_schema": TOOL["parameters"]}]
    body = {"model": "tiny", "messages": history, "tools": tools, "max_tokens": 900, "extra_body": extra}
    if streams:
        with messages.stream(**body) as stream:
            reply = stream.get_final_message()
    else:
        reply = messages.create(**body)
    calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Rain."} for call in calls]
    history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    cached = usage.cache_read_input_tokens
    return [call.input for call in calls], cached, cached + usage.input_tokens + usage.output_tokens


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10", "qwen3_5_think", "qwen3_vl"])
def test_an_agents_steps_hit_the_prefix_cache_in_each_api(checkpoint, sources, name):
    _, thinks, replies = next(case for case in CASES if case[0] == name)
    flags = ["--served-model-name=tiny", "--enable-prompt-tokens-details", "--chat-template", sources[name]]
    with serving.serve(checkpoint, *flags, *serving.PROCESSORS) as server:
        for step, streams in product((chat_step, responses_step, messages_step), (False, True)):
            fields = {"chat_template_kwargs": {"enable_thinking": thinks}, "cache_salt": f"{step.__name__}{streams}"}
            history, known = [ASK], 0
            for reply in [*replies, replies[-1]]:
                arguments, cached, total = step(server, history, streams, fields | serving.saying(reply, ""))
                assert arguments == [ARGUMENTS] * reply.count("weather")
                assert cached >= (known - 1) // 16 * 16, fields  # every whole block
                known = total


@pytest.mark.parametrize(("name", "thinks", "replies"), CASES, ids=[f"{case[0]}-{case[1]}" for case in CASES])
def test_a_message_renders_to_its_own_tokens_and_its_grammar_takes_them(llm, sources, name, thinks, replies):
    options = {"chat_template": sources[name], "chat_template_kwargs": {"enable_thinking": thinks}, "use_tqdm": False}
    for strict in (False, True):
        history, known, tools = [ASK], [], [{"type": "function", "function": TOOL | {"strict": strict}}]
        for reply in [*replies, replies[-1]]:
            said = reply.removeprefix("<|channel>thought\n") if strict else reply  # then the prompt opens it
            params = SamplingParams(max_tokens=900, logits_processors=[serving.say(said, llm.get_tokenizer())])
            (result,) = llm.chat(history, params, tools=tools, parse=True, **options)
            assert result.prompt_token_ids[: len(known)] == known
            assert "These tools are available" not in result.prompt
            known, message = result.prompt_token_ids + result.outputs[0].token_ids, result.outputs[0].message
            assert message["reasoning"] == ("Hm." if thinks else None)
            assert message["content"] == ("So." if "So." in reply else None)
            results = [{"role": "tool", "tool_call_id": call["id"], "content": "Ok"} for call in message["tool_calls"]]
            history += [message, *results]


def rendered(llm, source, messages):
    return llm.chat(messages, tiny.greedy(0), chat_template=source, tools=TOOLS, use_tqdm=False)[0].prompt


def turn_of_calls():
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("one", "two")]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in ("two", "one")]
    return [ASK, {"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": calls}, *results]


def test_harmony_names_each_result_and_keeps_a_preamble_after_the_answer(llm, sources):
    prompt = rendered(llm, sources["gptoss"], [*turn_of_calls(), {"role": "assistant", "content": "Rain."}, ASK])
    assert re.findall(r'functions\.(\w+) to=assistant.*?"(\w+)"', prompt) == [("two", "TWO"), ("one", "ONE")]
    assert "<|channel|>commentary<|message|>So.<|end|>" in prompt
    assert "Hm." not in prompt


@pytest.mark.parametrize("name", ["gemma4_v2", "gemma4_v6", "gemma4_v10"])
def test_each_of_gemmas_templates_gets_the_results_after_the_calls(llm, sources, name):
    calls = "So.<|tool_call>call:one{}<tool_call|><|tool_call>call:two{}<tool_call|>"
    results = (f"<|tool_response>response:{n}{{value:{Q}{n.upper()}{Q}}}<tool_response|>" for n in ("two", "one"))
    assert calls + "".join(results) in rendered(llm, sources[name], turn_of_calls())
