"""Runs the Triton kernels' cases in the interpreter, and compiles the kernels for GPUs that are not here."""

import ast
import json
import os
import re
import runpy
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from spanwise import kernels

pytest.importorskip("triton")

HERE = Path(__file__).parent
# sm_86 and sm_89 run what sm_80 does, with less room than it has.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10}


def python(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "SPANWISE_KERNELS"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


def launched_kernels():
    trees = (ast.parse(path.read_text()) for path in Path(kernels.__file__).with_name("triton").glob("*.py"))
    calls = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {call.args[0].id for call in calls if getattr(call.func, "id", None) == "launch"}


def most_spilled(selection, case):
    """In bytes a thread. docs/gpu.md lists the variants that do spill."""
    if selection == "representative" or re.fullmatch(r"attention \d+ torch.b?float16 exact=0", case):
        return 0
    return 512 if case == "attention 71/1" else 128


def test_kernels_and_models_in_the_interpreter():
    python(
        "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", HERE / "triton_cases.py", TRITON_INTERPRET="1"
    )


@pytest.mark.parametrize("selection", ["representative", pytest.param("all", marks=pytest.mark.slow)])
def test_every_kernel_compiles_and_fits(selection):
    variants = list(map(json.loads, python(HERE / "triton_compiling.py", selection, *SHARED_BYTES).splitlines()))
    for architecture, limit in SHARED_BYTES.items():
        own = [variant for variant in variants if variant["sm"] == architecture]
        assert {variant["kernel"] for variant in own} == launched_kernels()
        assert [variant for variant in own if variant["shared"] > limit] == []
        # The sine's reduction of huge angles keeps a table on the stack, which is no spill.
        spilling = [variant for variant in own if variant["stack"] and variant["kernel"] != "_angles"]
        assert [variant for variant in spilling if variant["stack"] > most_spilled(selection, variant["case"])] == []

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
    labels = [line[:22].strip() for line in capsys.readouterr().out.splitlines()[3:]]
    assert labels == ["decode, batch 1", "decode, batch 2", "prefill, 8 tokens"]
    embeddings, norms = 128256 * 4096, 65 * 4096
    assert benchmark["step_bytes"]("8b", None, 0) == 2 * (8_030_261_248 - embeddings - norms)  # Llama 3's count
