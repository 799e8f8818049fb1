"""Times a mixture of experts beside llama.cpp, on the same GGUF files of random weights.

The layers have Qwen3-30B-A3B's shape: 128 experts of 768, of which a token takes 8. There are only two of them and the
vocabulary is smaller, so that the files take 0.8 GB in Q4_0 and 2.8 GB in BF16.
"""

import argparse
import contextlib
import functools
import math
import sys
from pathlib import Path

import gguf
import numpy as np
from turns import Ask, Contender, medians_in_turns

from spanwise.bench.workloads import DESCRIPTIONS, SAFE_VOCABULARY

LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD_DIM = 2, 2048, 32, 4, 128
EXPERTS, CHOSEN, EXPERT_WIDTH = 128, 8, 768
TYPES = ["Q4_0", "Q8_0", "BF16"]
BLOCK, DISTINCT_BLOCKS = 32, 1 << 16
WEIGHT_SPREAD = 0.005  # beside embeddings of 1, so a token's own embedding steers the routers, which then choose evenly

MATRICES = {
    "attn_q": (HEADS * HEAD_DIM, HIDDEN),
    "attn_k": (KV_HEADS * HEAD_DIM, HIDDEN),
    "attn_v": (KV_HEADS * HEAD_DIM, HIDDEN),
    "attn_output": (HIDDEN, HEADS * HEAD_DIM),
    "ffn_gate_exps": (EXPERTS, EXPERT_WIDTH, HIDDEN),
    "ffn_up_exps": (EXPERTS, EXPERT_WIDTH, HIDDEN),
    "ffn_down_exps": (EXPERTS, HIDDEN, EXPERT_WIDTH),
}
NORMS = {"attn_norm": HIDDEN, "attn_q_norm": HEAD_DIM, "attn_k_norm": HEAD_DIM, "ffn_norm": HIDDEN}


def add_settings(writer: gguf.GGUFWriter) -> None:
    writer.add_block_count(LAYERS)
    writer.add_context_length(40960)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(CHOSEN * EXPERT_WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(CHOSEN)
    writer.add_expert_feed_forward_length(EXPERT_WIDTH)
    writer.add_vocab_size(SAFE_VOCABULARY)
    writer.add_tokenizer_model("none")  # the workloads are token ids


def add_weights(writer: gguf.GGUFWriter, kind: gguf.GGMLQuantizationType) -> None:
    draw = np.random.default_rng(0)

    def add_matrix(name: str, shape: tuple[int, ...], spread: float = WEIGHT_SPREAD) -> None:
        """Draws from a stock of quantised blocks, since quantising a billion weights would take minutes."""
        stock = gguf.quantize(spread * draw.standard_normal((DISTINCT_BLOCKS, BLOCK), np.float32), kind)
        blocks = stock.take(draw.integers(DISTINCT_BLOCKS, size=math.prod(shape) // BLOCK), axis=0)
        writer.add_tensor(f"{name}.weight", blocks.reshape(*shape[:-1], -1), raw_dtype=kind)

    add_matrix("token_embd", (SAFE_VOCABULARY, HIDDEN), spread=1)
    for layer in range(LAYERS):
        for name, shape in MATRICES.items():
            add_matrix(f"blk.{layer}.{name}", shape)
        for name, width in NORMS.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
        router = np.linalg.qr(draw.standard_normal((HIDDEN, EXPERTS)))[0].T  # orthonormal, so no expert is favoured
        writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", np.ascontiguousarray(router, np.float32))
    writer.add_tensor("output_norm.weight", np.ones(HIDDEN, np.float32))
    add_matrix("output", (SAFE_VOCABULARY, HIDDEN))


def model_file(folder: Path, kind: str) -> Path:
    """Writes it unless it exists. A write that is cut short leaves none."""
    if not (path := folder / f"{kind}.gguf").exists():
        folder.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(unfinished := path.with_suffix(".part"), "qwen3moe")
        add_settings(writer)
        add_weights(writer, gguf.GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        unfinished.rename(path)
    return path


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", required=True, metavar="PYTHON", help="with llama-cpp-python")
    parser.add_argument("--folder", required=True, type=Path, help="the files are written there, and reused")
    parser.add_argument("--rounds", type=int, default=3)
    generating = [name for name in DESCRIPTIONS if name != "score"]
    parser.add_argument(
        "--only", nargs="+", choices=generating, default=["single", "prefill"], help="batch takes minutes"
    )
    parser.add_argument("--types", nargs="+", choices=TYPES, default=["Q4_0", "BF16"])
    args = parser.parse_args()

    print("| Seconds |", " | ".join(args.only), "|\n" + "|---" * (1 + len(args.only)) + "|")
    for kind in args.types:
        path = str(model_file(args.folder, kind))
        ours = {"engine": "spanwise", "model": path, "options": {"skip_tokenizer_init": True}}
        contenders = [
            Contender(f"Spanwise, {kind}", sys.executable, ours),
            Contender(f"llama.cpp {kind}", args.llama_cpp, {"engine": "llama.cpp", "model": path, "options": {}}),
        ]
        rows = measure(contenders, args.only, args.rounds)
        for contender, row in zip(contenders, rows, strict=True):
            show(contender.name, row)
        show("**Lead**", [theirs / own for own, theirs in zip(*rows, strict=True)], "×")


if __name__ == "__main__":
    main()
