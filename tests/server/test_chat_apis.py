"""Tools, reasoning, structured output and adapters, over the three chat APIs and their unmodified clients."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import jsonschema
import openai
import peft
import pydantic
import pytest
import requests
import torch
from openai.types.responses import Response, ResponseStreamEvent
from PIL import Image

from spanwise.server.anthropic import protocol as messages_body
from spanwise.server.http.errors import ApiError
from spanwise.server.openai.adapters import ServedAdapters
from spanwise.server.openai.responses import protocol as responses_body
from tests.support import serving, tiny
from tests.support.adapters import save_adapter
from tests.support.serving import CHAT, COMPLETE, saying, wait_for

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<think>", "</think>"]


def template(call, ending=""):
    """One that shows tools' names, and writes each call as given."""
    return (
        "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}{% for m in messages %}"
        "[{{ m.role }}{{ m.tool_call_id }}]{{ m.reasoning_content }}{{ m.content }}{% if 'tool_calls' in m %}"
        "{% for call in m.tool_calls %}" + call + "{% endfor %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]" + ending + "{% endif %}"
    )


HERMES = template(
    "<tool_call>{{ call.function | tojson }}</tool_call>",
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}",
)
MISTRAL = template("[TOOL_CALLS]{{ call.id }}{{ call.function | tojson }}")
LLAMA = template(
    "{{ raise_exception('one') if not m.tool_calls | length == 1 }}<|python_tag|>{{ call.function | tojson }}"
)
ALWAYS_THINKS = template("<tool_call>", "<think>\n")
UNKNOWN = template("<invoke>")
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


class Trip(pydantic.BaseModel):
    to: Place
    by_air: bool


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


