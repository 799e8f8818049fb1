"""Tensor parallelism: the arithmetic of every family on threads, and the rest over real processes."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors.torch import save_file

from spanwise import AsyncLLM, EngineArgs
from spanwise.core.errors import EngineStoppedError
from spanwise.kernels.dtypes import BFLOAT16
from spanwise.loading.checkpoint import Checkpoint
from spanwise.loading.hub import ModelFiles
from spanwise.runner.distributed import exchange, group, worker
from spanwise.utils import machine
from tests.loading.test_quantisation import save_quantised
from tests.models.test_families import FAMILIES
from tests.models.test_vision import GLM, asking, assert_published
from tests.support import families, serving, tiny
from tests.support.adapters import save_adapter
from tests.support.cluster import local_cluster
from tests.support.tiny import (
    greedy,
    load,
    prompt_scores,
    random_ids,
    reference_greedy,
    reference_scores,
    run,
    seeded,
    tokens,
    trace,
)

IDS = random_ids(40)
pytestmark = pytest.mark.skipif(machine.core_count() < 2, reason="two ranks need two cores")


def ranks_of(pid=None):
    children = psutil.Process(pid).children(recursive=True)
    living = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [
        child
        for child in living
        if any(name in " ".join(child.cmdline()) for name in ("distributed.processes", "RayWorker"))
    ]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_gone(processes):
    assert len(processes) == 2
    serving.wait_for(lambda: not any(map(is_alive, processes)), 10)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("family", "size"), [*((family, 2) for family in FAMILIES), ("qwen2", 6), ("gpt2", 3)])
def test_every_family_is_split(tmp_path, on_threads, family, size):
    model = families.save(tmp_path, family, **FAMILIES[family])
    families.assert_int8_stays_close(tmp_path, model, tensor_parallel_size=size)
    with families.start(tmp_path, tensor_parallel_size=size) as llm:
        families.assert_equals_reference(llm, model)
        targets = ["q_proj", "v_proj", "o_proj"] if "num_local_experts" in FAMILIES[family] else "all-linear"
        families.assert_takes_an_adapter(llm, model, tmp_path, targets)


def test_stacked_experts_are_split(tmp_path, on_threads):
    model = families.save(tmp_path, "mixtral", original_format=False, **FAMILIES["mixtral"])
    families.assert_equals_reference(families.start(tmp_path, tensor_parallel_size=2), model)


def test_beams_and_a_draft_model_give_what_one_process_does(folder, on_threads):
    speculation = {"model": str(folder), "num_speculative_tokens": 3}
    whole, split = load(folder), load(folder, tensor_parallel_size=2, speculative_config=speculation)
    for params in (greedy(20), greedy(20, use_beam_search=True, best_of=3)):
        assert tokens(run(split, IDS, params)) == tokens(run(whole, IDS, params))


def test_every_rank_keeps_gemmas_wide_cache(tmp_path, on_threads):
    families.save(tmp_path, "gemma3_text", **FAMILIES["gemma3_text"])
    whole, split = (families.start(tmp_path, dtype="auto", tensor_parallel_size=n)._engine.runner for n in (1, 2))
    caches = [whole.memory, *(own._cache for own in split._workers._launcher.ranks)]
    assert {cache.layers[0].memory.array.dtype for cache in caches} == {BFLOAT16}


def test_a_caller_needs_no_gpu_for_its_ranks_to_have_them(folder, on_threads, monkeypatch):
    asked, load_here = [], worker.Worker.load
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def load_elsewhere(self, args, meeting):
        asked.append(args.device)
        return load_here(self, replace(args, device="cpu"), meeting)

    monkeypatch.setattr(worker.Worker, "load", load_elsewhere)
    with load(folder, device="cuda", tensor_parallel_size=2, distributed_executor_backend="ray") as llm:
        assert len(tokens(run(llm, IDS, greedy(2)))) == 2
    assert asked == ["cuda"] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="it counts what Linux says was read")
def test_a_rank_reads_only_its_rows(tmp_path):
    size, process = 64 << 20, psutil.Process()
    save_file({"w": torch.arange(size // 4, dtype=torch.float32).view(-1, 1024)}, tmp_path / "model.safetensors")
    checkpoint = Checkpoint(ModelFiles(str(tmp_path), None, None, None), "auto")

    def taken():
        return process.io_counters().read_chars + process.memory_info().rss

    before, share = taken(), checkpoint.find("w", (size // 4096, 1024)).rows(slice(4096, 8192)).read()
    assert (share.min(), share.max()) == (1 << 22, (2 << 22) - 1)
    assert taken() - before < size / 2
    del share
    assert not any(str(tmp_path) in region.path for region in process.memory_maps())


def test_two_ranks_equal_the_reference_and_themselves(tmp_path):
    model = tiny.save_model(tmp_path, num_key_value_heads=1, attention_bias=True, mlp_bias=True, intermediate_size=101)
    adapter, tuned = save_adapter(model, tmp_path / "lora")
    callers = set()

    def processor(output_ids, logits):
        callers.add(os.getpid())
        return logits

    with load(tmp_path, skip_tokenizer_init=True, tensor_parallel_size=2, max_num_batched_tokens=23) as llm:
        params = greedy(5, prompt_logprobs=0, logits_processors=[processor])
        for request, own in [(adapter, tuned), (None, model), (adapter, tuned)]:
            result = run(llm, IDS, params, lora_request=request)
            assert prompt_scores(result) == pytest.approx(reference_scores(own, IDS), abs=3e-4)
            assert tokens(result) == reference_greedy(own, IDS, 5)

        prompts = [IDS[:21], llm.embed_tokens(IDS[3:]), IDS[9:]]
        forked = seeded(6, n=2, logprobs=1, hidden_states="all", hidden_layers=[1, -1])
        together = llm.generate(prompts, forked, use_tqdm=False)
        assert list(map(trace, together)) == [trace(run(llm, prompt, forked)) for prompt in prompts]
        whole = run(load(tmp_path, skip_tokenizer_init=True), prompts[0], forked)
        assert [output.token_ids for output in together[0].outputs] == [output.token_ids for output in whole.outputs]
        assert not any(layer.mlp._up.is_packed for layer, _ in llm._engine.runner.loaded.model.layers)
        ranks = ranks_of()
    assert callers == {os.getpid()}
    assert_gone(ranks)


def test_a_quantised_checkpoint_is_split_and_an_interrupt_ends_the_ranks(tmp_path, monkeypatch):
    model = save_quantised(tmp_path, "gptq-reordered")
    llm = load(tmp_path, skip_tokenizer_init=True, tensor_parallel_size=2, enforce_eager=True)
    result, ranks = run(llm, IDS, greedy(1, prompt_logprobs=0)), ranks_of()
    assert prompt_scores(result) == pytest.approx(reference_scores(model, IDS), abs=5e-4)
    monkeypatch.setattr("spanwise.runner.distributed.processes.wait", lambda links: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run(llm, IDS[1:], greedy())
    assert_gone(ranks)
    with pytest.raises(EngineStoppedError, match="KeyboardInterrupt"):
        run(llm, IDS[2:], greedy())


@pytest.mark.slow
def test_ray_ranks_on_two_nodes_read_an_image_and_report_a_death():
    with local_cluster(nodes=2, cpus=1), load(GLM, tensor_parallel_size=2, distributed_executor_backend="ray") as llm:
        assert_published(run(llm, asking(), greedy(12, logprobs=0)))
        ranks = ranks_of()
        assert len({rank.ppid() for rank in ranks}) == 2
        ranks[1].kill()
        with pytest.raises(EngineStoppedError, match="died"):
            run(llm, "a", greedy())
        assert_gone(ranks)


def test_a_dead_rank_fails_open_requests_and_the_health_check(folder):
    with serving.serve(folder, "-tp", "2", *serving.PROCESSORS) as server:
        reply = server.send(
            serving.COMPLETE, prompt="a", max_tokens=600, ignore_eos=True, logits_processors=["slow"], stream=True
        )
        lines, ranks = reply.iter_lines(), ranks_of(server.process.pid)
        next(lines)
        ranks[1].kill()
        assert b"was killed by SIGKILL" in b"".join(lines)
        serving.wait_for(lambda: serving.requests.get(server.url + "/health").status_code == 503, 10)
        assert "was killed by SIGKILL" in server.send(serving.COMPLETE, prompt="a").json()["error"]["message"]
        assert_gone(ranks)


def test_a_suspended_rank_ends_its_requests(folder, monkeypatch):
    monkeypatch.setattr("spanwise.runner.distributed.processes.SECONDS_TO_STALL", 0.5)
    llm, ranks = load(folder, tensor_parallel_size=2), ranks_of()
    ranks[0].suspend()
    with pytest.raises(EngineStoppedError, match="suspended"):
        run(llm, IDS, greedy())
    assert_gone(ranks)


def test_an_idle_engine_notices_a_death(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    llm = AsyncLLM(EngineArgs(folder.name, tensor_parallel_size=2, kv_cache_memory_bytes=8 << 20))
    (ranks := ranks_of())[0].kill()
    serving.wait_for(lambda: not llm.is_running)
    with pytest.raises(EngineStoppedError, match=r"Rank \d was killed"):
        asyncio.run(llm.check_health())
    assert_gone(ranks)
    llm.close()


@pytest.mark.slow
def test_an_interrupted_server_leaves_no_rank(folder):
    with serving.serve(folder, "-tp", "2") as server:
        ranks = ranks_of(server.process.pid)
        server.process.send_signal(signal.SIGINT)
        server.process.wait(60)
    assert_gone(ranks)


@pytest.mark.slow
def test_ranks_do_not_outlive_a_killed_caller(folder):
    script = f"import spanwise; llm = spanwise.LLM({str(folder)!r}, tensor_parallel_size=2); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        ranks = ranks_of(caller.pid)
        caller.kill()
    assert_gone(ranks)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mp", "ray"])
@pytest.mark.parametrize("ending", ["interrupt", "exit"])
def test_a_script_that_never_closes_leaves_no_process(folder, backend, ending):
    """Its model is loaded by a thread that then ends, as a web framework's may."""
    script = f"""
import signal, sys, spanwise
from concurrent.futures import ThreadPoolExecutor
signal.signal(signal.SIGINT, signal.default_int_handler)
with ThreadPoolExecutor() as pool:
    llm = pool.submit(spanwise.LLM, {str(folder)!r}, tensor_parallel_size=2, distributed_executor_backend={backend!r})
llm.result().generate("a")
print("ready", flush=True)
while sys.stdin.readline():
    llm.result().generate(["a"] * 999, spanwise.SamplingParams(max_tokens=600, ignore_eos=True))
"""
    options = {"env": os.environ | {"RAY_ADDRESS": "local"}, "start_new_session": True, "text": True}
    options |= dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], **options) as caller:
        assert "ready\n" in caller.stdout
        processes = psutil.Process(caller.pid).children(recursive=True)
        if ending == "interrupt":
            print(file=caller.stdin, flush=True)
            working = ranks_of(caller.pid)[0]
            idle = working.cpu_times().user
            serving.wait_for(lambda: working.cpu_times().user > idle + 0.5)
            os.killpg(caller.pid, signal.SIGINT)
        caller.stdin.close()
        assert caller.wait(120) == (-signal.SIGINT if ending == "interrupt" else 0)
    serving.wait_for(lambda: not any(map(is_alive, processes)), 30)


