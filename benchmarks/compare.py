"""Times Spanwise and its peers in turns, and makes the tables and the chart in docs/performance.md.

Each peer lives in an environment of its own. Name its Python to include it.
"""

import argparse
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer
from turns import Ask, Contender, medians_in_turns

from spanwise.bench.workloads import DESCRIPTIONS

COLUMNS = ["start", *DESCRIPTIONS, "memory", "perplexity"]
GGUF_TYPES = {"default": ("BF16", "F16"), "int8": ("Q8_0",), "int4": ("Q4_0", "Q4_K_M"), "gguf": ("Q4_K_M",)}
"""For each precision, llama.cpp's files. At "gguf", Spanwise runs the same file."""
OPENVINO_FORMATS = {"default": "fp16", "int8": "int8", "int4": "int4"}
CANNOT_SCORE = ("llama.cpp",)  # its server gives no prompt logprobs
SLOW_TO_START = ("vllm",)  # minutes, so it is timed once
SLOW_SECONDS, SLOW_RATIO = 10, 2  # a peer whose first round passes both, over the best peer's, runs no more
PASSAGES, PASSAGE_TOKENS = ("execmodel", "types", "compound", "specialnames"), 1000

Row = dict[str, float]


def passages(model: str) -> list[list[int]]:
    """From the Python language reference, which every Python ships."""
    saved = Path(model, "tokenizer.json")
    tokenizer = Tokenizer.from_file(str(saved)) if saved.exists() else Tokenizer.from_pretrained(model)
    return [tokenizer.encode(" ".join(topics[name].split())).ids[:PASSAGE_TOKENS] for name in PASSAGES]


def turns_at(workload: str, asks: list[Ask]) -> list[Callable[[int], Row]]:
    """The first is Spanwise's."""
    firsts: list[float] = []

    def turn(at: int, number: int) -> Row:
        if number and at and firsts[at] > max(SLOW_SECONDS, SLOW_RATIO * min(firsts[1:])):
            return {workload: firsts[at]}
        row = asks[at](workload=workload, round=number)
        if not number:
            firsts.append(row[workload])
        return row

    return [functools.partial(turn, at) for at in range(len(asks))]


def measure(contenders: list[Contender], columns: list[str], rounds: int, texts: list[list[int]]) -> list[Row]:
    rows: list[Row] = [{} for _ in contenders]

    def start(contender: Contender, _: int) -> Row:
        with contender.running() as (figures, _):
            return figures

    def add(own: list[Row], turns: list[Callable[[int], Row]], count: int = rounds) -> None:
        for row, figures in zip(own, medians_in_turns(turns, count), strict=True):
            row |= figures

    if "start" in columns:
        quick = [at for at, own in enumerate(contenders) if own.job["engine"] not in SLOW_TO_START]
        add([rows[at] for at in quick], [functools.partial(start, contenders[at]) for at in quick])
    with contextlib.ExitStack() as stack:
        starts, asks = zip(*[stack.enter_context(contender.running()) for contender in contenders], strict=True)
        for row, figures in zip(rows, starts, strict=True) if "start" in columns else ():
            row.setdefault("start", figures["start"])
        for name in (name for name in DESCRIPTIONS if name in columns):
            able = [at for at, own in enumerate(contenders) if name != "score" or own.job["engine"] not in CANNOT_SCORE]
            add([rows[at] for at in able], turns_at(name, [asks[at] for at in able]))
        if "perplexity" in columns:
            add(rows, [lambda _, ask=ask: ask(passages=texts) for ask in asks], 1)
    return rows


def contenders_at(precision: str, args: argparse.Namespace) -> list[Contender]:
    """Spanwise, and then its peers."""

    def job(engine: str, model: object = args.model, **options: object) -> dict[str, object]:
        return {"engine": engine, "model": str(model), "options": options}

    python, folder = args.llama_cpp or (None, ".")
    files = {kind: Path(folder, f"{kind}.gguf") for kind in GGUF_TYPES[precision]}
    if precision == "gguf":
        ours = job("spanwise", files["Q4_K_M"])
    else:
        ours = job("spanwise") if precision == "default" else job("spanwise", quantization=precision)
    found = [Contender(f"Spanwise, {precision}", sys.executable, ours)]
    if args.baseline and precision != "gguf":
        found.append(Contender("Spanwise, baseline", args.baseline, ours))
    for kind, path in files.items():
        if python and path.exists():
            found.append(Contender(f"llama.cpp {kind}", python, job("llama.cpp", path)))
    if args.openvino and (kind := OPENVINO_FORMATS.get(precision)):
        python, folder = args.openvino
        for options in openvino_settings(precision, args.peer_dtype):
            own = job("openvino", Path(folder, kind), **options)
            found.append(Contender(f"OpenVINO {kind}", python, own, {"CI": "true"}))  # which turns its telemetry off
    if args.vllm and precision == "default":
        found.append(Contender("vLLM", args.vllm, job("vllm", dtype=args.peer_dtype), vllm_variables(args.vllm)))
    if args.transformers and precision == "default":
        found.append(Contender("Transformers", args.transformers, job("transformers", dtype=args.peer_dtype)))
    return found


