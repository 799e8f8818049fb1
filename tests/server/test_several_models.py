"""Several models on one port: their options, choosing among them, taking turns, memory, and loading on demand."""

import contextlib
import gc
import json
import os
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import requests
import torch
from huggingface_hub import constants
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from spanwise.cache.capacity import DEFAULT_CACHE_BYTES, GPU_WORKING_BYTES
from spanwise.cache.sharing import Footprint, Tenant, share_memory
from spanwise.cli.main import main
from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.engine import turns
from spanwise.engine.engine import Engine
from spanwise.options import EngineArgs
from spanwise.server import residency, run
from spanwise.server.app import build_app
from spanwise.server.options import ServerArgs, split_options
from spanwise.server.processors import ProcessorRegistry
from spanwise.server.registry import start_models
from spanwise.server.served_model import ServedModel
from spanwise.utils import machine
from tests.support import encoders, hub, serving, tiny
from tests.support.adapters import save_adapter
from tests.support.serving import CHAT, COMPLETE, wait_for, wire

IDS, GIB = tiny.random_ids(12), 1 << 30
GREEDY = {"prompt": IDS, "temperature": 0, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
ASK = [{"role": "user", "content": "Hello"}]
KEY = {"Authorization": "Bearer key"}
CONTROL = {"api_key": ["key"], "enable_control_routes": True, "allow_runtime_lora_updating": True}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory, folder, reference):
    """Each model's folder, and the same model in Transformers."""
    root = tmp_path_factory.mktemp("zoo")
    references = {
        "other": tiny.save_model(root / "other", num_hidden_layers=1),
        "embed": encoders.save(root / "embed", "modernbert"),
        "labels": encoders.save(root / "labels", "modernbert", "sequence"),
        "rank": encoders.save(root / "rank", "modernbert", "sequence", num_labels=1),
    }
    for name in references:
        tiny.save_tokenizer(root / name, tiny.byte_level_tokenizer())
    references["tuned"] = save_adapter(references["other"], root / "tuned")[1]
    found = {name: SimpleNamespace(path=str(root / name), reference=own) for name, own in references.items()}
    return found | {"chat": SimpleNamespace(path=str(folder), reference=reference)}


@pytest.fixture
def served(zoo, monkeypatch):
    """Starts the application in this process, with a keyword for each model: its name, and its options."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", constants.HF_HUB_OFFLINE)  # which a server of several sets
    monkeypatch.setenv("HF_HUB_OFFLINE", os.environ.get("HF_HUB_OFFLINE", ""))
    monkeypatch.setattr(residency, "SECONDS_BETWEEN_SWEEPS", 0.01)
    # A full collection of all that the tests have imported is slow. One test makes it.
    monkeypatch.setattr(residency, "gc", SimpleNamespace(get_freeze_count=int, unfreeze=int, collect=int))

    @contextlib.contextmanager
    def start(shared=None, **models):
        options = []
        for name, own in models.items():
            named = {"model": zoo[name].path if name in zoo else None, "served_model_name": [name], "dtype": "float32"}
            engine, server = split_options(named | (shared or {}) | own)
            options.append((EngineArgs(**engine), ServerArgs(**server)))
        with (
            start_models(options, ProcessorRegistry(serving.PROCESSORS[1:])) as registry,
            TestClient(build_app(registry), headers=KEY) as client,
        ):
            client.registry = registry
            yield client

    return start


def post(client, route, status=200, **body):
    reply = client.post(route, json=body)
    assert reply.status_code == status, reply.text
    return reply.json() if reply.headers.get("content-type") == "application/json" else reply.text


def refusal(client, route, status, **body):
    return post(client, route, status, **body)["error"]["message"]


def completed(client, model, **body):
    return post(client, COMPLETE, model=model, **GREEDY | body)["choices"][0]["token_ids"]


def loaded(client):
    return {card["id"] for card in client.get("/v1/models").json()["data"] if card["loaded"]}


def samples(text, name):
    (family,) = [each for each in text_string_to_metric_families(text) if each.name == f"vllm:{name}"]
    return {each.labels["model_name"]: each.value for each in family.samples if not each.name.endswith("_created")}


# Options.


@pytest.fixture
def parsed(monkeypatch, tmp_path, capsys):
    """Gives each model's options, or else the error."""
    calls = []
    monkeypatch.setenv("PILLOW_BLOCK_SIZE", "64m")
    monkeypatch.setattr(run, "serve", lambda engine, server, *others: calls.append([(engine, server), *others]))

    def parse(*arguments, config=None):
        (tmp_path / "server.yaml").write_text(config or "")
        failed = main(["serve", *arguments, *["--config", str(tmp_path / "server.yaml")] * bool(config)])
        return capsys.readouterr().err if failed else calls.pop()

    return parse


