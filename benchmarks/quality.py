"""Measures the KL divergence from the unquantised model, and the perplexity, of each weight and cache format.

The unquantised logprobs are kept in a folder: 4 GB for SmolLM2. A later run with the same folder reuses them.
"""

import argparse
import importlib
import inspect
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from engines import LlamaCpp, log_softmax

# Every Python ships both: its language reference, and its library's source.
PROSE = (
    *("execmodel", "types", "compound", "specialnames", "comparisons"),
    *("calls", "assignment", "debugger", "formatstrings", "typesmapping"),
)
CODE = (
    "argparse",
    "ast",
    "calendar",
    "configparser",
    "difflib",
    "ipaddress",
    "pathlib",
    "shutil",
    "tarfile",
    "zipfile",
)
PASSAGE_TOKENS = 1024

Logits = Callable[[list[int]], Any]


def passages(model: str, count: int) -> list[list[int]]:
    """Prose and code in turn. The code is from the middle of a file, past its docstring and imports."""
    from spanwise import LLM

    with LLM(model, load_format="dummy", hf_overrides={"num_hidden_layers": 1}) as llm:
        encode = llm.get_tokenizer().encode
        prose = [encode(" ".join(topics[name].split())) for name in PROSE]
        code = [encode(inspect.getsource(importlib.import_module(name))) for name in CODE]
    pairs = zip(prose, (ids[len(ids) // 2 :] for ids in code), strict=True)
    return [ids[:PASSAGE_TOKENS] for pair in pairs for ids in pair][:count]


def spanwise(model: str, **options: Any) -> tuple[Logits, int]:
    from spanwise import LLM, SamplingParams

    llm = LLM(model, max_model_len=2 * PASSAGE_TOKENS, **options)
    loaded = llm._engine.runner.loaded

    def logits(ids: list[int]) -> Any:
        (result,) = llm.generate(ids, SamplingParams(max_tokens=1, hidden_states="all"), use_tqdm=False)
        states = loaded.kernels.upload(result.outputs[0].hidden_states[: len(ids)].numpy())
        return loaded.kernels.download(loaded.model.lm_head(states))

    return logits, sum(matrix.matrix.bytes for matrix in loaded.registry.matrices)


def llama_cpp(model: str) -> tuple[Logits, int]:
    peer = LlamaCpp(model)
    return peer.logits, peer.api.llama_model_size(peer.model)


def measure(folder: Path, texts: list[list[int]], engine: str, **options: Any) -> None:
    """Prints a row's figures. The first engine to see a passage leaves its logprobs as the reference."""
    logits, size = {"spanwise": spanwise, "llama.cpp": llama_cpp}[engine](**options)
    divergences, scores = [], []
    for index, ids in enumerate(texts):
        logprobs = log_softmax(logits(ids))
        if not (path := folder / f"{index}.npy").exists():
            np.save(path, logprobs)
        reference = np.load(path)
        divergences.append((np.exp(reference) * (reference - logprobs)).sum(1))
        scores.append(logprobs[range(len(ids) - 1), ids[1:]])
    means = (np.concatenate(own).mean() for own in (divergences, divergences[::2], divergences[1::2]))
    print(
        f"{size / 1e6:.0f} |", *(f"{mean:.4f} |" for mean in means), f"{np.exp(-np.concatenate(scores).mean()):.3f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the unquantised logprobs of this model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--passages", type=int, default=len(PROSE + CODE))
    parser.add_argument("--quantization", nargs="*", default=["int8", "int4"])
    parser.add_argument("--kv-cache-dtype", nargs="*", default=["auto", "int8"], help="with unquantised weights")
    parser.add_argument("--gguf", nargs="*", default=[], help="files of the same model, for Spanwise")
    parser.add_argument("--llama-cpp", nargs="+", default=[], metavar="PATH", help="its Python, and then its files")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    texts = passages(args.model, args.passages)

    def row(name: str, python: str, engine: str, **options: Any) -> None:
        job = json.dumps({"texts": texts, "engine": engine} | options)
        finished = subprocess.run([python, __file__, "--job", args.folder], input=job, capture_output=True, text=True)
        if finished.returncode:
            sys.exit(f"{name} failed:\n{finished.stderr[-3000:]}")
        print(f"| {name} | {finished.stdout.splitlines()[-1]}", flush=True)

    print(f"| {sum(map(len, texts)):,} tokens | MB | KL | on prose | on code | Perplexity |\n" + "|---" * 6 + "|")
    if not (args.folder / f"{len(texts) - 1}.npy").exists():
        row("Unquantised", sys.executable, "spanwise", model=args.model, dtype="float32")
    for kind in args.quantization:
        row(kind, sys.executable, "spanwise", model=args.model, quantization=kind)
    for kind in args.kv_cache_dtype:
        row(f"kv_cache_dtype={kind}", sys.executable, "spanwise", model=args.model, kv_cache_dtype=kind)
    for path in args.gguf:
        row(Path(path).stem, sys.executable, "spanwise", model=path)
    for path in args.llama_cpp[1:]:
        row(f"llama.cpp, {Path(path).stem}", args.llama_cpp[0], "llama.cpp", model=path)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        measure(Path(sys.argv[2]), **json.load(sys.stdin))
    else:
        main()
