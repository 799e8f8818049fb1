"""Runs the benchmarks behind docs/performance.md one after another, and prints their tables. It takes over an hour."""

import argparse
import subprocess
import sys
from pathlib import Path

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
HERE = Path(__file__).parent


def sections(args: argparse.Namespace) -> dict[str, list[object]]:
    """Each is a script in this folder, or a module, with its arguments."""
    files, dtype = args.files, ["--peer-dtype", args.peer_dtype]
    peers = ["--llama-cpp", args.llama_cpp, files / "gguf-135M", "--openvino", args.openvino, files / "openvino-135M"]
    peers += ["--vllm", args.vllm, "--transformers", sys.executable, *dtype]
    same_file = ["--llama-cpp", args.llama_cpp, files / "gguf-1.7B", "--precisions", "gguf"]
    encoders = ["--openvino", args.openvino, files / "encoders"]
    return {
        "peers": ["compare.py", *peers, "--chart", HERE.parent / "docs/speed.svg"],
        "speculation": ["speculation.py"],
        "pooling": ["pooling.py", *encoders],
        "vision": ["vision.py", *encoders],
        "experts": ["experts.py", "--llama-cpp", args.llama_cpp, "--folder", files / "experts"],
        "hybrid": ["hybrid.py", "--llama-cpp", args.llama_cpp, "--folder", files / "hybrid"],
        "tasks": ["tasks.py", SMALL, LARGE, files / "experts/Q4_0.gguf"],
        "serving": ["serving.py"],
        "gguf": ["compare.py", "--model", LARGE, *same_file, "--only", "start,single,prefill"],
        "ceilings": ["-m", "spanwise", "bench", SMALL, "--rounds", "1"],
        "ceilings-int8": ["-m", "spanwise", "bench", SMALL, "--rounds", "1", "--quantization", "int8"],
        "ceilings-int4": ["-m", "spanwise", "bench", SMALL, "--rounds", "1", "--quantization", "int4"],
        "decoding": ["decoding.py", *dtype],
        "scaling": ["scaling.py"],
        "overheads": ["overheads.py"],
        "cogagent": ["cogagent.py"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, help="holds the peers' models: see docs/performance.md")
    for peer in ("llama-cpp", "openvino", "vllm"):
        parser.add_argument(f"--{peer}", required=True, metavar="PYTHON")
    parser.add_argument("--peer-dtype", default="bfloat16", help="float32 is faster on a CPU that lacks bfloat16")
    parser.add_argument("--only", nargs="+", metavar="SECTION")
    args = parser.parse_args()
    known, failed = sections(args), []
    if unknown := set(args.only or ()) - known.keys():
        parser.error(f"there is no section {unknown.pop()}: choose among {', '.join(known)}")
    for name in args.only or known:
        first, *rest = map(str, known[name])
        print(f"\n## {name}\n", flush=True)
        if subprocess.run([sys.executable, first if first == "-m" else HERE / first, *rest]).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"These sections failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