PLACE = Place.model_json_schema()
TRIP = Trip.model_json_schema() | {"$defs": {"Place": PLACE | {"additionalProperties": False}}}
TRIP["$schema"] = "http://json-schema.org/draft-04/schema#"
TOOLS = [tool("weather", PLACE), tool("book", TRIP)]
ASK = [{"role": "user", "content": "Weather?"}]
OSLO, LIMA = (f'{{"name": "weather", "arguments": {{"city": "{city}"}}}}' for city in ("Oslo", "Lima"))
BOTH = [("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Lima"}')]
FULL_ANSWER = f"<think>\nHm, 太阳.\n</think>\n\nWait.\n<tool_call>{OSLO}</tool_call>\n<tool_call>{LIMA}</tool_call>"
PLAIN = {CHAT: {"messages": ASK}, MESSAGES: {"messages": ASK}, RESPONSES: {"input": "a"}, "/v1/embeddings": {}}
PLAIN |= {COMPLETE: {"prompt": "a"}, "/generate": {"prompt": "a"}, "/score": {"text_1": "a", "text_2": "b"}}
MALFORMED = {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}
FLAT_MALFORMED = {"type": "json_schema", "schema": {"type": 5}}
FORCED_RESPONSE = {"tools": [{"type": "function", "name": "weather", "parameters": PLACE}], "tool_choice": "required"}
NAMED = {"type": "function", "function": {"name": "book"}}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A model whose markers are special tokens, with two adapters beside it."""
    path = tmp_path_factory.mktemp("tools")
    tiny.save_model(path, max_position_embeddings=2000)
    backend = tiny.byte_level_tokenizer()
    backend.add_special_tokens(MARKERS)
    tiny.save_tokenizer(path, backend, chat_template=HERMES)
    tuned = {}
    for name, rank in (("tuned", 4), ("other", 2)):
        config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
        tuned[name] = peft.get_peft_model(tiny.save_model(path / "base"), config).requires_grad_(False)
        tuned[name].save_pretrained(path / name)
    return path, tuned


@pytest.fixture(scope="module")
def running(checkpoint):
    path = checkpoint[0]
    flags = ["--served-model-name=tiny", "--trust-request-chat-template", "--allow-runtime-lora-updating"]
    flags += ["--lora-modules", f"tuned={path / 'tuned'}", json.dumps({"name": "b", "path": str(path / "other")})]
    flags += ["--enable-log-requests", "--enable-tokenizer-info-endpoint"]
    with serving.serve(path, *flags, *serving.PROCESSORS) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.wait_until_idle()


@pytest.fixture(scope="module")
def offline(checkpoint):
    with tiny.load(checkpoint[0]) as llm:
        yield llm


@pytest.fixture(scope="module")
def client(running):
    return running.client()


@pytest.fixture(scope="module")
def claude(running):
    return anthropic.Anthropic(base_url=running.url, api_key="none", max_retries=0)


def answer(server, **body):
    """The reasoning, content, calls and finish reason of a plain reply, which the joined stream must equal."""
    body = {"messages": ASK, "seed": 3, "max_tokens": 400} | body
    (choice,) = server.post(CHAT, **body)["choices"]
    message = choice["message"]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"] or ()]
    assert len({call["id"] for call in message["tool_calls"] or ()}) == len(calls)
    assert message["tool_calls"] != []

    chunks = [chunk["choices"][0] for chunk in server.stream(CHAT, **body)]
    for key in ("reasoning", "content"):
        assert "".join(chunk["delta"].get(key, "") for chunk in chunks) == (message[key] or "")
    parts = [part for chunk in chunks for part in chunk["delta"].get("tool_calls", ())]
    assert calls == [
        (first["function"]["name"], "".join(part["function"]["arguments"] for part in parts if part["index"] == at))
        for at, first in enumerate(part for part in parts if "id" in part)
    ]
    assert [chunk["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + [choice["finish_reason"]]
    return message["reasoning"], message["content"], calls, choice["finish_reason"]


def prompt_of(server, **body):
    ids = server.post(CHAT, max_tokens=0, return_token_ids=True, **body)["prompt_token_ids"]
    return server.post("/detokenize", tokens=ids)["prompt"]


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (HERMES, f"<tool_call>{OSLO}</tool_call><s><tool_call>{LIMA}</tool_call>"),
        (MISTRAL, f"[TOOL_CALLS] [{OSLO}, {LIMA}]"),
        (MISTRAL, "".join(f"[TOOL_CALLS]{name}[ARGS]{arguments}" for name, arguments in BOTH)),
        (LLAMA, f"<|python_tag|>{OSLO}; {LIMA}"),
        (tiny.TEMPLATE, f"<tool_call>{OSLO}</tool_call><tool_call>{LIMA}</tool_call>"),
    ],
    ids=["hermes", "mistral", "newer mistral", "llama", "no format"],
)
def test_calls_are_read_in_the_templates_format(server, source, text):
    body = {"tools": TOOLS, "chat_template": source, **saying(text)}
    assert answer(server, **body) == (None, None, BOTH, "tool_calls")
    assert answer(server, **body, parallel_tool_calls=False) == (None, None, BOTH[:1], "tool_calls")
    assert answer(server, **body, tool_choice="none")[2:] == ([], "stop")


def test_reasoning_content_and_calls_come_apart_and_broken_calls_stay_content(server):
    assert answer(server, tools=TOOLS, **saying(FULL_ANSWER)) == ("Hm, 太阳.", "Wait.", BOTH, "tool_calls")
    assert answer(server, tools=TOOLS, include_reasoning=False, **saying(FULL_ANSWER))[:2] == (None, "Wait.")
    assert answer(server, chat_template=ALWAYS_THINKS, **saying("a</think>b")) == ("a", "b", [], "stop")
    begun = [*ASK, {"role": "assistant", "content": "<think>So"}]
    assert answer(server, messages=begun, continue_final_message=True, **saying("a</think>b"))[:2] == ("a", "b")
    broken = f"<tool_call>{OSLO.replace('weather', 'climate')}</tool_call>"
    assert answer(server, tools=TOOLS, **saying(broken)) == (None, broken, [], "stop")
    _, content, calls, reason = answer(server, tools=TOOLS, max_tokens=5, **saying(broken))
    assert (content[:13], calls, reason) == (broken[:13], [], "length")


def test_results_are_fed_back_as_each_template_wants_them(server, offline):
    calls = [
        {"id": f"call_{at}", "function": {"name": name, "arguments": text}} for at, (name, text) in enumerate(BOTH)
    ]
    messages = [
        {"role": "user", "content": "A", "tool_calls": []},
        {"role": "assistant", "content": None, "reasoning": "R", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": f"call_{at}", "content": text} for at, text in enumerate("BC")),
    ]
    results, oslo, lima = (
        "[toolcall_0]B[toolcall_1]C[assistant]",
        *(f"<tool_call>{c}</tool_call>" for c in (OSLO, LIMA)),
    )

    def rendered(source):
        text = prompt_of(server, messages=messages, tools=TOOLS, chat_template=source)
        if source != UNKNOWN:
            (result,) = offline.chat(messages, tiny.greedy(0), tools=TOOLS, chat_template=source, use_tqdm=False)
            assert result.prompt == text
        return text

    assert rendered(HERMES) == f"(weather)(book)[user]A[assistant]R{oslo}{lima}{results}"
    assert rendered(LLAMA).endswith(
        f"R<|python_tag|>{OSLO}[toolcall_0]B[assistant]<|python_tag|>{LIMA}[toolcall_1]C[assistant]"
    )
    first, second = (part[:9] for part in rendered(MISTRAL).split("[TOOL_CALLS]")[1:])
    assert first != second
    assert rendered(MISTRAL).endswith(
        f"{first}{OSLO}[TOOL_CALLS]{second}{LIMA}[tool{first}]B[tool{second}]C[assistant]"
    )
    for spelled in map(rendered, (tiny.TEMPLATE, UNKNOWN)):
        assert spelled.count("[user]") == 2
        for part in (json.dumps(TOOLS[1]["function"]), f"{oslo}\n{lima}", "<tool_response>\nC\n</tool_response>"):
            assert part in spelled
    assert "weather" not in prompt_of(
        server, messages=ASK, tools=TOOLS, tool_choice="none", chat_template=tiny.TEMPLATE
    )


@pytest.mark.parametrize("source", [HERMES, tiny.TEMPLATE], ids=["hermes", "no format"])
def test_a_random_model_makes_valid_calls_when_it_must(server, source):
    body = {"tools": TOOLS, "chat_template": source, **NO_THINKING}
    _, content, [(name, arguments)], reason = answer(server, tool_choice=NAMED, **body)
    assert (content, name, reason) == (None, "book", "stop")
    jsonschema.validate(json.loads(arguments), TRIP)
    assert answer(server, tool_choice=NAMED, max_tokens=4, **body)[3] == "length"

    schemas, counts = {"weather": PLACE, "book": TRIP}, []
    for parallel in (True, False):
        reply = server.post(
            CHAT, messages=ASK, tool_choice="required", parallel_tool_calls=parallel, n=12, seed=0, **body
        )
        calls = [call["function"] for choice in reply["choices"] for call in choice["message"]["tool_calls"]]
        assert {choice["finish_reason"] for choice in reply["choices"]} == {"tool_calls"}
        assert {call["name"] for call in calls} == schemas.keys()
        for call in calls:
            jsonschema.validate(json.loads(call["arguments"]), schemas[call["name"]])
        counts.append(len(calls))
    assert counts[0] > counts[1] == 12
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}
    assert {name for name, _ in answer(server, tool_choice=only, **body)[2]} == {"book"}


@pytest.mark.parametrize("source", [HERMES, ALWAYS_THINKS], ids=["by itself", "opened by the template"])
def test_grammars_wait_for_the_reasoning(server, source):
    body = {"chat_template": source, "logits_processors": [{"name": "begin", "args": ["Hm {.</think>"]}]}
    reasoning, content, _, _ = answer(server, guided_choice=["yes", "no"], **body)
    assert (reasoning, content in ("yes", "no")) == ("Hm {.", True)
    reasoning, content, [(_, arguments)], _ = answer(server, tools=TOOLS, tool_choice=NAMED, **body)
    assert (reasoning, content) == ("Hm {.", None)
    Trip.model_validate_json(arguments)
    assert prompt_of(server, messages=ASK, guided_regex="a", chat_template=source).endswith("[assistant]<think>\n")


@pytest.mark.parametrize(
    ("source", "opening"),
    [(HERMES, "<tool_call>"), (MISTRAL, "[TOOL_CALLS]"), (LLAMA, "<|python_tag|>")],
    ids=["hermes", "mistral", "llama"],
)
def test_auto_keeps_strict_calls_valid_and_leaves_a_choice_beside_a_response_format(server, source, opening):
    def begun(text, **fields):
        processors = [{"name": "begin", "args": [text]}]
        body = {"tools": [tool("book", TRIP, strict=True)], "parallel_tool_calls": False, **NO_THINKING}
        return answer(server, chat_template=source, logits_processors=processors, **body, **fields)

    shape = {"type": "json_schema", "json_schema": {"schema": PLACE | {"additionalProperties": False}}}
    for fields in ({}, {"response_format": shape}, {"guided_json": json.dumps(PLACE)}):
        _, content, [(_, arguments)], reason = begun(opening, **fields)
        assert (content, reason) == (None, "tool_calls")
        jsonschema.validate(json.loads(arguments), TRIP)
    assert begun("Hello.</s>") == (None, "Hello.", [], "stop")
    Place.model_validate_json(begun('{"city', response_format=shape)[1])


def test_every_field_for_structured_output_works_on_every_route(server):
    closed, tagged = PLACE | {"additionalProperties": False}, {"begin": "<f>", "schema": {"const": 7}, "end": "</f>"}
    for fields, is_right in [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": closed}}}, Place.model_validate_json),
        ({"guided_json": json.dumps(closed)}, Place.model_validate_json),
        (
            {"guided_json": {"const": [1]}, "guided_whitespace_pattern": "x"},
            lambda text: text.replace("x", "") == "[1]",
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": [1, 2]}}}}
            | {"structured_outputs": {"disable_any_whitespace": True}, "logit_bias": {"223": 50}},
            lambda text: text == "[1,2]",
        ),
        ({"response_format": {"type": "json_object"}, "max_tokens": 1}, lambda text: text.startswith("{")),
        ({"structured_outputs": {"regex": "[0-9]{3}", "json": None}}, str.isdigit),
        ({"guided_regex": "[0-9]{3}", "response_format": {"type": "text"}}, str.isdigit),
        ({"guided_grammar": 'root ::= "ab" | "cd"'}, lambda text: text in ("ab", "cd")),
        (
            {"response_format": {"type": "structural_tag", "structures": [tagged], "triggers": ["<f"]}}
            | {"logits_processors": [{"name": "begin", "args": ["so <f"]}], "max_tokens": 20},
            lambda text: text.startswith("so <f>7</f>"),
        ),
    ]:
        body = {"max_tokens": 200, "seed": 1} | fields
        assert is_right(server.post(COMPLETE, prompt="a", **body)["choices"][0]["text"])
        assert is_right(server.post("/generate", prompt="a", **body)["text"][0][1:])
        assert is_right(answer(server, **body, **NO_THINKING)[1])


def test_the_openai_client_parses_replies_and_streams_calls(client):
    ask = {"model": "tiny", "messages": ASK, "seed": 1, "reasoning_effort": "none"}
    assert isinstance(client.chat.completions.parse(response_format=Trip, **ask).choices[0].message.parsed, Trip)
    tools = [openai.pydantic_function_tool(Trip)]
    with client.chat.completions.stream(tools=tools, tool_choice="required", **ask) as stream:
        message = stream.get_final_completion().choices[0].message
    assert {type(call.function.parsed_arguments) for call in message.tool_calls} == {Trip}
    results = [{"role": "tool", "tool_call_id": call.id, "content": "booked"} for call in message.tool_calls]
    reply = client.chat.completions.create(**ask | {"messages": [*ASK, message, *results]}, extra_body=saying("Done"))
    assert reply.choices[0].message.content == "Done"


def without_ids(value):
    if isinstance(value, list):
        return [without_ids(item) for item in value]
    if isinstance(value, dict):
        ignored = ("id", "call_id", "created_at", "parsed", "parsed_arguments", "parsed_output")
        return {key: without_ids(item) for key, item in value.items() if key not in ignored and item is not None}
    return value


def test_responses_are_chat_in_another_form(server, client):
    tools = [{"type": "function", **each["function"]} for each in TOOLS]
    ask = {"model": "tiny", "instructions": "Be brief.", "tools": tools, "extra_body": saying(FULL_ANSWER)}
    reply = client.responses.create(input="Weather?", **ask)
    Response.model_validate(reply.to_dict())
    assert [item.type for item in reply.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (reply.output[0].content[0].text, reply.output_text, reply.status) == ("Hm, 太阳.", "Wait.", "completed")
    assert [(call.name, call.arguments) for call in reply.output[2:]] == BOTH
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens

    events = list(client.responses.create(input="Weather?", stream=True, **ask))
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    assert [adapter.validate_python(event.to_dict()).sequence_number for event in events] == list(range(len(events)))
    deltas = [event for event in events if event.type.endswith(".delta")]
    joined = [
        "".join(event.delta for event in deltas if event.item_id == item.id) for item in events[-1].response.output
    ]
    assert joined == ["Hm, 太阳.", "Wait.", BOTH[0][1], BOTH[1][1]]
    with client.responses.stream(input="Weather?", **ask) as stream:
        assert [event.snapshot for event in stream if event.type == "response.output_text.delta"][-1] == "Wait."
        assert without_ids(stream.get_final_response().to_dict(warnings=False)) == without_ids(reply.to_dict())

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Sun"} for call in reply.output[2:]]
    greedy = {"extra_body": {"ignore_eos": True}, "temperature": 0, "max_output_tokens": 5}
    second = client.responses.create(input=[*ASK, *reply.output, *results], **ask | greedy)
    same = as_chat(server, [call.call_id for call in reply.output[2:]])
    assert (second.output_text, second.usage.input_tokens, second.usage.output_tokens) == same
    assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")

    assert client.responses.create(model="tiny", input="a", extra_body=saying("abc") | {"stop": "b"}).output_text == "a"
    plain = {"model": "tiny", "input": "Go", "reasoning": {"effort": "none"}, "extra_body": {"seed": 1}}
    assert isinstance(client.responses.parse(text_format=Trip, **plain).output_parsed, Trip)
    (call,) = client.responses.create(tools=tools, tool_choice={"type": "function", "name": "book"}, **plain).output
    Trip.model_validate_json(call.arguments)


def as_chat(server, ids):
    """What chat says, and counts, after the full answer and its results."""
    calls = [
        {"id": id, "function": {"name": name, "arguments": text}} for id, (name, text) in zip(ids, BOTH, strict=True)
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        *ASK,
        {"role": "assistant", "reasoning": "Hm, 太阳.", "content": "Wait.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": id, "content": "Sun"} for id in ids),
    ]
    reply = server.post(CHAT, messages=messages, tools=TOOLS, temperature=0, max_tokens=5, ignore_eos=True)
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"], 5


def test_messages_are_chat_in_another_form(server, claude):
    tools = [{"name": each["function"]["name"], "input_schema": each["function"]["parameters"]} for each in TOOLS]
    shared = {"model": "tiny", "system": [{"type": "text", "text": "Be brief."}], "tools": tools}
    ask = shared | {"messages": ASK, "max_tokens": 300, "extra_body": saying(FULL_ANSWER)}
    reply = claude.messages.create(**ask)
    anthropic.types.Message.model_validate(reply.to_dict())
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("Hm, 太阳.", "Wait.", "tool_use")
    assert [(call.name, json.dumps(call.input)) for call in calls] == BOTH
    with claude.messages.stream(**ask) as stream:
        assert "".join(stream.text_stream) == "Wait."
        assert without_ids(stream.get_final_message().to_dict()) == without_ids(reply.to_dict())

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sun"} for call in calls]
    history = [*ASK, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    greedy = {"temperature": 0, "ignore_eos": True}
    second = claude.messages.create(messages=history, max_tokens=5, extra_body=greedy, **shared)
    same = as_chat(server, [call.id for call in calls])
    assert (second.content[0].text, second.usage.input_tokens, second.usage.output_tokens) == same
    assert (second.stop_reason, claude.messages.count_tokens(messages=history, **shared).input_tokens) == (
        "max_tokens",
        same[1],
    )

    plain = {"model": "tiny", "messages": ASK, "max_tokens": 300, "thinking": {"type": "disabled"}}
    stopped = claude.messages.create(stop_sequences=["b"], extra_body=saying("abc"), **plain)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("a", "stop_sequence", "b")
    plain["extra_body"] = {"seed": 1}
    parsed = claude.messages.parse(output_format=Place, **plain)
    assert (parsed.stop_reason, type(parsed.parsed_output)) == ("end_turn", Place)
    for choice in ({"type": "tool", "name": "book"}, {"type": "any", "disable_parallel_tool_use": True}):
        with claude.messages.stream(tools=tools[1:], tool_choice=choice, **plain) as stream:
            (call,) = stream.get_final_message().content
        Trip.model_validate(call.input)
    prefilled = [*ASK, {"role": "assistant", "content": "It is"}]
    expected = server.post("/tokenize", messages=prefilled, continue_final_message=True)["count"]
    assert claude.messages.count_tokens(model="tiny", messages=prefilled).input_tokens == expected


def test_images_reach_the_chat_path_from_both_apis():
    Image.new("RGB", (4, 4)).save(buffer := io.BytesIO(), "PNG")
    data = base64.b64encode(buffer.getvalue()).decode()
    url = f"data:image/png;base64,{data}"
    expected = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    items = [{"role": "user", "content": [{"type": "input_image", "image_url": url, "detail": "auto"}]}]
    assert responses_body.to_chat_body(responses_body.ResponsesBody(input=items))[0].messages == expected
    for source in ({"type": "base64", "media_type": "image/png", "data": data}, {"type": "url", "url": url}):
        body = messages_body.CountTokensBody(
            messages=[{"role": "user", "content": [{"type": "image", "source": source}]}]
        )
        assert messages_body.to_chat_body(body).messages == expected


def test_errors_take_each_apis_shape(client, claude):
    failing = {"logits_processors": [{"name": "say", "args": [[5]]}]}
    with pytest.raises(openai.APIError, match="failed while it ran"):
        list(client.responses.create(model="tiny", input="a", stream=True, extra_body=failing))
    with pytest.raises(anthropic.APIStatusError, match="failed while it ran") as failure:
        list(claude.messages.create(model="tiny", messages=ASK, max_tokens=9, stream=True, extra_body=failing))
    assert (failure.value.body["type"], failure.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(anthropic.NotFoundError, match="does not exist"):
        claude.messages.create(model="absent", messages=ASK, max_tokens=9)
    refusal = json.loads(ApiError(404, "No.").response("/proxy/v1/messages/count_tokens").body)
    assert refusal == {"type": "error", "error": {"type": "not_found_error", "message": "No."}}


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (CHAT, {"tools": [{"type": "custom", "custom": {}}]}, "tools"),
        (CHAT, {"tools": [tool('a"b', PLACE)]}, "tools"),
        (CHAT, {"tools": [tool("f", {"type": "array"})]}, "tools"),
        (CHAT, {"tools": [tool("f", {"properties": {"id": {"const": 2**60 + 1}}}, strict=True)]}, "rounded"),
        (CHAT, {"tools": TOOLS * 2}, "twice"),
        (
            CHAT,
            {"tools": [tool("f", {"$ref": "#/$defs/absent"}, strict=True)], "tool_choice": "required"},
            "The tool 'f' cannot be used",
        ),
        (CHAT, {"tools": TOOLS[:1], "tool_choice": NAMED}, "'book', which is not among"),
        (CHAT, {"tool_choice": "required"}, "send tools"),
        (CHAT, {"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        (CHAT, {"tools": TOOLS, "tool_choice": NAMED, "structured_outputs": {"regex": "a"}}, "structured_outputs"),
        (CHAT, {"tools": TOOLS, "tool_choice": NAMED, "response_format": MALFORMED}, "response_format"),
        (CHAT, {"tools": TOOLS, "guided_regex": "a"}, "no way to call"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"function": {}}]}]}, "name"),
        (CHAT, {"function_call": {"name": "f"}}, "function_call"),
        (CHAT, {"trace_decode_token_ids": [1]}, "trace_decode_token_ids"),
        (MESSAGES, {"repetition_detection": {"min_count": 2}}, "repetition_detection"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        (CHAT, {"response_format": MALFORMED}, "response_format"),
        (CHAT, {"response_format": {"type": "json_object"}, "guided_regex": "a"}, "send one"),
        (COMPLETE, {"guided_whitespace_pattern": " "}, "add one of json"),
        (COMPLETE, {"structured_outputs": {}}, "one of json"),
        (COMPLETE, {"guided_regex": "("}, "guided_regex"),
        (COMPLETE, {"structured_outputs": {"jason": {}}}, "jason"),
        (COMPLETE, {"prompt": ["a"] * 1000, "best_of": 17}, "best_of"),
        ("/v1/embeddings", {"input": [[9906, 1917]]}, "check_embedding_ctx_length"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]}, "file_id"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        (RESPONSES, {"max_output_tokens": -1}, "max_output_tokens"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format has an unknown type"),
        (RESPONSES, {"text": {"format": FLAT_MALFORMED}}, "text.format cannot be used"),
        (RESPONSES, {"text": {"format": FLAT_MALFORMED}, **FORCED_RESPONSE}, "text.format cannot be used"),
        (MESSAGES, {"output_config": {"format": FLAT_MALFORMED}}, "output_config.format cannot be used"),
        (MESSAGES, {"output_format": {"type": "yaml"}}, "output_format has an unknown type"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"messages": [], "system": "a"}, "at least one"),
        (MESSAGES, {"container": "a"}, "container"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "container_upload"}]}]}, "file_id"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "document"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(running, route, fields, named):
    reply = running.send(route, **PLAIN[route] | {"max_tokens": 9, "stream": True} | fields)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]


@pytest.mark.slow
def test_no_odd_value_gives_a_500(server):
    server.assert_no_500(RESPONSES, "ResponsesBody", input="a", max_output_tokens=1, logit_bias={"2": 100})
    server.assert_no_500(MESSAGES, "MessagesBody", messages=ASK, max_tokens=1)


def test_beams_and_best_of_equal_the_offline_engines(server, offline):
    beams = {"use_beam_search": True, "length_penalty": 0.5, "early_stopping": True, "max_tokens": 6}
    ending = {"logit_bias": {tiny.EOS: 4}, "max_tokens": 12}
    for fields, more in [
        (beams | {"n": 3, "length_norm": "total"}, {"best_of": 3, "temperature": 0}),
        (
            {"use_beam_search": True, "n": 3} | ending,
            {"temperature": 0, "length_norm": "output", "early_stopping": "never"},
        ),
        ({"use_beam_search": True, "n": 3, "best_of": 3} | ending, {"temperature": 0}),
        (beams | {"best_of": 4}, {"temperature": 0}),
        ({"n": 2, "best_of": 5, "seed": 1, "max_tokens": 6}, {}),
    ]:
        expected = [output.text for output in tiny.run(offline, "The", tiny.SamplingParams(**fields | more)).outputs]
        assert [choice["text"] for choice in server.post(COMPLETE, prompt="The", **fields)["choices"]] == expected
        chunks = [chunk["choices"][0] for chunk in server.stream(COMPLETE, prompt="The", **fields)]
        assert ["".join(c["text"] for c in chunks if c["index"] == at) for at in range(len(expected))] == expected
    body = {"tools": TOOLS, "use_beam_search": True, "best_of": 2, **saying(FULL_ANSWER)}
    assert answer(server, **body) == ("Hm, 太阳.", "Wait.", BOTH, "tool_calls")
    assert (
        server.metric("spec_decode_num_draft_tokens_total")
        == server.metric("spec_decode_num_accepted_tokens_total")
        == 0
    )


IDS = tiny.random_ids(40)


def scores(server, model):
    reply = server.post(COMPLETE, model=model, prompt=IDS, echo=True, logprobs=0, max_tokens=0)
    assert reply["model"] == model
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


def test_model_names_an_adapter_on_every_route(server, checkpoint):
    path, tuned = checkpoint
    cards = requests.get(server.url + "/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("tiny", None), ("tuned", "tiny"), ("b", "tiny")]
    assert server.client().models.retrieve("tuned").root == str(path / "tuned")
    for name, model in (("tuned", tuned["tuned"]), ("b", tuned["other"])):
        assert scores(server, name) == pytest.approx(tiny.reference_scores(model, IDS)[1:], abs=1e-3)
    vector = torch.tensor(server.post("/v1/embeddings", model="tuned", input=IDS)["data"][0]["embedding"])
    state = tuned["tuned"](torch.tensor([IDS]), output_hidden_states=True).hidden_states[-1][0, -1]
    torch.testing.assert_close(vector, state / state.norm(), atol=1e-4, rtol=0)

    body = {"max_tokens": 8, "max_output_tokens": 8, "temperature": 0}
    routes = {CHAT: "choices", MESSAGES: "content", RESPONSES: "output", "/generate": "text", "/score": "data"}
    for route, key in routes.items():
        base, adapted = (server.post(route, model=m, **PLAIN[route], **body) for m in ("tiny", "tuned"))
        assert without_ids(base[key]) != without_ids(adapted[key])
        assert adapted.get("model", "tuned") == "tuned"
    logged = [line for line in server.log.read_text().splitlines() if "LoRARequest(lora_name='tuned'" in line]
    assert all(any(f"request {prefix}" in line for line in logged) for prefix in ("chatcmpl-", "embd-"))


def test_adapters_load_and_unload_while_requests_run(server, checkpoint):
    def status(action, **body):
        return server.send(f"/v1/{action}_lora_adapter", **body).status_code

    tuned, other = (str(checkpoint[0] / name) for name in ("tuned", "other"))
    assert status("load", lora_name="new", lora_path=tuned) == 200
    assert scores(server, "new") == scores(server, "tuned")
    assert status("load", lora_name="new", lora_path=other) == status("load", lora_name="tiny", lora_path=other) == 400
    assert {status("load", lora_name="bad", lora_path=path) for path in (str(checkpoint[0]), "~no-one/a")} == {400}
    assert status("load", lora_name="new", lora_path=other, load_inplace=True) == 200
    assert scores(server, "new") == scores(server, "b")

    body = {"prompt": IDS, "max_tokens": 30, "temperature": 0, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool:
        open_request = pool.submit(server.post, COMPLETE, model="new", logits_processors=["slow"], **body)
        wait_for(lambda: server.metric("num_requests_running") or open_request.done())
        assert [status("unload", lora_name=name) for name in ("new", "new", "bad", "tiny")] == [200, 404, 404, 404]
    assert open_request.result()["model"] == "new"
    assert open_request.result()["choices"] == server.post(COMPLETE, model="b", **body)["choices"]
    assert server.send(COMPLETE, model="new", **body).status_code == 404


def test_a_tuned_prompt_composes_with_beams_a_grammar_and_scores(server, offline, reference, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    adapter, _ = save_adapter(reference, tmp_path, config)
    assert server.send("/v1/load_lora_adapter", lora_name="soft", lora_path=str(tmp_path)).status_code == 200
    search = {"use_beam_search": True, "best_of": 3, "temperature": 0, "structured_outputs": {"regex": "(ab|c){5}"}}
    expected = tiny.run(offline, IDS, tiny.SamplingParams(**search, prompt_logprobs=0), lora_request=adapter)
    (choice,) = server.post(COMPLETE, model="soft", prompt=IDS, echo=True, logprobs=0, **search)["choices"]
    assert choice["text"].endswith(expected.outputs[0].text)
    assert choice["logprobs"]["token_logprobs"][:40] == pytest.approx(tiny.prompt_scores(expected)[5:], abs=1e-4)
    base, soft = (server.post(f"{MESSAGES}/count_tokens", model=name, messages=ASK) for name in ("tiny", "soft"))
    usage = server.post(MESSAGES, model="soft", messages=ASK, max_tokens=1)["usage"]
    assert usage["input_tokens"] == soft["input_tokens"] == base["input_tokens"] + 5
    assert server.send("/v1/unload_lora_adapter", lora_name="soft").status_code == 200


@pytest.mark.parametrize("entry", ["tuned", "=path", '{"name": "a"}', "{", "tiny=path"])
def test_a_bad_entry_of_lora_modules_is_refused(offline, entry):
    with pytest.raises(ValueError, match=r"--lora-modules|already served"):
        ServedAdapters(["tiny"], [entry], "tiny".__eq__).attach(offline._engine.input_processor)


def test_tokenizer_info_gives_what_a_remote_tokenizer_needs(server):
    info = requests.get(server.url + "/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("</s>", HERMES)