def test_flags_are_for_every_model(parsed):
    models = parsed("a", "--max-model-len", "64", "b", "c", "--api-key=k", config="model: saved\nport: 9")
    assert [(engine.model, engine.max_model_len, server.api_key, server.port) for engine, server in models] == [
        (name, 64, ["k"], 9) for name in "abc"
    ]


def test_an_entry_wins_over_flags_and_the_top_level(parsed):
    config = """
        load-on-demand: true
        max-model-len: 1k
        seed: 5
        unload-after-idle: 9
        models:
          - 007
          - {model: b, served_model_name: [x, y], max-model-len: 2k, load-on-demand: false, seed: 7,
             unload-after-idle: None}
          - model: c
            hf-overrides: {rope_theta: 5e0}
            unload-after-idle: 1.5
    """
    engines, servers = zip(*parsed("--seed=6", config=config), strict=True)
    assert [(own.model, own.max_model_len, own.seed) for own in engines] == [
        *(("007", 1000, 6), ("b", 2000, 7), ("c", 1000, 6))
    ]
    assert [own.hf_overrides for own in engines] == [None, None, {"rope_theta": 5}]
    assert [(own.served_model_name, own.load_on_demand, own.unload_after_idle) for own in servers] == [
        *(([], True, 9), (["x", "y"], False, None), ([], True, 1.5))
    ]


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ("a b --served-model-name x", None, "--served-model-name is for one model, and there are 2"),
        ("", "tokenizer: t\nmodels: [a, b]", "--tokenizer is for one model"),
        ("a b --model c", None, "both as arguments and with --model"),
        ("a", "models: [b]", "named outside the list of models"),
        ("", "model: a\nmodels: [b]", "named outside the list of models"),
        ("", "models: a", "must be a list"),
        ("", "models: []", "must be a list"),
        ("", "models: [a, {seed: 1}]", "Entry 2 of models"),
        ("", "models: [[a, b]]", "Entry 1 of models"),
        ("", "models: [a, {model: b, api-key: k}]", "api-key, in entry 2 of models"),
        ("", "models: [{model: a, request-memory-bytes: 1G}]", "is for the whole server"),
        ("", "models: [a, {model: b, max-num-seqs: 0}]", "The model 'b' cannot be served. max_num_seqs"),
    ],
)
def test_options_that_cannot_be_meant_are_refused(parsed, arguments, config, message):
    assert message in parsed(*arguments.split(), config=config)


def test_faults_are_found_at_start_up_and_name_their_model(served, zoo, tmp_path):
    twice, clash = {"served_model_name": ["x", "chat"]}, {"lora_modules": [f"chat={zoo['tuned'].path}"]}
    absent = {"model": str(tmp_path), "load_on_demand": True}
    for other, kind, message in [
        (twice, InvalidInputError, "Two models are named 'chat'"),
        (clash, InvalidInputError, "'other' cannot be served. .*'chat' is already served"),
        (absent, CheckpointError, "'other' cannot be served. .* no config.json"),
    ]:
        with pytest.raises(kind, match=message), served(chat={}, other=other):
            pass


# A real server.


