"""The requests that coding agents and their SDKs send."""

import json

import anthropic
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from spanwise.server.anthropic.blocks import turn_messages
from spanwise.server.openai.responses.input_items import InputItems
from spanwise.server.openai.responses.tools import ResponseTools
from tests.support import serving, tiny
from tests.support.serving import CHAT, COMPLETE, saying

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ASK = [{"role": "user", "content": "Go"}]
TEXT = {"type": "object", "properties": {"text": {"type": "string"}}}
NOTE = {"type": "function", "name": "note", "parameters": TEXT}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "add [ab]"}}
CRM = {"type": "namespace", "name": "crm", "description": "Customers.", "tools": [NOTE | {"name": "find"}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    tiny.save_model(folder, max_position_embeddings=8000)
    tiny.save_tokenizer(folder, tiny.byte_level_tokenizer())
    flags = ["--served-model-name=tiny", "--sse-keep-alive-interval=1", "--enable-prompt-tokens-details"]
    with serving.serve(folder, *flags, "--enable-log-requests", *serving.PROCESSORS) as running:
        yield running


def calling(*calls):
    return saying("".join(f"<tool_call>{json.dumps({'name': n, 'arguments': a})}</tool_call>" for n, a in calls))


def logged_prompt(server, route, **body):
    before = len(server.log.read_text())
    server.post(route, max_tokens=1, **body) if route == MESSAGES else server.post(route, max_output_tokens=1, **body)
    return server.log.read_text()[before:]


def test_every_kind_of_tool_that_a_client_runs_is_called_and_answered(server):
    tools = [
        NOTE,
        PATCH,
        CRM,
        {"type": "web_search"},
        {"type": "shell"},
        {"type": "apply_patch"},
        {"type": "local_shell"},
    ]
    delete = {"type": "delete_file", "path": "a"}
    calls = [("crm__find", {"text": "Ada"}), ("patch", {"input": 'add "a"'}), ("shell", {"commands": ["ls"]})]
    calls += [("apply_patch", delete), ("local_shell", {"command": ["ls"]})]
    body = {"input": "Go", "tools": tools, **calling(*calls)}
    find, patch, shell, edit, local = Response.model_validate(reply := server.post(RESPONSES, **body)).output
    assert (find.namespace, find.name, find.arguments) == ("crm", "find", '{"text": "Ada"}')
    assert (patch.type, patch.input, shell.action.commands) == ("custom_tool_call", 'add "a"', ["ls"])
    assert (edit.operation.to_dict(), local.action.command) == (delete, ["ls"])
    assert server.log.read_text().count("'web_search' are left out") == 1

    events = list(server.client().responses.create(model="tiny", stream=True, extra_body=body))
    assert [item.type for item in events[-1].response.output] == [item["type"] for item in reply["output"]]
    deltas = [
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(e.to_dict()) for e in events if "delta" in e.type
    ]
    assert len(deltas) > 5
    assert "".join(event.delta for event in deltas) == find.arguments + patch.input

    outputs = [
        {"type": "function_call_output", "call_id": find.call_id, "output": "one"},
        {
            "type": "custom_tool_call_output",
            "call_id": patch.call_id,
            "output": [{"type": "input_text", "text": "two"}],
        },
        {"type": "shell_call_output", "call_id": shell.call_id, "output": [{"stdout": "three", "stderr": ""}]},
        {"type": "apply_patch_call_output", "call_id": edit.call_id, "status": "failed"},
        {"type": "local_shell_call_output", "id": local.call_id, "output": "five"},
        {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "six"}},
        {"type": "additional_tools", "role": "developer", "tools": [NOTE | {"name": "seven"}]},
        {"type": "configuration_update", "tools": {"remove": [{"type": "namespace", "name": "crm"}]}},
    ]
    prompt = logged_prompt(server, RESPONSES, input=[*ASK, *reply["output"], *outputs], tools=tools)
    assert [
        word for word in ("crm__find", "one", "two", "three", "failed", "five", "six", "seven") if word not in prompt
    ] == []
    assert "Customers." not in prompt


def test_a_custom_tool_that_is_named_follows_its_grammar(server):
    for choice in ({"type": "custom", "name": "patch"}, "required"):
        (call,) = server.post(RESPONSES, input="Go", tools=[PATCH], tool_choice=choice)["output"]
        assert (call["type"], call["input"][:4]) == ("custom_tool_call", "add ")
    tool = {"type": "custom", "custom": {"name": "shout"}}
    ask = {"model": "tiny", "tools": [tool], "tool_choice": tool, "extra_body": saying("{ HEY")}
    message = server.client().chat.completions.create(messages=ASK, **ask).choices[0].message
    assert message.tool_calls[0].custom.input == "{ HEY"
    assert server.client().chat.completions.create(messages=[*ASK, message], **ask).choices[0].finish_reason == "stop"


def test_the_blocks_and_tools_of_the_messages_api_reach_the_model(server):
    def text(word):
        return [{"type": "text", "text": word}]

    page = {"type": "web_search_result", "title": "six", "url": "u", "encrypted_content": "SECRET"}
    asked = [
        {"type": "document", "title": "one", "source": {"type": "text", "media_type": "text/plain", "data": "two"}},
        {"type": "document", "source": {"type": "content", "content": text("three")}},
        {"type": "search_result", "source": "u", "title": "t", "content": text("four")},
    ]
    answered = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "five"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]},
        {"type": "tool_use", "id": "t", "name": "bash", "input": {"command": "seven"}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "tool_reference", "tool_name": "eight"}]}
    ]
    turns = {"user": asked, "assistant": answered}
    messages = [
        {"role": role, "content": blocks} for role, blocks in (*turns.items(), ("user", results + text("nine")))
    ]
    tools = [{"type": "bash_20250124", "name": "bash"}, {"type": "web_search_20250305", "name": "web_search"}]
    prompt = logged_prompt(server, MESSAGES, messages=messages, tools=tools)
    words = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "bash session")
    assert ([word for word in words if word not in prompt], "SECRET" in prompt) == ([], False)
    (call,) = server.post(MESSAGES, messages=ASK, tools=tools, max_tokens=200, **calling(("bash", {"command": "ls"})))[
        "content"
    ]
    assert (call["name"], call["input"]) == ("bash", {"command": "ls"})


