"""The Ray Data stages and the Ray Serve application, on one local cluster."""

import asyncio
import collections
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
import requests
import torch
import yaml

from spanwise import InvalidInputError, PoolingParams, SamplingParams
from spanwise.geo.options import SceneOptions
from spanwise.ray import application, build_app, chat, embed, generate, ray_session, segment, work
from spanwise.ray.prefixes import PrefixIndex, prefixes
from spanwise.ray.replicas import Replicas
from spanwise.utils import ray_cluster as cluster
from tests.support.cluster import local_cluster
from tests.support.serving import CHAT, COMPLETE, Server, wait_for
from tests.support.tiny import STORY, WIDTH, greedy, random_ids, reference_greedy, reference_scores, script

ray = pytest.importorskip("ray")
pa = pytest.importorskip("pyarrow")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")

EXAMPLES = Path(__file__).parents[2] / "examples" / "cluster"
SMALL = {"dtype": "float32", "kv_cache_memory_bytes": 8 << 20}
KEY = {"Authorization": "Bearer secret"}
SERVED = SMALL | {
    "num_replicas": 2,
    "api_key": "secret",
    "enable_prompt_tokens_details": True,
    "max_body_bytes": 99999,
    "logits_processors": ["slow=faults:slow", "stop=faults:stop"],
}
PROCESSORS = """
import os, pathlib, time
from ray import serve

def slow(path=os.devnull):
    pathlib.Path(path).write_text(str(os.getpid()))
    return lambda ids, logits: time.sleep(0.1) or logits

def stop():
    serve.get_replica_context().servable_object._llm.shutdown()
    return slow()
"""
"""For the replicas, which would be slow to import `serving`."""


def digests(**body):
    return prefixes(json.dumps(body).encode())


def shared(first, second):
    return len(set(first) & set(second))


def test_a_prefix_is_found_in_any_body():
    turns = [{"role": "system", "content": STORY * 5}, {"role": "user", "content": "Why?"}]
    opening = digests(messages=turns, temperature=0)
    assert len(opening) == 3
    assert digests(stream=True, messages=[*turns, {"role": "assistant", "content": STORY * 9}])[:3] == opening
    assert not shared(opening, digests(messages=turns, cache_salt="mine"))
    assert not shared(opening, digests(messages=turns, model="an adapter"))
    assert shared(digests(prompt=random_ids(100)), digests(prompt=random_ids(100) + random_ids(100, 1))) == 2
    huge = digests(prompt=STORY * 10000)
    assert 40 < len(huge) < 60
    assert huge[:2] == digests(prompt=STORY * 4)
    for body in (b"", b"[1]", b"\xff", b'{"prompt": "short"}', b"[" * 9999, b'{"prompt": "\\ud800"}'):
        assert prefixes(body) == []


def test_a_conversation_stays_with_its_replica_and_a_popular_prompt_spreads():
    index, loads, homes = PrefixIndex(), dict.fromkeys("abcdefgh", 0), {}
    talks = [STORY * 4 + f"Question {number}. " * 40 for number in range(80)]
    for talk in talks:
        homes[talk] = index.order_replicas(digests(prompt=talk), loads)[0]
        loads[homes[talk]] += 1
    assert set(loads.values()) == {10}
    loads = dict.fromkeys(loads, 3)
    assert all(index.order_replicas(digests(prompt=talk + "And then?" * 30), loads)[0] == homes[talk] for talk in talks)
    del loads[homes[talks[0]]]
    heir = index.order_replicas(digests(prompt=talks[0]), loads)[0]
    assert index.order_replicas(digests(prompt=talks[0]), loads | {heir: 4})[0] == heir


def test_separate_fronts_start_a_prefix_on_the_same_two_replicas():
    names, prompt = [f"replica {number}" for number in range(20)], digests(prompt=STORY * 3)
    loads = np.random.default_rng(0).integers(8, 12, (30, 20))
    assert len({PrefixIndex().order_replicas(prompt, dict(zip(names, row, strict=True)))[0] for row in loads}) == 2


