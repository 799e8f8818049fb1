"""What pooling.py and vision.py share: their flags, and one case's race between Spanwise, PyTorch and OpenVINO."""

import argparse
import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from turns import Ask, Contender, medians_in_turns

NAMES = {"spanwise": "Spanwise", "pytorch": "PyTorch", "openvino": "OpenVINO"}
PRECISIONS = ["float32", "bfloat16"]

Setting = dict[str, int]


class Finish(NamedTuple):
    """An engine at its best setting."""

    seconds: float
    setting: Setting
    result: Any
    """What it gave in the last round."""


def parser_of(description: str, cases: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--openvino", nargs=2, metavar=("PYTHON", "FOLDER"), help="exports are made there, and reused")
    parser.add_argument(
        "--streams",
        nargs="+",
        type=int,
        default=[len(os.sched_getaffinity(0))],
        help="batches of sentences or tiles of an image that OpenVINO runs at once; 1 is its latency hint",
    )
    return parser


def contender_of(engine: str, case: str, precision: str, args: argparse.Namespace) -> Contender:
    python, options, variables = sys.executable, {"precision": precision}, {}
    if engine == "openvino":
        (python, options["exports"]), variables = args.openvino, {"CI": "true"}  # which turns its telemetry off
    job = {"engine": engine, "case": case, "options": options}
    return Contender(NAMES[engine], python, job, variables, "encoder_engines.py")


def race(
    case: str,
    precision: str,
    args: argparse.Namespace,
    settings: Mapping[str, Sequence[Setting]],
    warm_up: bool = False,
) -> dict[str, Finish]:
    """Every setting of every engine takes its turns, and each engine keeps its best median."""
    engines = [engine for engine in NAMES if engine != "openvino" or args.openvino]
    entries = [(engine, setting) for engine in engines for setting in settings.get(engine, [{}])]

    def turn(ask: Ask, setting: Setting, path: Path, number: int) -> dict[str, float]:
        return ask(round=number, setting=setting, result=str(path))

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        asks = {name: stack.enter_context(contender_of(name, case, precision, args).running())[1] for name in engines}
        paths = [Path(folder, f"{at}.npy") for at in range(len(entries))]
        turns = [functools.partial(turn, asks[name], own, paths[at]) for at, (name, own) in enumerate(entries)]
        if warm_up:
            medians_in_turns(turns, 1)
        finishes: dict[str, Finish] = {}
        for (engine, setting), path, row in zip(entries, paths, medians_in_turns(turns, args.rounds), strict=True):
            if engine not in finishes or row["seconds"] < finishes[engine].seconds:
                finishes[engine] = Finish(row["seconds"], setting, np.load(path))
    return finishes


def show_header() -> None:
    print("| Seconds |", " | ".join(NAMES.values()), "| Lead over the best peer |\n" + "|---" * (2 + len(NAMES)) + "|")


def show_row(title: str, cells: Mapping[str, str], last: str = "") -> None:
    print(f"| {title} |", " | ".join(cells.get(engine, "") for engine in NAMES), f"| {last} |", flush=True)


def show_times(title: str, finishes: Mapping[str, Finish]) -> None:
    def cell(finish: Finish) -> str:
        setting = ", ".join(f"{name}={value}" for name, value in finish.setting.items())
        return f"{finish.seconds:.2f}" + f" ({setting})" * bool(setting)

    ours, *peers = (finish.seconds for finish in finishes.values())
    show_row(title, {engine: cell(finish) for engine, finish in finishes.items()}, f"{min(peers) / ours:.2f}×")
