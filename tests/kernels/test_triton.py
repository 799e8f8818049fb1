"""Runs the Triton kernels' cases, interpreted or on a GPU, and compiles the kernels for GPUs that are not here."""

import ast
import json
import os
import runpy
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from spanwise import kernels

pytest.importorskip("triton")

HERE = Path(__file__).parent
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}  # sm_86 and sm_89 run what sm_80 does, with less room than it has


def python(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "SPANWISE_KERNELS"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


def run_cases(**variables):
    python("-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", HERE / "triton_cases.py", **variables)


def launched_kernels():
    trees = (ast.parse(path.read_text()) for path in Path(kernels.__file__).with_name("triton").glob("*.py"))
    calls = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {call.args[0].id for call in calls if getattr(call.func, "id", None) == "launch"}


def test_kernels_and_models_in_the_interpreter():
    run_cases(TRITON_INTERPRET="1")


@pytest.mark.gpu
def test_kernels_and_models_on_a_gpu():
    run_cases()


@pytest.mark.parametrize("selection", ["representative", pytest.param("all", marks=pytest.mark.slow)])
def test_every_kernel_compiles_for_sm_80_and_sm_90(selection):
    variants = list(map(json.loads, python(HERE / "triton_compiling.py", selection, *SHARED_BYTES).splitlines()))
    for architecture, limit in SHARED_BYTES.items():
        own = [variant for variant in variants if variant["sm"] == architecture]
        assert {variant["kernel"] for variant in own if variant["binary"]} == launched_kernels()
        assert [variant for variant in own if variant["shared"] > limit] == []

    # A row gets the same bits in every tile only if all of them sum with one instruction, in one order.
    ways = defaultdict(set)
    for variant in variants:
        if variant["kernel"] in ("_linear", "_grouped_matmul"):
            ways[variant["case"], variant["sm"]].add((*variant["sums"], *variant["order"]))
    assert ways
    assert {case: own for case, own in ways.items() if len(own) > 1} == {}


def test_the_benchmark_runs(capsys, monkeypatch):
    monkeypatch.setenv("SPANWISE_BATCH_INVARIANT", "1")  # so that it is put back
    sizes = "--model tiny --device cpu --bandwidth 10 --batches 1 2 --context 4 --tokens 4 --prefill 8 --rounds 1"
    monkeypatch.setattr(sys, "argv", ["gpu.py", *sizes.split()])
    benchmark = runpy.run_path(str(HERE.parents[1] / "benchmarks/gpu.py"), run_name="__main__")
    labels = [line[:24].strip() for line in capsys.readouterr().out.splitlines()[2:]]
    assert labels == ["decode, batch 1", "decode, batch 2", "prefill, 8 tokens"]
    embeddings, norms = 128256 * 4096, 65 * 4096
    assert benchmark["step_bytes"]("8b", None, 0) == 2 * (8_030_261_248 - embeddings - norms)  # Llama 3's count