@pytest.fixture(scope="module")
def server(zoo, tmp_path_factory):
    models = [{"model": zoo[name].path, "served-model-name": name} for name in ("labels", "chat", "rank", "embed")]
    models += [{"model": zoo["other"].path, "served-model-name": ["other", "alias"], "max-logprobs": 3}]
    models[-1] |= {"lora-modules": f"tuned={zoo['tuned'].path}", "load-on-demand": True}
    (path := tmp_path_factory.mktemp("config") / "server.yaml").write_text(json.dumps({"models": models}))
    with serving.serve("--config", path, "--enable-tokenizer-info-endpoint") as running:
        yield running
        running.wait_until_idle()
        assert "Traceback" not in running.log.read_text()
    assert running.process.returncode == 0


def test_each_card_tells_what_its_model_does(server):
    cards = {card["id"]: card for card in requests.get(server.url + "/v1/models").json()["data"]}
    assert {name: card["tasks"][0] for name, card in cards.items()} == {
        **{"labels": "classify", "chat": "generate", "rank": "classify", "embed": "embed"},
        **dict.fromkeys(("other", "alias", "tuned"), "generate"),
    }
    assert (cards["chat"]["tasks"], cards["chat"]["inputs"]) == (["generate", "embed", "token_embed"], ["text"])
    assert (cards["chat"]["max_logprobs"], cards["tuned"]["max_logprobs"], cards["tuned"]["parent"]) == (20, 3, "other")
    assert requests.get(server.url + "/v1/models/rank").json() == cards["rank"]


def test_each_name_is_answered_by_its_own_model(server, zoo):
    def ask(name):
        return server.post(COMPLETE, model=name, **GREEDY)["choices"][0]["token_ids"]

    names = {"chat": "chat", "other": "other", "alias": "other", "tuned": "tuned"}
    expected = [tiny.reference_greedy(zoo[own].reference, IDS, 4) for own in names.values()]
    assert len(set(map(tuple, expected))) == 3
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, names)) == expected
    for name in ("labels", "rank"):
        (row,) = server.post("/classify", model=name, input=IDS, use_activation=False)["data"]
        logits = zoo[name].reference(torch.tensor([IDS])).logits[0]
        torch.testing.assert_close(torch.tensor(row["probs"]), logits, **encoders.CLOSE)


@pytest.mark.parametrize(
    ("route", "body", "name"),
    [
        (COMPLETE, {"prompt": "a", "max_tokens": 1}, "chat"),
        (CHAT, {"messages": ASK, "max_tokens": 1}, "chat"),
        ("/v1/messages", {"messages": ASK, "max_tokens": 1}, "chat"),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1}, "chat"),
        ("/v1/embeddings", {"input": "a"}, "embed"),
        ("/pooling", {"input": "a", "task": "token_embed"}, "embed"),
        ("/pooling", {"input": "a"}, "labels"),
        ("/classify", {"input": "a"}, "labels"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "rank"),
        ("/score", {"text_1": "a", "text_2": "b"}, "rank"),
        ("/invocations", {"query": "a", "documents": ["b"]}, "rank"),
        ("/invocations", {"messages": ASK, "max_tokens": 1}, "chat"),
        ("/invocations", {"input": "a", "model": "embed"}, "embed"),
    ],
)
def test_a_request_with_no_model_gets_the_one_made_for_it(server, route, body, name):
    assert server.post(route, **body)["model"] == name


def test_a_request_that_no_model_fits_is_told_the_names(server):
    for route in (CHAT, "/v1/messages"):
        reply = server.send(route, model="absent", messages=ASK, max_tokens=1)
        assert reply.status_code == 404
        assert "ask for 'labels' or 'chat' or 'rank' or 'embed' or 'other'" in reply.json()["error"]["message"]
    reply = server.send("/pooling", input="a", task="plugin")
    assert (reply.status_code, "None of the models here ('labels', " in reply.text) == (400, True)
    assert requests.get(server.url + "/tokenizer_info").json()["eos_token"] == "</s>"
    assert requests.get(server.url + "/tokenizer_info?model=absent").status_code == 404