def test_translation_keeps_all_of_a_turn():
    items = InputItems(ResponseTools([]))
    for word in ("one", "two", ""):
        items.add({"type": "reasoning", "content": [{"type": "reasoning_text", "text": word}]})
        items.add({"role": "assistant", "content": "So."})
    assert [message["reasoning"] for message in items.messages] == ["one\ntwo"]
    blocks = [{"type": "compaction", "content": None}, {"type": "tool_use", "id": "t", "name": "f", "input": {}}]
    (message,) = turn_messages("user", blocks)
    assert (message["content"], message["tool_calls"][0]["id"]) == ([], "t")


def test_odd_tools_of_the_responses_api_are_refused(server):
    search = {"type": "tool_search", "execution": "client", "description": 5}
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "crm"}] * 1025}
    for field, fields in {
        "tools": {"tools": [search]},
        "tool_choice": {"tools": [CRM], "tool_choice": allowed},
    }.items():
        reply = server.send(RESPONSES, input="Go", max_output_tokens=1, **fields)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


def test_a_billing_line_is_left_out_of_the_prompt(server):
    for stamp in "12":
        system = [
            {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={stamp};", "Be kind. " * 30)
        ]
        usage = server.post(MESSAGES, messages=ASK, system=system, max_tokens=1)["usage"]
    assert usage["input_tokens"] < 16 < usage["cache_read_input_tokens"]


def test_max_tokens_is_an_upper_bound_and_an_overflow_says_so(server):
    assert server.post(MESSAGES, messages=ASK, max_tokens=10**6, **saying("Hi"))["content"][0]["text"] == "Hi"
    plain = server.post(RESPONSES, input="Go", **saying("Hi"))["usage"]
    assert (
        server.post(RESPONSES, input="Go", max_output_tokens=10**6, truncation="auto", **saying("Hi"))["usage"] == plain
    )
    refusal = server.send(CHAT, messages=[{"role": "user", "content": "x" * 9000}]).json()["error"]["message"]
    assert "This model's maximum context length is 8000 tokens" in refusal


def test_a_silent_stream_is_kept_alive(server):
    slow = {"logits_processors": [{"name": "slow", "args": [1.2]}], "stream": True}
    assert server.send(COMPLETE, prompt="a", max_tokens=1, **slow).content.startswith(b": keep-alive\n\n")
    assert server.send(MESSAGES, messages=ASK, max_tokens=1, **slow).content.startswith(b"event: ping\n")
    slow["logits_processors"][0]["args"] = [2.2]
    with server.client().responses.stream(model="tiny", input="a", max_output_tokens=1, extra_body=slow) as stream:
        events = list(stream)
    assert [event.type for event in events].count("response.in_progress") >= 2
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_the_thinking_budget_of_the_messages_api_holds(server):
    claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    script = {"logits_processors": [{"name": "begin", "args": ["<think>0123456"]}], "ignore_eos": True, "seed": 0}
    thinking = {"type": "enabled", "budget_tokens": 7}
    reply = claude.messages.create(model="tiny", messages=ASK, max_tokens=40, thinking=thinking, extra_body=script)
    assert (reply.content[0].thinking, reply.content[1].type) == ("0123456", "text")


def test_an_unknown_field_is_logged_once(server):
    for _ in range(2):
        server.post(RESPONSES, input="a", max_output_tokens=1, store=False, reasoning={"mood": 1}, **{"odd\nfield": 1})
    log = server.log.read_text()
    assert [log.count(f"field {name!r} is unknown") for name in ("odd\nfield", "mood", "store")] == [1, 1, 0]
