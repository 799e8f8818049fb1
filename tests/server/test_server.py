"""The routes, on a real server process, against the offline engine and Transformers."""

import base64
import io
import json
import math
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import requests
import torch

from spanwise import DryProcessor, __version__
from spanwise.cli.main import main
from tests.support import serving, tiny
from tests.support.serving import CHAT, COMPLETE, wait_for, wire
from tests.support.tiny import greedy, random_ids, reference_greedy, reference_scores, run, seeded

TEXTS = ["The keeper climbed", "太阳 and 水"]
HELLO = [{"role": "user", "content": "The weather?"}]
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def running(folder):
    flags = [
        "--served-model-name",
        "tiny",
        "alias",
        "--enable-log-requests",
        "--enable-log-outputs",
        "--max-log-len=20",
    ]
    with serving.serve(folder, *flags, "--max-body-bytes", "8M", *serving.PROCESSORS) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.wait_until_idle()


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


def merged(first, second):
    """Joins two chunks of one choice."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: merged(first.get(key), second.get(key)) for key in first | second}
    if first is None or second is None or isinstance(first, int):
        return second if first is None else first
    return first + second


def joined(events):
    choices = {}
    for event in events:
        for choice in event["choices"]:
            choices[choice["index"]] = merged(choices.get(choice["index"]), choice)
    return [choices[index] for index in sorted(choices)]


def test_the_openai_client(server, tokenizer, reference):
    client, ask = server.client(), {"model": "alias", "temperature": 0, "max_tokens": 6}
    assert [model.id for model in client.models.list()] == ["tiny", "alias"]
    assert client.models.retrieve("tiny").max_model_len == 700

    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    expected = tokenizer.decode(reference_greedy(reference, ids, 6), skip_special_tokens=True)
    answer = client.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=2, **ask)
    assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == (expected, len(ids))
    assert [len(position.top_logprobs) for position in answer.choices[0].logprobs.content] == [2] * 6
    with client.chat.completions.stream(messages=HELLO, stream_options={"include_usage": True}, **ask) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert (streamed.choices[0].message.content, streamed.usage) == (expected, answer.usage)

    chunks = client.completions.create(prompt=ids, stream=True, **ask)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    with pytest.raises(openai.NotFoundError, match="tiny"):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="tiny", prompt="a", top_p=2, stream=True)
    assert refusal.value.param == "top_p"


def test_every_prompt_shape_reads_alike(server, llm, tokenizer):
    ids = [tokenizer.encode(text) for text in TEXTS]
    expected = [result.outputs[0].text for result in llm.generate(TEXTS, greedy(6))]
    rows = [llm.embed_tokens(text) for text in TEXTS]
    for prompts in (
        {"prompt": TEXTS},
        {"prompt": ids},
        {"prompt": "", "prompt_embeds": [wire(tensor) for tensor in rows]},
        {"prompt_embeds": [tensor.tolist() for tensor in rows]},
        {"prompt": ids[1], "prompt_embeds": rows[0].tolist()},
    ):
        assert texts(server.post(COMPLETE, **prompts, **GREEDY)) == expected
    assert server.post("/generate", prompt=TEXTS[0], **GREEDY) == {"text": [TEXTS[0] + expected[0]]}
    assert server.post("/generate", prompt_embeds=wire(rows[0]), **GREEDY) == {"text": [expected[0]]}


def test_choices_are_ordered_and_usage_counts_each_prompt_once(server, llm):
    reply = server.post(COMPLETE, prompt=TEXTS, n=2, seed=7, max_tokens=4, ignore_eos=True, echo=True)
    results = llm.generate(TEXTS, seeded(4, n=2))
    assert texts(reply) == [result.prompt + output.text for result in results for output in result.outputs]
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    prompt = sum(len(result.prompt_token_ids) for result in results)
    assert reply["usage"] == {"prompt_tokens": prompt, "completion_tokens": 16, "total_tokens": prompt + 16}


@pytest.mark.parametrize("max_tokens", [0, 9])
@pytest.mark.parametrize("echo", [False, True])
def test_every_option_streams_to_its_plain_reply(server, llm, echo, max_tokens):
    ask = {"prompt": TEXTS, "prompt_embeds": wire(llm.embed_tokens(TEXTS[0])), "echo": echo, "max_tokens": max_tokens}
    ask |= {"n": 2, "seed": 1, "logprobs": 2, "prompt_logprobs": 1, "hidden_states": "all", "return_token_ids": True}
    ask |= {"stop": ["e", "zz"], "logits_processors": ["dry"]}
    plain = server.post(COMPLETE, **ask)
    *events, last = server.stream(COMPLETE, stream_options={"include_usage": True}, **ask)
    assert joined(events) == plain["choices"]
    assert (last["choices"], last["usage"]) == ([], plain["usage"])
    assert plain["choices"][0]["prompt_logprobs"] == [None] * len(llm.embed_tokens(TEXTS[0]))


def test_chat_streams_to_its_plain_reply(server, llm):
    part = {"type": "prompt_embeds", "data": wire(llm.embed_tokens(" keeper", add_special_tokens=False))}
    ask = {"n": 2, "seed": 1, "max_completion_tokens": 7, "logprobs": True, "top_logprobs": 3, "prompt_logprobs": 0}
    ask |= {"messages": [{"role": "user", "content": [{"type": "text", "text": "The"}, part]}], "hidden_states": "last"}
    plain = server.post(CHAT, **ask)
    events = server.stream(CHAT, stream_options={"include_usage": True, "continuous_usage_stats": True}, **ask)
    assert events[0]["prompt_logprobs"] == plain["prompt_logprobs"]
    assert all(event["usage"]["prompt_tokens"] == len(plain["prompt_logprobs"]) for event in events)
    as_text = server.post(CHAT, **ask | {"messages": [{"role": "user", "content": "The keeper"}]})
    assert as_text["choices"] == plain["choices"]
    for streamed, whole in zip(joined(events), plain["choices"], strict=True):
        assert streamed.pop("delta") == {"role": "assistant", "content": whole.pop("message")["content"]}
        assert streamed == whole


def test_echo_scores_a_whole_context_and_its_tokens_join_to_it(server, reference):
    ids = random_ids(700)
    reply = server.post(COMPLETE, prompt=ids, echo=True, logprobs=3, max_tokens=0)
    logprobs = reply["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"] == pytest.approx(reference_scores(reference, ids), abs=5e-4)
    assert logprobs["top_logprobs"][0] is None
    assert all(len(top) in (3, 4) for top in logprobs["top_logprobs"][1:])
    assert reply["usage"]["completion_tokens"] == 0

    ask = {"prompt": TEXTS[1], "echo": True, "logprobs": 0, "max_tokens": 0, "add_special_tokens": False}
    logprobs = server.post(COMPLETE, **ask)["choices"][0]["logprobs"]
    assert "".join(logprobs["tokens"]) == TEXTS[1]
    assert logprobs["text_offset"] == [len("".join(logprobs["tokens"][:at])) for at in range(len(logprobs["tokens"]))]


def test_chat_logprobs_hold_each_tokens_own_bytes(server):
    text = "é\u00ad🌊"
    reply = server.post(
        CHAT, messages=HELLO, logprobs=True, max_tokens=7, logits_processors=[{"name": "say", "args": [text]}]
    )
    assert [position["bytes"] for position in reply["choices"][0]["logprobs"]["content"]] == [
        [byte] for byte in text.encode()[:7]
    ]


def test_truncation_and_lengths(server, tokenizer):
    assert texts(server.post(COMPLETE, prompt="The keeper", truncate_prompt_tokens=1, echo=True, max_tokens=0)) == [
        " keeper"
    ]
    assert server.post(COMPLETE, prompt=[5] * 698, **GREEDY)["usage"]["completion_tokens"] == 2
    assert server.post(COMPLETE, prompt="a", ignore_eos=True, max_tokens=None)["usage"]["completion_tokens"] == 16
    assert server.post(CHAT, messages=HELLO, ignore_eos=True)["usage"]["total_tokens"] == 700


def test_hidden_states_as_lists_and_as_base64(server, llm):
    expected = run(llm, TEXTS[0], greedy(6, hidden_states="all", hidden_layers=[0, 2])).outputs[0].hidden_states
    ask = {"prompt": TEXTS[0], "hidden_states": "all", "hidden_layers": [0, 2], **GREEDY}
    assert server.post("/generate", **ask)["hidden_states"] == [expected.tolist()]
    encoded = server.post(COMPLETE, encoding_format="base64", **ask)["choices"][0]["hidden_states"]
    assert np.array_equal(np.load(io.BytesIO(base64.b64decode(encoded))), expected)


def test_generate_streams_cumulative_lines(server):
    ask = {"prompt": "Say: ", "max_tokens": 3, "logits_processors": [{"name": "say", "args": ["xyz"]}, "slow"]}
    lines = [json.loads(line) for line in server.send("/generate", stream=True, **ask).iter_lines()]
    assert lines[-1] == server.post("/generate", **ask) == {"text": ["Say: xyz"]}
    assert len(lines) > 1
    assert all("Say: xyz".startswith(line["text"][0]) for line in lines)


def test_processors_run_in_the_requests_order_with_its_arguments(server, llm):
    first, second = {"name": "say", "args": ["xy"]}, {"qualname": "say", "kwargs": {"ids": "zq"}}
    assert texts(server.post(COMPLETE, prompt="a", max_tokens=2, logits_processors=[first, second])) == ["zq"]
    dry = DryProcessor(multiplier=5, allowed_length=1, tokenizer=llm.get_tokenizer())
    expected, undisturbed = llm.generate([tiny.STORY] * 2, [greedy(60, logits_processors=[dry]), greedy(60)])
    call = {"name": "dry", "kwargs": {"multiplier": 5, "allowed_length": 1}}
    reply = server.post(COMPLETE, prompt=tiny.STORY, logits_processors=[call], **GREEDY | {"max_tokens": 60})
    assert texts(reply) == [expected.outputs[0].text] != [undisturbed.outputs[0].text]


def test_a_request_that_fails_midway_gets_an_error_object(server):
    ask = {"prompt": "a", "max_tokens": 5, "logits_processors": [{"name": "say", "args": ["xy"]}]}
    *chunks, failure = server.stream(COMPLETE, **ask)
    assert joined(chunks)[0]["text"] == "xy"
    assert "IndexError" in failure["error"]["message"]
    reply = server.send(COMPLETE, **ask)
    assert (reply.status_code, reply.json()) == (400, failure)


def test_tokenize_and_detokenize(server, tokenizer):
    ids = tokenizer.encode(TEXTS[1])
    strings = tokenizer.convert_ids_to_tokens(ids)
    expected = {"count": len(ids), "max_model_len": 700, "tokens": ids, "token_strs": strings}
    assert server.post("/tokenize", prompt=TEXTS[1], return_token_strs=True) == expected
    assert server.post("/tokenize", prompt=TEXTS[1], add_special_tokens=False)["tokens"] == ids[1:]
    assert server.post("/tokenize", prompt="x" * 800)["count"] == 801
    chat_ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert server.post("/tokenize", messages=HELLO)["tokens"] == chat_ids
    assert server.post("/detokenize", tokens=ids[1:]) == {"prompt": TEXTS[1]}


def test_adapters_cannot_change_unless_the_operator_allows_it(server, folder):
    for action in ("load", "unload"):
        reply = server.send(f"/v1/{action}_lora_adapter", lora_name="a", lora_path=str(folder))
        assert (reply.status_code, "--allow-runtime-lora-updating" in reply.text) == (404, True)


BAD_REQUESTS = [
    (COMPLETE, {"prompt": None}, "prompt"),
    (COMPLETE, {"prompt": ""}, "prompt"),
    (COMPLETE, {"prompt": []}, "prompt"),
    (COMPLETE, {"prompt": [[]]}, "prompt"),
    (COMPLETE, {"prompt": 5}, "prompt"),
    (COMPLETE, {"prompt": [{"prompt": "a"}]}, "prompt"),
    (COMPLETE, {"prompt": [5, "a"]}, "prompt"),
    (COMPLETE, {"prompt": [-1]}, "prompt"),
    (COMPLETE, {"prompt": ["fine", [10**30]]}, "prompt"),
    (COMPLETE, {"prompt": [5] * 700}, "prompt"),
    (COMPLETE, {"prompt": "a" * 5_000_000}, "prompt"),
    (COMPLETE, {"prompt": ["a"] * 1025}, "prompt"),
    (COMPLETE, {"prompt": ["a"] * 1000, "n": 17}, "n"),
    (COMPLETE, {"n": 10**9}, "n"),
    (COMPLETE, {"max_tokens": -1}, "max_tokens"),
    (COMPLETE, {"temperature": math.nan}, "temperature"),
    (COMPLETE, {"top_k": 1.5}, "top_k"),
    (COMPLETE, {"seed": 2**64}, "seed"),
    (COMPLETE, {"logprobs": 21}, "logprobs"),
    (COMPLETE, {"stop": list("abcde")}, "stop"),
    (COMPLETE, {"stop_token_ids": [10**6]}, "stop_token_ids"),
    (COMPLETE, {"stop_token_ids": 5}, "stop_token_ids"),
    (COMPLETE, {"logit_bias": {"999": 1}}, "logit_bias"),
    (COMPLETE, {"logit_bias": {"5": math.nan}}, "logit_bias"),
    (COMPLETE, {"priority": 10**30}, "priority"),
    (COMPLETE, {"stream": False, "stream_options": {"include_usage": True}}, "stream_options"),
    (COMPLETE, {"prompt": ["a"] * 100, "allowed_token_ids": [5] * 100_000}, "allowed_token_ids"),
    (COMPLETE, {"bad_words": ["a" * 257]}, "bad_words"),
    (COMPLETE, {"early_stopping": True}, "early_stopping"),
    (CHAT, {"prompt_embeds": [[0.0] * tiny.WIDTH]}, "prompt_embeds"),
    (COMPLETE, {"suffix": "end"}, "suffix"),
    (COMPLETE, {"use_beam_search": True, "best_of": 129}, "best_of"),
    (COMPLETE, {"guided_regex": "a("}, "guided_regex"),
    (COMPLETE, {"hidden_states": "all", "n": 16000, "max_tokens": 600}, "hidden_states"),
    (COMPLETE, {"logits_processors": ["tests.support.serving:slow"]}, "logits_processors"),
    (COMPLETE, {"logits_processors": [{"name": "dry", "kwargs": {"base": "x"}}]}, "logits_processors"),
    (COMPLETE, {"prompt_embeds": "not base64"}, "prompt_embeds"),
    (COMPLETE, {"prompt_embeds": {}}, "prompt_embeds"),
    (COMPLETE, {"prompt_embeds": wire(torch.zeros(3, 7))}, "prompt_embeds"),
    (COMPLETE, {"prompt_embeds": [[math.inf] * tiny.WIDTH]}, "prompt_embeds"),
    ("/generate", {"prompt": ["a", "b"]}, "prompt"),
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "prompt_embeds"}]}]}, "prompt_embeds"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format"),
    (CHAT, {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "f"}, "tool_choice"),
    ("/tokenize", {"prompt": None}, "prompt"),
    ("/detokenize", {"tokens": [10**6]}, "tokens"),
]


@pytest.mark.parametrize(("route", "fields", "named"), BAD_REQUESTS, ids=lambda value: str(value)[:30])
def test_a_bad_request_gets_a_400_that_names_the_field(server, route, fields, named):
    reply = server.send(
        route, **{"stream": True, **({"messages": HELLO} if route == CHAT else {"prompt": "a"}), **fields}
    )
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (400, 400)
    assert named in error["message"]
    assert named in error["param"]


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"", "application/json"),
        (b"[]", "application/json"),
        (b'{"prompt": "\\ud800"}', "application/json"),
        (b'{"prompt": "\xff"}', "application/json"),
        (b"[" * 100_000, "application/json"),
        (b'{"prompt": "a"}' + b" " * (8 << 20), "application/json"),
        (b'{"prompt": "a"}', "text/plain"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_body_gets_a_400(server, data, kind):
    reply = requests.post(server.url + COMPLETE, iter([data]), headers={"Content-Type": kind})
    assert (reply.status_code, reply.json()["error"].keys()) == (400, {"message", "type", "param", "code"})


def test_a_newcomers_mistakes_are_told_in_plain_words(server):
    def told(reply):
        return reply.status_code, reply.json()["error"]["message"]

    assert told(server.send(CHAT)) == (400, "messages is missing: add it to the body.")
    for fields, message in [
        ({"steering": [{"vector": [1]}]}, "steering.0.layer is missing: add it to the body."),
        ({"steering": [{"vectr": [1]}]}, "steering is invalid: an edit has the unknown key 'vectr': use vector,"),
        ({"stop": 5}, "stop is invalid: it must be a valid string, or it must be a valid list."),
    ]:
        assert told(server.send(COMPLETE, prompt="a", **fields))[1].startswith(message)
    assert told(requests.get(server.url + "/absent")) == (404, "There is no such route: /docs lists them.")
    status, message = told(reply := requests.get(server.url + CHAT))
    assert (status, reply.headers["allow"], "does not take that method" in message) == (405, "POST", True)


def test_no_value_in_any_field_gives_a_500(server):
    server.assert_no_500(COMPLETE, "CompletionBody", prompt="a", max_tokens=1)
    server.assert_no_500(CHAT, "ChatBody", messages=HELLO, max_tokens=1)
    server.assert_no_500("/generate", "GenerateBody", prompt="a", max_tokens=1)
    server.assert_no_500("/tokenize", "TokenizeBody", prompt="a")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_every_choice(server, stream):
    body = {
        "prompt": TEXTS,
        "n": 2,
        "max_tokens": 600,
        "ignore_eos": True,
        "logits_processors": ["slow"],
        "stream": stream,
    }
    data, before = json.dumps(body).encode(), server.metric("generation_tokens_total")
    head = (
        f"POST {COMPLETE} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
        connection.sendall(head.encode() + data)
        wait_for(lambda: server.metric("num_requests_running") == 2)
    server.wait_until_idle()
    assert server.metric("generation_tokens_total") - before < 400


@pytest.mark.native
def test_concurrent_requests_with_one_id_equal_their_lone_runs(server):
    def ask(seed):
        body = {"prompt": tiny.STORY * 3, "seed": seed, "logprobs": 1, "truncate_prompt_tokens": 5 + seed}
        return server.post(COMPLETE, headers={"X-Request-Id": "same"}, **body)["choices"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(16))) == [ask(seed) for seed in range(16)]


def test_a_request_is_logged_on_one_line_and_cut(server):
    body = {"prompt": "a\nINFO forged \x1b[0m and a long tail", "request_id": "find\nme", **GREEDY}
    assert server.post(COMPLETE, **body)["id"] == "cmpl-find\nme"
    received, generated = [line for line in server.log.read_text().splitlines() if "cmpl-find\\nme" in line]
    assert "prompt: 'a\\nINFO forged \\x1b[0m a'," in received
    assert "finish_reason: length" in generated


def test_metrics_count_what_was_served(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "prefix_cache_hits_total", "request_success_total"]
    names += ["time_to_first_token_seconds_count", "inter_token_latency_seconds_count", "request_prompt_tokens_sum"]
    before = [server.metric(name) for name in names]
    for _ in range(2):
        server.post(COMPLETE, prompt=random_ids(40), cache_salt="metrics", **GREEDY)
    assert [server.metric(name) - earlier for name, earlier in zip(names, before, strict=True)] == [
        80,
        12,
        32,
        2,
        2,
        10,
        80,
    ]


def test_status_routes_and_the_reference_page(server):
    assert requests.get(server.url + "/version").json() == {"version": __version__}
    assert requests.get(server.url + "/nowhere").json()["error"]["code"] == 404
    for route in ("/load_weights", "/sleep", "/pause", "/reset_prefix_cache"):  # they need --enable-control-routes
        assert server.send(route).status_code == 404
    assert requests.get(server.url + COMPLETE).status_code == 405
    assert "://" not in requests.get(server.url + "/docs").text
    assert requests.get(server.url + "/static/swagger-ui-bundle.js").ok


@pytest.mark.parametrize(
    "options", [["--request-rate", "200"], ["--endpoint", CHAT, "--max-concurrency", "2"]], ids=str
)
def test_the_load_generator(server, capsys, options):
    sizes = ["--num-prompts", "5", "--input-len", "4", "--output-len", "7"]
    assert main(["bench", "serve", "--base-url", server.url, *sizes, *options, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["completed"], report["output_tokens_per_second"] * report["seconds"]) == (5, pytest.approx(35))
    assert (
        report["time_between_tokens_ms"].keys()
        == report["time_to_first_token_ms"].keys()
        == {"p50", "p90", "p99", "max"}
    )
    with pytest.raises(SystemExit):
        main(["bench", "serve", "--base-url", server.url, "--input-len", "9999"])
    assert "HTTP 400" in capsys.readouterr().out
