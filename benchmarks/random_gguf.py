"""Writes GGUF files of random weights, and times Spanwise and llama.cpp on them in turns."""

import argparse
import contextlib
import functools
import math
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from turns import Ask, Contender, medians_in_turns

from spanwise.bench.workloads import DESCRIPTIONS

TYPES = ["Q4_0", "Q8_0", "BF16", "Q4_K_M"]
BLOCK, DISTINCT_BLOCKS = 32, 1 << 16
QUANTISE = """
import sys, llama_cpp as api
settings = api.llama_model_quantize_default_params()
settings.ftype = api.LLAMA_FTYPE_MOSTLY_Q4_K_M
sys.exit(api.llama_model_quantize(*(path.encode() for path in sys.argv[1:]), settings))
"""


class RandomWriter(gguf.GGUFWriter):
    def __init__(self, path: Path, architecture: str, kind: str) -> None:
        super().__init__(path, architecture)
        self.draw, self._kind = np.random.default_rng(0), gguf.GGMLQuantizationType[kind]
        self.add_tokenizer_model("none")  # the workloads are token ids

    def add_matrix(self, name: str, shape: tuple[int, ...], spread: float) -> None:
        """Draws from a stock of quantised blocks, since quantising a billion weights would take minutes."""
        stock = gguf.quantize(spread * self.draw.standard_normal((DISTINCT_BLOCKS, BLOCK), np.float32), self._kind)
        blocks = stock.take(self.draw.integers(DISTINCT_BLOCKS, size=math.prod(shape) // BLOCK), axis=0)
        self.add_tensor(f"{name}.weight", blocks.reshape(*shape[:-1], -1), raw_dtype=self._kind)

    def add_norm(self, name: str, width: int) -> None:
        self.add_tensor(f"{name}.weight", np.ones(width, np.float32))


Fill = Callable[[RandomWriter], None]
"""Adds a model's settings and weights."""


def model_file(args: argparse.Namespace, kind: str, architecture: str, fill: Fill) -> Path:
    """Writes it unless it exists. A write that is cut short leaves none."""
    path: Path = args.folder / f"{kind}.gguf"
    if path.exists():
        return path
    args.folder.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")
    if kind == "Q4_K_M":  # a recipe of several types, which only llama.cpp's quantiser makes
        source = model_file(args, "BF16", architecture, fill)
        subprocess.run([args.llama_cpp, "-c", QUANTISE, source, unfinished], check=True, capture_output=True)
    else:
        fill(writer := RandomWriter(unfinished, architecture, kind))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return unfinished.rename(path)


def measure(contenders: list[Contender], workloads: list[str], rounds: int) -> list[list[float]]:
    """For each contender, its seconds on each workload."""

    def turn(ask: Ask, name: str, number: int) -> dict[str, float]:
        return ask(workload=name, round=number)

    with contextlib.ExitStack() as stack:
        asks = [stack.enter_context(contender.running())[1] for contender in contenders]
        found = {
            name: medians_in_turns([functools.partial(turn, ask, name) for ask in asks], rounds) for name in workloads
        }
    return [[found[name][at][name] for name in workloads] for at in range(len(contenders))]


def show(name: str, figures: list[float], unit: str = "") -> None:
    print(f"| {name} |", " | ".join(f"{figure:.2f}{unit}" for figure in figures), "|", flush=True)


def parse_arguments(description: str, workloads: list[str], types: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--llama-cpp", required=True, metavar="PYTHON", help="with llama-cpp-python")
    parser.add_argument("--folder", required=True, type=Path, help="the files are written there, and reused")
    parser.add_argument("--rounds", type=int, default=3)
    generating = [name for name in DESCRIPTIONS if name != "score"]
    parser.add_argument("--only", nargs="+", choices=generating, default=workloads, help="batch takes minutes")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=types)
    return parser.parse_args()


def race(args: argparse.Namespace, architecture: str, fill: Fill, peer_settings: list[dict[str, int]]) -> None:
    """llama.cpp runs at each of its settings, and each column has the best."""
    print("| Seconds |", " | ".join(args.only), "|\n" + "|---" * (1 + len(args.only)) + "|")
    for kind in args.types:
        path = str(model_file(args, kind, architecture, fill))
        ours = {"engine": "spanwise", "model": path, "options": {"skip_tokenizer_init": True}}
        peers = [{"engine": "llama.cpp", "model": path, "options": settings} for settings in peer_settings]
        contenders = [Contender("Spanwise", sys.executable, ours)]
        contenders += [Contender("llama.cpp", args.llama_cpp, job) for job in peers]
        own, *theirs = measure(contenders, args.only, args.rounds)
        best = [min(column) for column in zip(*theirs, strict=True)]
        show(f"Spanwise, {kind}", own)
        show(f"llama.cpp {kind}", best)
        show("**Lead**", [peer / seconds for seconds, peer in zip(own, best, strict=True)], "×")
