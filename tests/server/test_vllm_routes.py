"""The routes and headers that vLLM's clients and platforms expect, beyond OpenAI's."""

import base64
import itertools
import json
import math

import numpy as np
import pytest
import requests
import torch

from spanwise import InvalidInputError
from spanwise.prompts.chat.messages import MessageReader
from spanwise.prompts.media.sources import Sources
from spanwise.server.openai.pooling_protocol import CohereEmbedBody, EmbeddingBody, PoolingBody
from spanwise.server.openai.protocol import LabelScoresBody
from tests.support import serving
from tests.support.serving import CHAT, COMPLETE, saying, wait_for, wire

KEY, CONTEXT = {"Authorization": "Bearer key"}, 256
HELLO, LONG = [{"role": "user", "content": "Hello"}], "The keeper climbed the stairs. " * 60
GREEDY = {"temperature": 0, "max_tokens": 4}


async def stamp(request, call_next):
    response = await call_next(request)
    response.headers["Stamp"] = request.url.path
    return response


@pytest.fixture(scope="module")
def server(folder):
    flags = [
        *("--enable-request-id-headers", "--enable-per-request-metrics", "--enable-force-include-usage"),
        *("--enable-server-load-tracking", "--exclude-tools-when-tool-choice-none", "--disable-fastapi-docs"),
        *("--trust-request-chat-template", '--reasoning-effort-map={"medium": "low"}', "--reasoning-parser=qwen3"),
        *("--disable-access-log-for-endpoints=/ping,/load", f"--middleware={__name__}.stamp", "--api-key=key"),
        *(f"--max-model-len={CONTEXT}", "--pooler-config.enable_chunked_processing=true"),
        *("--pooler-config.max_embed_len=2000", "--max-body-bytes=1M"),
    ]
    with serving.serve(folder, *flags, *serving.PROCESSORS) as running:
        send = running.send
        running.send = lambda route, headers=None, **body: send(route, KEY | (headers or {}), **body)
        yield running


def get(server, route, **headers):
    return requests.get(server.url + route, headers=KEY | headers)


def refused(server, route, **body):
    reply = server.send(route, **body)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["param"]


def embeddings(server, **body):
    return [np.array(row["embedding"]) for row in server.post("/v1/embeddings", **body)["data"]]


def test_only_ping_needs_no_key(server):
    assert [requests.request(method, server.url + "/ping").status_code for method in ("GET", "POST")] == [200, 200]
    for method, route in ("GET", "/load"), ("POST", "/invocations"), ("POST", "/adapters"), ("DELETE", "/adapters/a"):
        assert requests.request(method, server.url + route).status_code == 401
    assert server.send("/adapters", name="a", src="anywhere").status_code == 404  # without the flag that allows it
    assert get(server, "/docs").status_code == get(server, "/openapi.json").status_code == 404
    assert get(server, "/version").headers["Stamp"] == "/version"
    wait_for(lambda: "/version" in server.log.read_text())
    assert "/ping HTTP" not in server.log.read_text()


def test_each_response_has_its_requests_id(server):
    made = {get(server, "/health").headers["X-Request-Id"] for _ in range(2)}
    assert [len(name) for name in made] == [32, 32]
    assert requests.get(server.url + "/load", headers={"X-Request-Id": "é 1"}).headers["X-Request-Id"] == "é 1"
    assert get(server, "/health", **{"X-Request-Id": "a\tb" + "c" * 999}).headers["X-Request-Id"] == "a b" + "c" * 253
    reply = server.send(COMPLETE, {"X-Request-Id": "mine"}, prompt="a", stream=True, max_tokens=1)
    assert (reply.headers["X-Request-Id"], b'"cmpl-mine"' in reply.content) == ("mine", True)


