"""Times Spanwise and its peers one after another, and prints the table in docs/performance.md.

Each peer lives in an environment of its own. Name its Python to include it.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from spanwise.bench.workloads import DESCRIPTIONS

COLUMNS = ["start", *DESCRIPTIONS]


def measure(python: str, engine: str, model: str, rounds: int, options: object, **variables: str) -> dict[str, float]:
    command = [python, str(Path(__file__).with_name("engines.py")), engine, model, json.dumps(options), str(rounds)]
    finished = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    lines = [line for line in finished.stdout.splitlines() if line.startswith('{"start"')]
    if not lines:
        sys.exit(f"{engine} failed:\n{finished.stderr[-3000:]}")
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


def show(name: str, row: dict[str, float], unit: str = "") -> dict[str, float]:
    print(f"| {name} |", " | ".join(f"{row[key]:.2f}{unit}" if key in row else "" for key in COLUMNS), "|", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vllm", metavar="PYTHON")
    parser.add_argument("--transformers", metavar="PYTHON")
    parser.add_argument("--llama-cpp", nargs=2, metavar=("PYTHON", "GGUF"))
    parser.add_argument("--peer-dtype", default="float32", help="try bfloat16 too, on a CPU that has it")
    args = parser.parse_args()
    precision = {"dtype": args.peer_dtype}

    print("| Seconds |", " | ".join(COLUMNS), "|\n" + "|---" * (1 + len(COLUMNS)) + "|")
    ours, peers = show("Spanwise", measure(sys.executable, "spanwise", args.model, args.rounds, {})), []
    if args.llama_cpp:
        python, path = args.llama_cpp
        peers.append(show("llama.cpp", measure(python, "llama.cpp", path, args.rounds, {})))
    if args.vllm:
        seconds = measure(args.vllm, "vllm", args.model, args.rounds, precision, **vllm_variables(args.vllm))
        peers.append(show("vLLM", seconds))
    if args.transformers:
        peers.append(
            show("Transformers", measure(args.transformers, "transformers", args.model, args.rounds, precision))
        )
    best = {name: min(times) for name in DESCRIPTIONS if (times := [row[name] for row in peers if name in row])}
    if best:
        show("Lead over the best peer", {name: seconds / ours[name] for name, seconds in best.items()}, "×")


if __name__ == "__main__":
    main()