def test_the_metrics_are_one_exposition_labelled_by_model(server):
    before = samples(requests.get(server.url + "/metrics").text, "prompt_tokens")
    server.post("/v1/embeddings", model="embed", input=IDS)
    text = requests.get(server.url + "/metrics").text
    assert samples(text, "prompt_tokens") == before | {"embed": before["embed"] + len(IDS)}
    assert list(before) == ["labels", "chat", "rank", "embed", "other"]
    lines = [line if line.startswith("#") else line.rpartition(" ")[0] for line in text.splitlines()]
    assert len(lines) == len(set(lines))


# What the models share.


def test_engines_take_steps_in_turn(served, monkeypatch):
    events, step, gate = [], Engine.step, threading.Event()

    def logged(engine):
        events.append(engine)
        assert gate.wait(60)
        outputs = step(engine)
        events.append(engine)
        return outputs

    with served(chat={}, other={}, embed={}) as client, ThreadPoolExecutor(3) as threads:
        monkeypatch.setattr(Engine, "step", logged)
        line, replies = client.registry.models[0].llm._background._turns._line, []
        for work in (
            lambda: completed(client, "chat", max_tokens=6),
            lambda: completed(client, "other", max_tokens=6),
            lambda: post(client, "/v1/embeddings", input="a"),
        ):
            replies.append(threads.submit(work))
            wait_for(lambda: len(line) == len(replies))
        gate.set()
        assert all(reply.result() for reply in replies)
        chat, other, embed = (model.llm._background.engine for model in client.registry.models)
    assert events[::2] == events[1::2]  # no step began within another
    assert events[:6:2] == [chat, other, embed]
    assert len(events) == 2 * 13


def test_a_turn_goes_to_whoever_has_waited_and_a_stuck_engine_loses_its_own(monkeypatch):
    monkeypatch.setattr(turns, "SECONDS_BETWEEN_CHECKS", 0.01)
    shared, order = turns.Turns(), []
    first, second = (type("Watchdog", (), {"stall_message": None})() for _ in range(2))

    def step(watchdog):
        with shared.take(watchdog):
            order.append(watchdog)

    with ThreadPoolExecutor(1) as thread:
        with shared.take(first):
            thread.submit(step, second)
            wait_for(lambda: len(shared._line) == 2)
        step(first)
        assert order == [second, first]
        with shared.take(first):
            first.stall_message = "stuck"
            thread.submit(step, second).result(60)
        assert not shared._line


def test_one_key_queue_and_budget_are_for_all_and_controls_are_for_one(served):
    with served(CONTROL | {"max_queued_requests": 1}, chat={}, embed={}) as client, ThreadPoolExecutor(1) as thread:
        assert client.post("/v1/embeddings", json={"input": "a"}, headers={"Authorization": ""}).status_code == 401
        assert len({model.service.budget for model in client.registry.models}) == 1
        assert "say which in `model`, one of 'chat', 'embed'" in refusal(client, "/pause", 400)
        assert "say which" in refusal(client, "/load_weights", 400, weights={})
        post(client, "/pause?model=chat")
        assert [client.get(f"/is_paused?model={name}").json()["is_paused"] for name in ("chat", "embed")] == [1, 0]
        post(client, "/v1/embeddings", input="a")
        held = thread.submit(completed, client, "chat")
        wait_for(lambda: client.registry.admission.open_requests)
        assert client.get("/load").json() == {"server_load": 1}
        assert "The queue is full" in refusal(client, "/v1/embeddings", 503, input="a")
        post(client, "/resume?model=chat")
        assert len(held.result()) == 4

        client.registry.models[0].llm.shutdown()
        assert client.get("/health").json()["error"]["message"] == "chat: The engine was shut down."
        assert "shut down" in refusal(client, COMPLETE, 503, **GREEDY)
        post(client, "/v1/embeddings", input="a")