def test_load_counts_requests_and_not_prompts(server):
    reply = server.send(
        COMPLETE, prompt=[[5], [6]], max_tokens=200, ignore_eos=True, logits_processors=["slow"], stream=True
    )
    assert get(server, "/load").json() == {"server_load": 1}
    reports = [
        server.send(COMPLETE, {"endpoint-load-metrics-format": form}, prompt="a", max_tokens=1).headers
        for form in ("json", "TEXT", "other")
    ]
    reply.close()
    named = json.loads(reports[0]["endpoint-load-metrics"].removeprefix("JSON "))["named_metrics"]
    assert named["kv_cache_usage_perc"] > 0
    assert reports[1]["endpoint-load-metrics"].startswith("TEXT named_metrics.kv_cache_usage_perc=")
    assert "endpoint-load-metrics" not in reports[2]
    wait_for(lambda: get(server, "/load").json() == {"server_load": 0})


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": HELLO, **GREEDY}),
        (COMPLETE, {"prompt": "a", **GREEDY}),
        (COMPLETE, {"prompt_embeds": [[0.5] * 72], **GREEDY}),
        ("/v1/embeddings", {"input": ["a", "b"]}),
        ("/pooling", {"input": "a b", "task": "token_embed"}),
        ("/score", {"text_1": "a", "text_2": ["b", "c"]}),
        ("/rerank", {"query": "a", "documents": ["b", "c"]}),
    ],
)
def test_invocations_answer_as_the_route_that_fits(server, route, body):
    first, second = (server.post(each, request_id="same", **body) for each in (route, "/invocations"))
    for reply in first, second:
        del reply["created"]
        reply.pop("metrics", None)
    assert first == second


def test_invocations_stream_and_refuse_as_other_routes_do(server):
    assert server.stream("/invocations", prompt="a", **GREEDY)[0]["object"] == "text_completion"
    assert refused(server, "/invocations", other=1) == refused(server, "/invocations", prompt="a" * 2**20) == "body"
    assert refused(server, "/invocations", prompt="a", suffix="b") == "suffix"
    assert server.send("/invocations", {"X-Amzn-SageMaker-Adapter-Identifier": "absent"}, prompt="a").status_code == 404


def test_usage_and_timings(server):
    *chunks, last = server.stream(COMPLETE, prompt="a", ignore_eos=True, **GREEDY)
    assert [chunk["usage"]["completion_tokens"] for chunk in (chunks[-1], last)] == [4, 4]
    assert last["metrics"]["mean_itl_ms"] == pytest.approx(last["metrics"]["generation_time_ms"] / 3)
    assert "metrics" not in server.post(COMPLETE, prompt=["a", "b"], **GREEDY)


def test_the_metrics_of_steps_and_phases(server):
    def read():
        lines = (line.split() for line in get(server, "/metrics").text.splitlines() if line.startswith("vllm:"))
        return {line[0].partition("{")[0].removeprefix("vllm:"): float(line[-1]) for line in lines}

    before = read()
    server.post(COMPLETE, prompt=[5, 6, 7], ignore_eos=True, **GREEDY)
    added = {name: value - before[name] for name, value in read().items()}
    assert (added["iteration_tokens_total_sum"], added["iteration_tokens_total_count"]) == (7, 4)
    assert (added["request_params_max_tokens_sum"], added["request_num_preemptions_count"]) == (4, 1)
    phases = added["request_prefill_time_seconds_sum"] + added["request_decode_time_seconds_sum"]
    assert added["request_inference_time_seconds_sum"] == pytest.approx(phases, abs=1e-6)
    assert phases > 0


def test_flags_that_change_the_prompt(server, tokenizer):
    def prompt(**body):
        return tokenizer.decode(
            server.post(CHAT, messages=HELLO, max_tokens=0, return_token_ids=True, **body)["prompt_token_ids"]
        )

    template = "{{ reasoning_effort }} {{ messages[0].content }}"
    assert [prompt(chat_template=template, reasoning_effort=each) for each in ("medium", "high")] == [
        "low Hello",
        "high Hello",
    ]
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert prompt(tools=tools, tool_choice="none", chat_template=template) == prompt(chat_template=template)


