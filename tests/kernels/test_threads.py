"""The kernels' thread pool. Each case has a process of its own, since a fault would hang it."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.native

OPENING = """
import contextlib, os, signal, sys, threading, time
import psutil, torch
from spanwise import LLM, SamplingParams
from spanwise.kernels.formats.lazy_tensor import LazyTensor

llm = LLM(sys.argv[1], model_impl=sys.argv[2], kv_cache_memory_bytes=8 << 20)
kernels = llm._engine.runner.loaded.kernels

def say(llm=llm):
    llm.reset_prefix_cache()
    params = SamplingParams(seed=0, max_tokens=4, n=3, logprobs=1)
    return [output.logprobs for output in llm.generate([list(range(3, 300))], params, use_tqdm=False)[0].outputs]

def helpers():
    found = []
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # a thread that was joined may end only now
            found += [int(task)] * (open(f"/proc/self/task/{task}/comm").read() == "spanwise-kernel\\n")
    return found

def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline

expected = say()
"""


def check(folder, script, model_impl="auto", threads=3):
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-c", OPENING + textwrap.dedent(script), folder, model_impl]
    variables["SPANWISE_NUM_THREADS"] = str(threads)
    subprocess.run(command, env=variables, check=True, timeout=200, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_a_forked_child_generates_and_so_does_its_parent(folder, model_impl):
    script = """
        torch.set_num_threads(2)
        torch.ones(999, 999).exp() @ torch.ones(999, 999)  # PyTorch's own threads have started too
        if not os.fork():
            signal.alarm(60)
            os._exit(say() != expected or (torch.ones(999, 999) @ torch.ones(999, 999)).max().item() != 999)
        assert os.wait()[1] == 0
        assert say() == expected
    """
    check(folder, script, model_impl)


def test_helpers_sleep_are_shared_and_stand_down_when_they_lack_cores(folder):
    script = """
        assert len(helpers()) == 2
        wait_for(lambda: all(psutil.Process(helper).status() == "sleeping" for helper in helpers()))

        other, results, before = LLM(sys.argv[1], kv_cache_memory_bytes=8 << 20), [], torch.get_num_threads()
        repeat = lambda own: results.extend([say(own) for _ in range(9)])
        callers = [threading.Thread(target=repeat, args=[own]) for own in (llm, other)]
        [caller.start() for caller in callers], [caller.join() for caller in callers]
        assert results == [expected] * 18 and len(helpers()) == 2 and torch.get_num_threads() == before

        cores = os.sched_getaffinity(0)
        for thread in (0, *helpers()):
            os.sched_setaffinity(thread, {min(cores)})
        matrix = kernels.pack([LazyTensor.of(torch.randn(1024, 1024).numpy())])
        rows = kernels.upload(torch.ones(512, 1024))
        wait_for(lambda: len(kernels.linear(rows, matrix)) and kernels._library.usable_threads(3) == 1)
        assert say() == expected
        wait_for(lambda: say() and kernels._library.usable_threads(3) > 1)  # they are tried again
    """
    check(folder, script)