def openvino_settings(precision: str, dtype: str) -> list[dict[str, object]]:
    """Each is the fastest for some workload or CPU. The last lets integer weights meet integer activations."""
    if dtype == "float32":  # a CPU without bfloat16 refuses such a cache, and computes in float32 anyway
        return [{"batched_tokens": 256}, {"batched_tokens": 1024}]
    settings = [{"batched_tokens": 256}, {"batched_tokens": 1024, "KV_CACHE_PRECISION": "bf16"}]
    return settings + [{"batched_tokens": 1024, "INFERENCE_PRECISION_HINT": "f32"}] * (precision != "default")


def best_by_name(contenders: list[Contender], rows: list[Row]) -> dict[str, Row]:
    """An engine that ran at several settings gets the best of each column."""
    merged: dict[str, Row] = {}
    for contender, row in zip(contenders, rows, strict=True):
        best = merged.get(contender.name, row)
        merged[contender.name] = {key: min(value, best[key]) for key, value in row.items()}
    return merged


def vllm_variables(python: str) -> dict[str, str]:
    """The settings at which vLLM's CPU build is fastest."""
    environment = Path(python).absolute().parent.parent
    return {
        "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "LD_PRELOAD": " ".join(map(str, environment.glob("lib/libiomp5.so"))),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def show(name: str, row: Row, unit: str = "") -> Row:
    cells = (f"{row[key]:.{0 if key == 'memory' else 2}f}{unit}" if key in row else "" for key in COLUMNS)
    print(f"| {name} |", " | ".join(cells), "|", flush=True)
    return row


def draw(leads: dict[str, Row], path: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = pyplot.subplots(figsize=(8, 3.2), layout="constrained")
    for at, (precision, row) in enumerate(leads.items()):
        places = [list(DESCRIPTIONS).index(name) + (at - (len(leads) - 1) / 2) * 0.85 / len(leads) for name in row]
        bars = axes.bar(places, list(row.values()), 0.8 / len(leads), label=precision)
        axes.bar_label(bars, fmt="%.1f×", fontsize=9)
    axes.axhline(1, color="grey", linewidth=1, linestyle="--")
    axes.set(xticks=range(len(DESCRIPTIONS)), xticklabels=list(DESCRIPTIONS), ylabel="Times as fast")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default=",".join(COLUMNS))
    parser.add_argument("--precisions", default="default,int8,int4", help=f"among {list(GGUF_TYPES)}")
    parser.add_argument("--baseline", metavar="PYTHON", help="another version of Spanwise, as a peer")
    parser.add_argument("--vllm", metavar="PYTHON")
    parser.add_argument("--transformers", metavar="PYTHON")
    parser.add_argument(
        "--llama-cpp", nargs=2, metavar=("PYTHON", "FOLDER"), help="with files such as BF16.gguf and Q4_K_M.gguf"
    )
    parser.add_argument("--openvino", nargs=2, metavar=("PYTHON", "FOLDER"), help="with exports named fp16, int8, int4")
    parser.add_argument("--peer-dtype", default="float32", help="try bfloat16 too, on a CPU that has it")
    parser.add_argument("--chart", metavar="SVG", help="needs matplotlib")
    args = parser.parse_args()
    texts, leads = passages(args.model), {}

    print("| Seconds |", " | ".join(COLUMNS), "|\n" + "|---" * (1 + len(COLUMNS)) + "|")
    for precision in args.precisions.split(","):
        contenders = contenders_at(precision, args)
        rows = measure(contenders, args.only.split(","), args.rounds, texts)
        ours, *peers = (show(name, row) for name, row in best_by_name(contenders, rows).items())
        best = {name: min(times) for name in DESCRIPTIONS if (times := [row[name] for row in peers if name in row])}
        if best:
            leads[precision] = show("**Lead**", {name: seconds / ours[name] for name, seconds in best.items()}, "×")
    if args.chart:
        draw(leads, args.chart)


if __name__ == "__main__":
    main()