def test_reasoning_may_be_embeddings(server, reference, tokenizer):
    def answer(reasoning):
        messages = [{"role": "assistant", "content": "", "reasoning": reasoning}, *HELLO]
        template = "{% for m in messages %}{{ m.reasoning_content }}</s>{{ m.content }}{% endfor %}"
        return server.send(CHAT, messages=messages, chat_template=template, logprobs=True, **GREEDY).json()

    rows = reference.get_input_embeddings()(torch.tensor(tokenizer.encode("I think", add_special_tokens=False)))
    text, embedded = answer("I think"), answer({"type": "prompt_embeds", "data": wire(rows)})
    assert (embedded["choices"], embedded["usage"]) == (text["choices"], text["usage"])
    assert answer({"type": "prompt_embeds", "data": "?"})["error"]["code"] == 400


def test_an_image_cannot_be_named_by_its_uuid_alone():
    part = {"type": "image_url", "image_url": {}, "uuid": "seen before"}
    with pytest.raises(InvalidInputError, match=r"uuid is not supported: .* send the image each time"):
        MessageReader(True, Sources()).read({"role": "user", "content": [part]})


def test_a_batch_of_chats(server):
    chats, route = [HELLO, [{"role": "user", "content": "Goodbye now"}]], CHAT + "/batch"
    batch = server.post(route, messages=chats, logprobs=True, **GREEDY)
    alone = [server.post(CHAT, messages=chat, logprobs=True, **GREEDY) for chat in chats]
    for index, (choice, own) in enumerate(zip(batch["choices"], alone, strict=True)):
        assert choice.items() >= (own["choices"][0] | {"index": index}).items()
    assert batch["usage"]["total_tokens"] == sum(own["usage"]["total_tokens"] for own in alone)
    assert {refused(server, route, messages=bad) for bad in ([], HELLO, [HELLO, []], [HELLO, 1], "a")} == {"messages"}
    assert refused(server, route, messages=chats, stream=True) == "stream"
    assert refused(server, route, messages=chats, best_of=9000, max_tokens=1) == "best_of"


def test_items_are_scored_by_a_labels_probability(server, reference, tokenizer):
    def scores(**body):
        return [row["score"] for row in server.post("/generative_scoring", label_token_ids=[7, 9], **body)["data"]]

    chances = [reference(torch.tensor([ids])).logits[0, -1].softmax(0) for ids in ([5, 6, 8], [5, 6, 4, 3], [8, 5, 6])]
    among = [(each[7] / (each[7] + each[9])).item() for each in chances]
    assert scores(query=[5, 6], items=[[8], [4, 3]]) == pytest.approx(among[:2], rel=1e-4)
    whole = scores(query=[5, 6], items=[[8]], item_first=True, apply_softmax=False)
    assert whole == pytest.approx([chances[2][7].item()], rel=1e-4)
    ids = tokenizer.encode("Is it"), tokenizer.encode(" so", add_special_tokens=False)
    assert scores(query="Is it", items=[" so"]) == scores(query=ids[0], items=[ids[1]])
    for field, bad in ("items", []), ("items", [1]), ("query", {}), ("label_token_ids", [10**9]):
        body = {"query": "a", "items": ["b"], "label_token_ids": [1], field: bad}
        assert refused(server, "/generative_scoring", **body) == field


def test_cohere_embeddings(server):
    (expected,) = embeddings(server, input="a river")
    reply = server.post("/v2/embed", texts=["a river"], embedding_types=["float", "base64", "binary", "ubinary"])
    found = {kind: rows[0] for kind, rows in reply["embeddings"].items()}
    assert found["float"] == np.frombuffer(base64.b64decode(found["base64"]), "<f4").tolist() == expected.tolist()
    assert np.array_equal(np.unpackbits(np.uint8(found["ubinary"])), expected >= 0)
    assert found["binary"] == [value - 128 for value in found["ubinary"]]
    parts = [{"content": [{"type": "text", "text": LONG}]}]
    assert server.post("/v2/embed", inputs=parts, max_tokens=9)["meta"]["billed_units"]["input_tokens"] == 9
    assert server.post("/v2/embed", texts=[LONG])["meta"]["billed_units"]["input_tokens"] == CONTEXT
    assert refused(server, "/v2/embed", texts=["a river"], truncate="NONE", max_tokens=1) == "max_tokens"
    assert refused(server, "/v2/embed", images=["a"]) == "images"


