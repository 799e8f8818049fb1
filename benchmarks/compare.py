"""Times Spanwise and its peers one after another, and makes the table and the chart in docs/performance.md.

Each peer lives in an environment of its own. Name its Python to include it.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from spanwise.bench.workloads import DESCRIPTIONS

COLUMNS = ["start", *DESCRIPTIONS, "perplexity"]
PEER_FORMATS = {"default": "F16", "int8": "Q8_0", "int4": "Q4_0"}
PASSAGES, PASSAGE_TOKENS = ("execmodel", "types", "compound", "specialnames"), 1000

Row = dict[str, float]


def passages(model: str) -> list[list[int]]:
    """From the Python language reference, which every Python ships."""
    tokenizer = Tokenizer.from_pretrained(model)
    return [tokenizer.encode(" ".join(topics[name].split())).ids[:PASSAGE_TOKENS] for name in PASSAGES]


def measure(python: str, job: dict[str, object], **variables: str) -> Row:
    command = [python, str(Path(__file__).with_name("engines.py"))]
    finished = subprocess.run(
        command, input=json.dumps(job), env=os.environ | variables, capture_output=True, text=True
    )
    lines = [line for line in finished.stdout.splitlines() if line.startswith('{"start"')]
    if not lines:
        sys.exit(f"{job['engine']} failed:\n{finished.stderr[-3000:]}")
    return json.loads(lines[-1])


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
    print(f"| {name} |", " | ".join(f"{row[key]:.2f}{unit}" if key in row else "" for key in COLUMNS), "|", flush=True)
    return row


def draw(leads: dict[str, Row], path: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = pyplot.subplots(figsize=(8, 3.2), layout="constrained")
    for at, (precision, row) in enumerate(leads.items()):
        places = [list(DESCRIPTIONS).index(name) + (at - (len(leads) - 1) / 2) * 0.27 for name in row]
        peer = "the best of three peers" if precision == "default" else f"llama.cpp {PEER_FORMATS[precision]}"
        bars = axes.bar(places, list(row.values()), 0.25, label=f"{precision}, over {peer}")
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
    parser.add_argument("--only", default=",".join(COLUMNS[1:]))
    parser.add_argument("--precisions", default=",".join(PEER_FORMATS))
    parser.add_argument("--vllm", metavar="PYTHON")
    parser.add_argument("--transformers", metavar="PYTHON")
    parser.add_argument(
        "--llama-cpp", nargs=2, metavar=("PYTHON", "FOLDER"), help="with F16.gguf, Q8_0.gguf and Q4_0.gguf"
    )
    parser.add_argument("--peer-dtype", default="float32", help="try bfloat16 too, on a CPU that has it")
    parser.add_argument("--chart", metavar="SVG", help="needs matplotlib")
    args = parser.parse_args()
    job = {"model": args.model, "rounds": args.rounds, "only": args.only.split(","), "passages": passages(args.model)}
    wide, leads = job | {"options": {"dtype": args.peer_dtype}}, {}

    print("| Seconds |", " | ".join(COLUMNS), "|\n" + "|---" * (1 + len(COLUMNS)) + "|")
    for precision in args.precisions.split(","):
        options, peers = {} if precision == "default" else {"quantization": precision}, []
        ours = show(f"Spanwise, {precision}", measure(sys.executable, job | {"engine": "spanwise", "options": options}))
        if args.llama_cpp:
            (python, folder), kind = args.llama_cpp, PEER_FORMATS[precision]
            own = {"engine": "llama.cpp", "model": str(Path(folder, f"{kind}.gguf")), "options": {}}
            peers.append(show(f"llama.cpp {kind}", measure(python, job | own)))
        if args.vllm and not options:
            peers.append(show("vLLM", measure(args.vllm, wide | {"engine": "vllm"}, **vllm_variables(args.vllm))))
        if args.transformers and not options:
            peers.append(show("Transformers", measure(args.transformers, wide | {"engine": "transformers"})))
        best = {name: min(times) for name in DESCRIPTIONS if (times := [row[name] for row in peers if name in row])}
        if best:
            leads[precision] = show("**Lead**", {name: seconds / ours[name] for name, seconds in best.items()}, "×")
    if args.chart:
        draw(leads, args.chart)


if __name__ == "__main__":
    main()
