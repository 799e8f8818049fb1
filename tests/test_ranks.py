"""Tensor parallelism, over real processes."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import serving
import tiny
from adapters import save_adapter
from cluster import local_cluster
from test_quantisation import save_quantised
from test_vision import GLM, asking, assert_published
from tiny import greedy, load, prompt_scores, random_ids, reference_greedy, reference_scores, run, seeded, tokens, trace

from spanwise.core import machine
from spanwise.core.errors import EngineStoppedError

IDS = random_ids(40)
pytestmark = pytest.mark.skipif(machine.core_count() < 2, reason="two ranks need two cores")


def ranks_of(pid=None):
    children = psutil.Process(pid).children(recursive=True)
    living = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [
        child for child in living if any(name in " ".join(child.cmdline()) for name in ("ranks.processes", "RayRank"))
    ]


def assert_gone(processes):
    assert len(processes) == 2
    serving.wait_for(lambda: all(not own.is_running() or own.status() == psutil.STATUS_ZOMBIE for own in processes), 10)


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
        assert not any("matrix" in vars(layer.mlp._up) for layer in llm._engine.runner._model.layers)
        ranks = ranks_of()
    assert callers == {os.getpid()}
    assert_gone(ranks)


def test_a_quantised_checkpoint_is_split_and_an_interrupt_ends_the_ranks(tmp_path, monkeypatch):
    model = save_quantised(tmp_path, "gptq-reordered")
    llm = load(tmp_path, skip_tokenizer_init=True, tensor_parallel_size=2, enforce_eager=True)
    result, ranks = run(llm, IDS, greedy(1, prompt_logprobs=0)), ranks_of()
    assert prompt_scores(result) == pytest.approx(reference_scores(model, IDS), abs=5e-4)
    monkeypatch.setattr("spanwise.runner.ranks.processes.wait", lambda links: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run(llm, IDS[1:], greedy())
    assert_gone(ranks)
    with pytest.raises(EngineStoppedError, match="KeyboardInterrupt"):
        run(llm, IDS[2:], greedy())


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
        killed = time.monotonic()
        assert b"was killed by SIGKILL" in b"".join(lines)
        assert time.monotonic() - killed < 10
        serving.wait_for(lambda: serving.requests.get(server.url + "/health").status_code == 503, 10)
        assert_gone(ranks)


@pytest.mark.slow
def test_ranks_do_not_outlive_a_killed_caller(folder):
    script = f"import spanwise; llm = spanwise.LLM({str(folder)!r}, tensor_parallel_size=2); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        ranks = ranks_of(caller.pid)
        caller.kill()
    assert_gone(ranks)


def test_sizes_that_cannot_work_are_refused_with_those_that_can(folder, monkeypatch):
    with pytest.raises(ValueError, match=r"6 query heads and 2 KV heads: use one of \[1, 2, 6\]"):
        load(folder, tensor_parallel_size=3)
    monkeypatch.setattr(machine, "core_count", lambda: 4)
    with pytest.raises(ValueError, match=r"cores at hand \(4\): use one of \[1, 2\]"):
        load(folder, tensor_parallel_size=6)