def test_a_text_beyond_the_context_is_the_mean_of_its_chunks(server, tokenizer):
    ids = tokenizer.encode(LONG)
    chunks = [ids[at : at + CONTEXT] for at in range(0, len(ids), CONTEXT)]
    assert len(chunks) > 1
    mean = np.average(embeddings(server, input=chunks), 0, list(map(len, chunks)))
    short, long, from_ids = embeddings(server, input=["a", LONG, ids])
    assert np.array_equal(short, *embeddings(server, input="a"))
    assert np.allclose([long, from_ids], mean / np.linalg.norm(mean), atol=1e-6)
    assert server.post("/v1/embeddings", input=LONG)["usage"]["prompt_tokens"] == len(ids)
    assert server.post("/v1/embeddings", input=LONG, truncate=True)["usage"]["prompt_tokens"] == CONTEXT
    assert refused(server, "/v1/embeddings", input=[5] * 2001) == "input"
    assert server.send("/v1/embeddings", input=LONG * 20).status_code == 400


def test_late_chunking(server, tokenizer):
    text, late = "The keeper climbed 太阳", {"late_chunking_params": {"chunk_size": 3}}
    states = np.array(server.post("/pooling", input=text, task="token_embed", use_activation=False)["data"][0]["data"])
    (row,) = server.post("/v1/embeddings", input=text, **late)["data"]
    offsets = tokenizer(text, return_offsets_mapping=True)["offset_mapping"]
    assert len(row["embedding"]) == math.ceil(len(offsets) / 3)
    for at, (vector, chunk) in enumerate(zip(row["embedding"], row["late_chunking"]["chunks"], strict=True)):
        own = slice(3 * at, min(3 * at + 3, len(offsets)))
        assert np.allclose(vector, states[own].mean(0) / np.linalg.norm(states[own].mean(0)), atol=1e-6)
        assert chunk == {"token_range": [own.start, own.stop], "char_range": [offsets[own][0][0], offsets[own][-1][1]]}
    for bad in {"input": [5]}, {"input": ""}, {"input": text, "truncate_prompt_tokens": 4}:
        assert refused(server, "/v1/embeddings", **late, **bad) == "late_chunking_params"
    assert refused(server, "/pooling", input=text, **late) == "late_chunking_params"


def test_a_responses_logprobs_are_those_of_its_text(server):
    options = {"input": "Hi", "top_logprobs": 2, "extra_body": saying("<think>The end</think>The end 太")}
    responses = server.client("key").responses
    whole = responses.create(**options).output[-1].content[0]
    assert bytes(byte for token in whole.logprobs for byte in token.bytes).decode() == whole.text == "The end 太"
    assert {len(token.top_logprobs) for token in whole.logprobs} == {2}
    deltas = [event for event in responses.create(stream=True, **options) if event.type == "response.output_text.delta"]
    assert [token.logprob for event in deltas for token in event.logprobs] == [each.logprob for each in whole.logprobs]


@pytest.mark.parametrize(
    ("route", "schema", "plain"),
    [
        ("/generative_scoring", LabelScoresBody, {"query": "a", "items": ["b"], "label_token_ids": [5]}),
        ("/v2/embed", CohereEmbedBody, {"texts": ["a"]}),
        ("/invocations", PoolingBody, {"input": "a"}),
        ("/v1/embeddings", EmbeddingBody, {"input": "a", "late_chunking_params": {"chunk_size": 1}}),
    ],
)
def test_no_value_in_any_field_gives_a_500(server, route, schema, plain):
    for name, value in itertools.product(schema.model_fields, [True, -1, 10**400, "", [], [[1]], [{}], {"a": []}]):
        assert server.send(route, **plain | {name: value}).status_code in (200, 400, 404), (name, value)