def test_what_a_replica_reserves(monkeypatch):
    def plan(**options):
        return Replicas.from_options({"model": "any", **options})

    assert (plan().resources, plan().engine_args.device) == ({"num_cpus": 1, "num_gpus": 0}, "cpu")
    assert plan(device="cuda").resources["num_gpus"] == 1
    assert plan(num_gpus=0.5).engine_args.device == "cuda"
    monkeypatch.setenv("SPANWISE_NUM_THREADS", "1")
    for backend, resources, threads in [(None, [6, 2], "6"), ("ray", [0, 0], "3")]:
        split = plan(num_cpus=3, num_gpus=1, tensor_parallel_size=2, distributed_executor_backend=backend)
        split.set_thread_count()
        assert (list(split.resources.values()), os.environ["SPANWISE_NUM_THREADS"]) == (resources, threads)
    assert plan(num_gpus=1, distributed_executor_backend="ray").resources == {"num_cpus": 1, "num_gpus": 1}


def test_a_slow_start_is_tried_again_and_leaves_nothing(monkeypatch):
    nodes, errors = [], [Exception("The current node timed out during startup.")] * 2

    def init(address, _temp_dir, **options):
        nodes.append(subprocess.Popen([sys.executable, "-c", "input()", _temp_dir], stdin=subprocess.PIPE))
        if errors:
            raise errors.pop()

    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr(ray, "init", init)
    with ray_session():
        assert [psutil.pid_exists(node.pid) for node in nodes] == [False, False, True]
        nodes[-1].communicate(b"\n")
    errors += [ValueError("a bad option")]
    with pytest.raises(ValueError, match="a bad option"), ray_session():
        pass
    assert (len(nodes), psutil.pid_exists(nodes[-1].pid)) == (4, False)