def test_decoders_divide_the_default_cache(served, zoo, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 64 * GIB)
    fixed = {"kv_cache_memory_bytes": 1 << 20, "model": zoo["chat"].path}
    with served(chat={}, embed={}, other={"load_on_demand": True}, fixed=fixed) as client:
        completed(client, "other")
        sizes = [model.llm.footprint.cache for model in client.registry.models]
    assert sizes == pytest.approx([DEFAULT_CACHE_BYTES / 2, 0, DEFAULT_CACHE_BYTES / 2, 1 << 20], rel=0.02)


def test_an_adapters_card_has_the_context_that_its_model_was_left_with(served, zoo, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 16 << 20)
    long = {"hf_overrides": {"max_position_embeddings": 1 << 16}}
    with served(long, chat={}, other={"lora_modules": [f"tuned={zoo['tuned'].path}"]}) as client:
        lengths = {card["id"]: card["max_model_len"] for card in client.get("/v1/models").json()["data"]}
        assert lengths["tuned"] == lengths["other"] == client.registry.models[1].service.parser.max_model_len


def tenant(weights, cache=0, context=0, on_demand=False, gpu=0, **options):
    return Tenant(
        EngineArgs("any", **options), Footprint(*(GIB * n for n in (weights, cache, context, gpu))), on_demand
    )


def test_caches_fit_beside_all_the_weights():
    def sizes(memory, *tenants):
        return [(args.kv_cache_memory_bytes or 0) / GIB for args in share_memory(tenants, memory * GIB)]

    small, large = tenant(1, 4, 1), tenant(15, 16, 16)
    assert sizes(64, small, tenant(1)) == [4, 0]
    assert sizes(64, small, large) == [2, 16]  # half of the default, and a whole context
    assert sizes(32, small, large) == [2, 10]  # 3/4 of the 16 that the weights leave
    assert sizes(38, large, large) == [3, 3]
    assert sizes(32, large, tenant(1, 8, 1, kv_cache_memory_bytes=8 * GIB)) == [6, 8]
    assert sizes(31, *[tenant(15, 16, 16, on_demand=True)] * 3) == [12, 12, 12]
    with pytest.raises(InvalidInputError, match="need 30720 MiB together, and 29696 MiB is available"):
        sizes(29, large, large)


def test_caches_on_a_gpu_get_equal_parts_of_what_is_left():
    tenants = [tenant(16, 70, 1, gpu=100), tenant(4, 80, 1, gpu=100), tenant(1, gpu=100)]
    first, second, _ = (args.gpu_memory_utilization * 100 for args in share_memory(tenants, GIB))
    assert first - 16 == pytest.approx(second - 4)
    assert first + second + 1 + GPU_WORKING_BYTES / GIB == pytest.approx(92)
    with pytest.raises(InvalidInputError, match="leaves none for a KV cache"):
        share_memory(tenants[:1] * 6, GIB)


# Loading on demand, and leaving.


def test_first_requests_share_one_load_while_other_models_answer(served, zoo, monkeypatch):
    loads, load, gate = [], ServedModel.load, threading.Event()
    with served(chat={}, other={"load_on_demand": True}) as client, ThreadPoolExecutor(3) as threads:
        monkeypatch.setattr(ServedModel, "load", lambda model: (loads.append(model), gate.wait(60), load(model))[2])
        first = [threads.submit(completed, client, "other") for _ in range(3)]
        wait_for(lambda: client.registry.models[1].users == 3)
        assert completed(client, "chat") == tiny.reference_greedy(zoo["chat"].reference, IDS, 4)
        assert (loaded(client), client.get("/health").status_code) == ({"chat"}, 200)
        gate.set()
        assert [each.result() for each in first] == [tiny.reference_greedy(zoo["other"].reference, IDS, 4)] * 3
        assert (len(loads), loaded(client)) == (1, {"chat", "other"})


def test_a_failed_load_says_why_and_is_tried_again(served, zoo, tmp_path):
    weights = shutil.copytree(zoo["other"].path, tmp_path / "copy") / "model.safetensors"
    with served(other={"model": str(weights.parent), "load_on_demand": True}) as client:
        weights.rename(tmp_path / "away")
        message = refusal(client, COMPLETE, 503, **GREEDY)
        assert "'other' could not be loaded" in message
        assert "has no weights" in message
        (tmp_path / "away").rename(weights)
        assert len(completed(client, "other")) == 4