def test_sizes_that_cannot_work_are_refused_with_those_that_can(folder, monkeypatch):
    with pytest.raises(ValueError, match=r"6 query heads and 2 KV heads: use one of \[1, 2, 6\]"):
        load(folder, tensor_parallel_size=3)
    monkeypatch.setattr(machine, "core_count", lambda: 4)
    with pytest.raises(ValueError, match=r"cores available \(4\): use one of \[1, 2\]"):
        load(folder, tensor_parallel_size=6)


SUMS = """
import sys, torch
from datetime import timedelta
from spanwise.runner.distributed.exchange import SCATTER_BYTES, all_reduce
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", timedelta(minutes=2), 3, rank)
parts = torch.randn(3, SCATTER_BYTES // 12 + 1, 3, generator=torch.Generator().manual_seed(0))
for rows in (1, len(parts[0])):
    all_reduce(sums := parts[rank, :rows].clone(), 3)
    print(torch.equal(sums, (parts[0] + parts[1] + parts[2])[:rows]), flush=True)
sys.stdin.read()
"""


def test_sums_are_added_in_rank_order_whatever_their_size(tmp_path):
    """The ranks are killed, as the engine's are: Gloo's threads can abort an interpreter that exits by itself."""
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with contextlib.ExitStack() as stack:
        ranks = []
        for at in range(3):
            command = [sys.executable, "-c", SUMS, str(at), tmp_path / "store"]
            process = subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert [rank.stdout.readline() for rank in ranks * 2] == ["True\n"] * 6


@pytest.mark.parametrize("can_open", [True, False])
def test_rows_that_are_shared_with_the_ranks_are_not_sent(folder, on_threads, monkeypatch, caplog, can_open):
    """Threads stand in for processes that map the same memory of a GPU."""

    def results():
        with load(folder, tensor_parallel_size=2) as llm:
            result = run(llm, IDS, greedy(3, logprobs=1, hidden_states="all", hidden_layers=[1, -1]))
        return trace(result), result.outputs[0].hidden_states.tolist()

    def rebuild(memory):
        if not can_open:
            raise RuntimeError("CUDA error: invalid resource handle")
        return memory

    expected, sent, run_pass = results(), set(), worker.Worker.run
    monkeypatch.setattr(group, "_can_share", lambda *_: True)
    monkeypatch.setattr(exchange, "reduce_tensor", lambda memory: (rebuild, (memory,)))
    monkeypatch.setattr(
        worker.Worker, "run", lambda self, work: sent.add(type(work.embeddings)) or run_pass(self, work)
    )
    assert results() == expected
    assert (sent == {tuple}) == can_open == ("through the host" not in caplog.text)