def test_a_private_cluster_starts_only_behind_its_guards(monkeypatch):
    """`ray.init` is a stand-in here, so nothing starts."""
    from ray._private import ray_constants
    from ray._private.node import Node

    def guards():
        variables = [os.environ.get(name) for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED")]
        return ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server, variables

    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr(ray, "init", lambda address, **options: seen.append((*guards(), options["include_dashboard"])))
    before, seen = guards(), []
    with ray_session(include_dashboard=True):
        ((is_cluster, start_api_server, variables, has_dashboard),) = seen
    assert (is_cluster, variables, has_dashboard) == (False, ["0", "0"], False)
    assert start_api_server is not before[1]
    assert guards() == before

    monkeypatch.delattr(Node, "start_api_server")  # as a later Ray might
    with pytest.raises(AttributeError), ray_session():
        pass
    assert len(seen) == 1


def test_options_are_read_from_text(monkeypatch):
    monkeypatch.setenv("SPANWISE_API_KEY", "007")
    text = {"model": "135", "num-replicas": "3", "enforce_eager": "true", "hf_overrides": '{"a": 1}'}
    lists = {"served_model_name": "[007, no]", "allowed_media_domains": "example.org", "logits_processors": "a=b:c"}
    replicas, server = application._read(text | lists | {"default_chat_template_kwargs": "{b: 2}"})
    assert server.default_chat_template_kwargs == {"b": 2}
    engine = replicas.engine_args
    assert (engine.model, replicas.num_replicas, engine.enforce_eager, engine.hf_overrides) == (
        "135",
        3,
        True,
        {"a": 1},
    )
    assert (server.api_key, server.served_model_name, server.logits_processors) == (["007"], ["007", "no"], ["a=b:c"])
    assert engine.allowed_media_domains == server.allowed_media_domains == ["example.org"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "model must be a string"),
        ({"num_replicas": 0}, "num_replicas must be an integer from 1"),
        ({"num_cpus": 0.5}, "num_cpus must be an integer"),
        ({"num_gpus": 1, "device": "cpu"}, "does not go with num_gpus=1"),
        ({"num_gpus": 0.5, "tensor_parallel_size": 2}, "whole GPU"),
        ({"replicas": 2}, "no option 'replicas'"),
        ({"port": 9000}, "http_options"),
        ({"hf_overrides": "{"}, "not valid YAML"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(options, message):
    with pytest.raises(InvalidInputError, match=message):
        build_app({"model": "any"} | options)


def test_without_ray_the_error_gives_the_command(monkeypatch):
    monkeypatch.setattr(cluster, "find_spec", lambda name: None)
    for use in (ray_session().__enter__, lambda: build_app({"model": "any"}), lambda: generate(None, "any")):
        with pytest.raises(InvalidInputError, match=re.escape("pip install '.[ray]'")):
            use()


@pytest.fixture
def run_stage(folder, monkeypatch):
    """Runs one batch as a replica would, without the cost of a process."""
    monkeypatch.setenv("SPANWISE_NUM_THREADS", "1")

    def run(job, model=folder, options=SMALL, **columns):
        stage = work.Stage(job, Replicas.from_options({"model": model, **options}))
        return asyncio.run(stage(pa.table(columns))).to_pydict()

    return run


def test_prompts_of_every_kind_and_bad_rows(run_stage, reference, tokenizer):
    ids = tokenizer.encode(STORY)
    rows = reference.get_input_embeddings().weight[ids].tolist()
    good = [{"prompt": STORY}, {"prompt_token_ids": ids}, {"prompt_embeds": rows}]
    bad = [None, {"prompt_token_ids": [9999]}, {"prompt_embeds": [[1.0], [1.0, 2.0]]}, {"prompt": STORY * 99}]
    job, expected = work.Generation("prompt", greedy(5), None, None), reference_greedy(reference, ids, 5)
    result = run_stage(job, prompt=good + bad)
    assert result["generated_token_ids"] == [expected] * 3 + [None] * 4
    assert result["generated_text"][0] == tokenizer.decode(expected)
    assert (result["num_prompt_tokens"][2], result["finish_reason"][2]) == (len(ids), "length")
    assert result["error"][:3] == [None] * 3
    for error, cause in zip(result["error"][3:], ["is null", "vocabulary", "ValueError", "too long"], strict=True):
        assert cause in error
    assert run_stage(job, prompt=[rows])["generated_token_ids"] == [expected]


def test_functions_of_the_row_fail_that_row_alone(run_stage, reference):
    def params(row):
        return greedy(6 // row["n"], prompt_logprobs=0, logits_processors=[script([7] * 3)])

    def second_score(result):
        return object() if len(result.prompt_token_ids) == 7 else result.prompt_logprobs[1][6].logprob

    result = run_stage(work.Generation(lambda row: [5, *[6] * row["n"]], params, None, second_score), n=[2, 0, 1, 6])
    assert result["generated_token_ids"] == [[7] * 3, None, None, None]
    assert result["extracted"][0] == pytest.approx(reference_scores(reference, [5, 6])[1], abs=1e-4)
    for error, cause in zip(result["error"][1:], ["ZeroDivisionError", "IndexError", "Arrow"], strict=True):
        assert cause in error


def test_conversations(run_stage, reference, tokenizer):
    template = "{% for m in messages %}{{ m.content }}{% if 'name' in m %} by {{ m.name }}{% endif %}{% endfor %}"
    talks = [[{"role": "user", "content": "a", "name": "b"}], [{"role": "user", "content": "c"}], []]
    job = work.Generation("messages", greedy(4), None, None, {})
    result = run_stage(job, options=SMALL | {"chat_template": template}, messages=talks)
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in ("a by b", "c")]
    assert result["generated_token_ids"] == [*(reference_greedy(reference, ids, 4) for ids in prompts), None]
    assert "messages is empty" in result["error"][2]


def test_embeddings(run_stage, reference):
    result = run_stage(work.Embedding("ids", PoolingParams(), None), ids=[random_ids(9), []])
    last = reference.model(torch.tensor([random_ids(9)])).last_hidden_state[0, -1]
    assert result["embedding"] == [pytest.approx((last / last.norm()).tolist(), abs=1e-5), None]
    assert len(result["embedding"][0]) == WIDTH


def test_scenes(run_stage, tmp_path):
    rasterio = pytest.importorskip("rasterio")
    from tests.support.scenes import PRITHVI, expected_chances, reflectances, write_scene

    values, gaps = reflectances(70, 100), np.zeros((70, 100), bool)
    scenes = [write_scene(tmp_path / "scene.tif", values, gaps, nodata=0), tmp_path / "missing.tif"]
    paths = {"scene": "scene", "mask": lambda row: row["scene"] + ".mask", "probabilities": "chances"}
    job = work.Segmentation(paths, SceneOptions(tile=64))
    result = run_stage(job, PRITHVI, {}, scene=list(map(str, scenes)), chances=[f"{path}.chances" for path in scenes])
    assert "in 4 tiles" in result["decisions"][0]
    assert "missing.tif" in result["error"][1]
    assert sorted(os.listdir(tmp_path)) == ["scene.tif", "scene.tif.chances", "scene.tif.mask"]
    with rasterio.open(tmp_path / "scene.tif.chances") as file:
        assert np.allclose(file.read(), expected_chances(values, gaps, 64), atol=1e-4)


def where_it_ran(result):
    """Sent to the replicas by value, since they cannot import this file."""
    return {
        "node": ray.get_runtime_context().get_node_id(),
        "process": os.getpid(),
        "threads": os.environ["SPANWISE_NUM_THREADS"],
        "began": result.metrics.first_scheduled_time,
        "ended": result.metrics.finished_time,
    }


def by_value(function):
    return type(function)(function.__code__, {"ray": ray, "os": os, "__name__": "__main__"})


def generate_everywhere(folder, reference, tmp_path, **options):
    """One file, which must be spread over the replicas. Gives where and when each row ran."""
    import pyarrow.parquet

    prompts = [random_ids(5, seed % 2) for seed in range(47)] + [[-1]]
    pyarrow.parquet.write_table(pa.table({"number": range(48), "prompt": prompts}), tmp_path / "in.parquet")
    dataset = ray.data.read_parquet(tmp_path / "in.parquet")
    dataset.context.wait_for_min_actors_s = 300
    options = {"batch_size": 4, "max_num_seqs": 16, **SMALL, **options}
    rows = generate(dataset, folder, greedy(40), extract=by_value(where_it_ran), **options).take_all()
    *good, bad = rows = sorted(rows, key=lambda row: row["number"])
    assert [row["prompt"] for row in rows] == prompts
    expected = [reference_greedy(reference, ids, 40) for ids in prompts[:2]]
    assert [row["generated_token_ids"] for row in good] == [expected[number % 2] for number in range(47)]
    assert {row["error"] for row in good} == {None}
    assert "token ids" in bad["error"]
    return [row["extracted"] for row in good]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def by_replica(server, name):
    reply = requests.get(server.url + "/metrics", headers=KEY)
    assert reply.status_code == 200
    found = re.findall(rf'^vllm:{name}{{.*replica="(\w+)"}} (\S+)', reply.text, re.MULTILINE)
    return {replica: float(value) for replica, value in found}


def check_affinity(server):
    for question in range(3):
        for document in range(6):
            prompt = random_ids(96, document) + [3 + question] * 5
            usage = server.post(COMPLETE, headers=KEY, prompt=prompt, max_tokens=1)["usage"]
            assert not question or usage["prompt_tokens_details"]["cached_tokens"] >= 96


@contextlib.contextmanager
def cluster_with_processors(folder, **size):
    (folder / "faults.py").write_text(PROCESSORS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        with local_cluster(**size):
            yield
            processes = psutil.Process().children(recursive=True)
    assert not psutil.wait_procs(processes, timeout=30)[1]


@pytest.fixture(scope="class")
def one_cluster(tmp_path_factory):
    with cluster_with_processors(tmp_path_factory.mktemp("code")):
        yield


@pytest.fixture(scope="class")
def two_nodes(tmp_path_factory):
    with cluster_with_processors(tmp_path_factory.mktemp("code"), nodes=2, cpus=1):
        yield


@pytest.fixture(scope="class")
def server(one_cluster, folder):
    """The cluster's end is its end too."""
    from ray import serve

    serve.start(http_options={"host": "127.0.0.1", "port": (port := free_port())})
    serve.run(build_app({"model": folder, **SERVED}), route_prefix="/llm")
    return Server(f"http://127.0.0.1:{port}/llm", None, None)


@pytest.mark.usefixtures("one_cluster")
class TestOnACluster:
    def test_it_is_on_loopback_and_outlives_an_inner_session(self):
        with ray_session() as inner:
            assert [node["NodeManagerAddress"] for node in inner.nodes()] == ["127.0.0.1"]
        assert ray.is_initialized()
        processes = psutil.Process().children(recursive=True)
        listeners = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
        assert {address.removeprefix("::ffff:") for address in listeners} == {"127.0.0.1"}
        assert not any("dashboard.py" in " ".join(p.cmdline()) for p in processes)  # it asks metadata addresses

    @pytest.mark.slow
    def test_a_stage_refuses_what_would_fail_every_row(self):
        dataset = ray.data.from_arrow(pa.table({"prompt": ["a"], "embedding": [1]}))
        for call, message in [
            (lambda: generate(["a"], "any"), "is a list, not a Ray Dataset"),
            (lambda: chat(dataset, "any"), "no column 'messages'"),
            (lambda: segment(dataset, "any", scene="prompt", tile=64), "no column 'mask'"),
            (lambda: embed(dataset, "any"), "has a column 'embedding'"),
            (lambda: generate(dataset, "any", SamplingParams(n=2)), "pass extract"),
            (lambda: generate(dataset, "any", {"max_tokens": 2}), "must be a SamplingParams"),
        ]:
            with pytest.raises(InvalidInputError, match=message):
                call()

    @pytest.mark.slow
    def test_a_replica_runs_several_batches_at_once(self, folder, reference, tmp_path):
        places = generate_everywhere(folder, reference, tmp_path, num_cpus=2)  # none is left to read the file
        assert {place["threads"] for place in places} == {"2"}
        assert max(sum(other["began"] <= one["ended"] <= other["ended"] for other in places) for one in places) > 4

    @pytest.mark.slow
    def test_the_api_answers_as_one_server_does(self, server, reference, tokenizer):
        client, ids = server.client("secret"), random_ids(12)
        request = {"model": "", "prompt": ids, "max_tokens": 6, "temperature": 0, "extra_body": {"ignore_eos": True}}
        expected = tokenizer.decode(reference_greedy(reference, ids, 6))
        assert client.completions.create(**request).choices[0].text == expected
        assert "".join(c.choices[0].text for c in client.completions.create(**request, stream=True)) == expected
        assert server.post(CHAT, headers=KEY, messages=[{"role": "user", "content": "Hi"}], max_tokens=2)["choices"]
        assert len(client.models.list().data) == 1
        statuses = [requests.get(server.url + path).status_code for path in ("/health", "/docs", "/metrics")]
        assert statuses == [200, 200, 401]
        assert server.send(COMPLETE, prompt="a").status_code == 401
        assert server.send(COMPLETE, KEY, prompt=[-1]).json()["error"]["code"] == 400
        chunked = requests.post(
            server.url + COMPLETE, iter([b" " * 60000] * 2), headers=KEY | {"Content-Type": "application/json"}
        )
        assert "--max-body-bytes" in chunked.json()["error"]["message"]

    @pytest.mark.slow
    def test_requests_that_share_a_prefix_share_a_cache(self, server):
        check_affinity(server)

    @pytest.mark.slow
    def test_a_popular_prefix_spreads_and_clients_that_leave_stop_their_work(self, server):
        body = {"prompt": random_ids(96), "max_tokens": 600, "ignore_eos": True, "logits_processors": ["slow"]}
        clients = [socket.create_connection(("127.0.0.1", int(re.search(r":(\d+)", server.url)[1]))) for _ in range(12)]
        for number, client in enumerate(clients):
            data = json.dumps(body | {"stream": number % 2 == 0})
            fields = KEY | {"Host": "a", "Content-Type": "application/json", "Content-Length": len(data)}
            head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
            client.sendall(f"POST /llm{COMPLETE} HTTP/1.1\r\n{head}\r\n{data}".encode())
        wait_for(lambda: sum(by_replica(server, "num_requests_running").values()) == 12)
        assert min(by_replica(server, "num_requests_running").values()) >= 2
        for client in clients:
            client.close()
        wait_for(lambda: not any(by_replica(server, "num_requests_running").values()), 30)

    @pytest.mark.slow
    def test_it_survives_the_death_of_a_replica(self, server, tmp_path):
        def start(name, **fields):
            extra = {"ignore_eos": True, "logits_processors": [{"name": "slow", "args": [str(tmp_path / name)]}]}
            return server.client("secret").completions.create(model="", prompt=STORY * 3, extra_body=extra, **fields)

        stream = start("stream", max_tokens=500, stream=True)
        next(stream)
        process = (tmp_path / "stream").read_text()
        with ThreadPoolExecutor() as pool:
            whole = pool.submit(start, "whole", max_tokens=10)
            wait_for(lambda: (tmp_path / "whole").exists() and (tmp_path / "whole").read_text() == process)
            psutil.Process(int(process)).kill()
            with pytest.raises(openai.APIError, match="No replica could finish"):
                collections.deque(stream)
            assert whole.result().usage.completion_tokens == 10
        assert (tmp_path / "whole").read_text() != process
        assert requests.get(server.url + "/health").status_code == 200


@pytest.mark.slow
@pytest.mark.usefixtures("two_nodes")
class TestOnTwoNodes:
    def test_one_file_is_shared_by_both(self, folder, reference, tmp_path):
        places = generate_everywhere(folder, reference, tmp_path, num_replicas=2)
        assert len({place["node"] for place in places}) == 2

    def test_a_config_file_is_served_and_a_stopped_engine_is_replaced(self, folder, tmp_path):
        config = yaml.safe_load((EXAMPLES / "serve.yaml").read_text())
        config["proxy_location"] = "HeadOnly"  # the nodes have one address between them
        config["http_options"]["port"] = port = free_port()
        config["applications"][0]["args"] |= {"model": str(folder), **SERVED}
        (tmp_path / "serve.yaml").write_text(yaml.dump(config))
        command = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "run", tmp_path / "serve.yaml"]
        subprocess.run([*command, "--non-blocking", "--address", ray.get_runtime_context().gcs_address], check=True)
        server = Server(f"http://127.0.0.1:{port}", None, None)
        wait_for(lambda: requests.get(server.url + "/health").ok, 300)
        wait_for(lambda: len(by_replica(server, "num_requests_running")) == 2, 300)
        check_affinity(server)

        before = by_replica(server, "num_requests_running").keys()
        assert server.send(COMPLETE, KEY, prompt=STORY * 3, logits_processors=["stop"]).status_code == 503
        assert server.post(COMPLETE, headers=KEY, prompt=STORY * 3, max_tokens=1)["choices"]
        wait_for(lambda: len(by_replica(server, "num_requests_running").keys() - before) == 1, 300)


@pytest.mark.slow
@pytest.mark.usefixtures("two_nodes")
class TestRanksOnTwoNodes:
    """It has a cluster of its own, since the ranks' cores stay reserved after the stage, as docs/ray.md warns."""

    def test_a_replica_has_a_rank_on_each(self, folder, reference, tmp_path):
        generate_everywhere(folder, reference, tmp_path, tensor_parallel_size=2, distributed_executor_backend="ray")


@pytest.mark.slow
def test_the_example_runs():
    command, private = [sys.executable, EXAMPLES / "answer_rows.py"], os.environ | {"RAY_ADDRESS": "local"}
    assert "Paris" in subprocess.run(command, env=private, stdout=subprocess.PIPE, text=True, check=True).stdout