def test_an_idle_model_is_freed_and_comes_back_with_its_adapters_and_counts(served, zoo, monkeypatch):
    with served(CONTROL, embed={}, other={"unload_after_idle": 0.05}) as client:
        adapter = {"lora_name": "tuned", "lora_path": zoo["tuned"].path}
        assert "say which" in refusal(client, "/v1/load_lora_adapter", 400, **adapter)
        (model := client.registry.models[1]).users += 1  # as an open request does
        post(client, "/v1/load_lora_adapter", model="other", **adapter)
        assert "already served" in refusal(client, "/v1/load_lora_adapter", 400, model="embed", **adapter)
        sampled = completed(client, "other", temperature=1)
        runner = model.llm._background.engine.runner
        held = [weakref.ref(part) for part in (runner.memory, runner.loaded.model, *runner.loaded.registry.matrices)]
        del runner
        with monkeypatch.context() as patch:
            patch.setattr(residency, "gc", gc)
            model.users -= 1
            wait_for(lambda: not any(part() for part in held) and not client.registry.residency._changing.locked())
        assert loaded(client) == {"embed"}
        assert samples(client.get("/metrics").text, "model_loaded") == {"embed": 1, "other": 0}

        assert completed(client, "other", temperature=1) != sampled
        assert completed(client, "tuned") == tiny.reference_greedy(zoo["tuned"].reference, IDS, 4)
        assert samples(client.get("/metrics").text, "generation_tokens")["other"] == 12
        post(client, "/v1/unload_lora_adapter", lora_name="tuned")
        assert client.get("/v1/models/tuned").status_code == 404


def test_a_model_stays_while_leaving_would_lose_something(served):
    def outlasts_the_encoder():
        post(client, "/v1/embeddings", input="a")
        wait_for(lambda: "embed" not in loaded(client))
        return "chat" in loaded(client)

    with served(CONTROL, chat={"unload_after_idle": 0.01}, embed={"unload_after_idle": 0.05}) as client:
        assert not outlasts_the_encoder()
        assert len(completed(client, "chat", logits_processors=["slow"])) == 4
        for stop, undo in (("/pause", "/resume"), ("/sleep", "/wake_up")):
            post(client, f"{stop}?model=chat")
            assert outlasts_the_encoder()
            post(client, f"{undo}?model=chat")
            assert not outlasts_the_encoder()
        post(client, "/load_weights", model="chat", weights={"model.norm.weight": wire(torch.ones(tiny.WIDTH))})
        assert outlasts_the_encoder()


def test_a_model_makes_room_by_unloading_the_least_recently_used(served, zoo, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 25 << 20)
    shared = CONTROL | {"model": zoo["chat"].path, "load_on_demand": True, "kv_cache_memory_bytes": 10 << 20}
    with served(shared, a={}, b={}, c={}) as client:
        for name in "abac":
            completed(client, name)
        assert loaded(client) == {"a", "c"}
        for name in "ac":
            post(client, f"/pause?model={name}")
        assert "There is no memory for the model 'b'" in refusal(client, COMPLETE, 503, model="b", **GREEDY)


def test_no_request_reaches_the_hub(served, zoo, folder, tmp_path, monkeypatch):
    with hub.serving_files(hub.files_of(folder), tmp_path, monkeypatch) as stand_in:
        chat = {"model": hub.REPOSITORY, "revision": "main", "load_on_demand": True}  # a branch is looked up anew
        with served(CONTROL, chat=chat) as client:
            assert any(path.endswith("model.safetensors") for path in stand_in.requests)
            stand_in.requests.clear()
            assert completed(client, "chat") == tiny.reference_greedy(zoo["chat"].reference, IDS, 4)
            post(client, "/v1/load_lora_adapter", 400, lora_name="a", lora_path="owner/adapter")
            assert stand_in.requests == []
