"""Measures decoding on a GPU against its memory bandwidth, and what bit-identical results cost. It needs no network.

The model is an 8B Llama with random weights. A step must read every matrix but the embeddings, and the keys and values.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from spanwise import LLM, SamplingParams
from spanwise.core.errors import InvalidInputError
from spanwise.kernels.formats.integer_layout import GROUP
from spanwise.kernels.selection import uses_gpu
from spanwise.options import QUANTISED_BITS

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS = {"8b": (128256, 4096, 14336, 32, 32), "1b": (128256, 2048, 8192, 16, 32), "tiny": (512, 128, 256, 2, 8)}
KV_HEADS, DRAW = 8, random.Random(0)
PROBE_BYTES = 1 << 30  # well past any cache


def step_bytes(model: str, bits: int | None, positions: int) -> float:
    vocabulary, width, inner, layers, heads = MODELS[model]
    keys = KV_HEADS * width // heads
    layer_size, head_size = (own / 8 + 2 / GROUP for own in (bits, 8)) if bits else (2, 2)
    weights = layers * width * (2 * width + 2 * keys + 3 * inner) * layer_size + vocabulary * width * head_size
    return weights + positions * layers * 2 * keys * 2


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def reading_rate(device: torch.device) -> float:
    """Bytes a second, summing a buffer with PyTorch."""
    memory = torch.ones(PROBE_BYTES // 4, device=device)
    return max(20 * PROBE_BYTES / seconds(lambda: float(sum(memory.sum() for _ in range(20)))) for _ in range(3))


def measure(llm: LLM, options: argparse.Namespace) -> dict[int, float]:
    """The seconds of a decode step by batch size, and under 0 those of one long prompt."""

    def run(count: int, length: int, tokens: int) -> float:
        prompts = [DRAW.choices(range(MODELS[options.model][0]), k=length) for _ in range(count)]
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        return seconds(lambda: llm.generate(prompts, params, use_tqdm=False))

    def step(count: int) -> float:
        return (run(count, options.context, 1 + options.tokens) - run(count, options.context, 1)) / options.tokens

    def median(work: Callable[[], float]) -> float:
        work()  # compiles kernels and captures graphs
        return statistics.median(work() for _ in range(options.rounds))

    steps = {count: median(lambda count=count: step(count)) for count in options.batches}
    return steps | {0: median(lambda: run(1, options.prefill, 1))}


def main(options: argparse.Namespace) -> None:
    device = torch.device("cuda" if uses_gpu(options.device) else "cpu")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "The CPU"
    bandwidth = options.bandwidth * 1e9 if options.bandwidth else reading_rate(device)
    print(f"{name}: {bandwidth / 1e9:.0f} GB/s, {'as given' if options.bandwidth else 'as measured'}.", flush=True)

    config = dict(zip(SIZES, MODELS[options.model], strict=True)) | {"num_key_value_heads": KV_HEADS}
    config |= {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    config["max_position_embeddings"] = max(options.prefill, options.context + options.tokens) + 1
    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False}
    results = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        for invariant in ("1", "0"):
            os.environ["SPANWISE_BATCH_INVARIANT"] = invariant
            with LLM(folder, device=options.device, quantization=options.quantization, **settings) as llm:
                results.append(measure(llm, options))

    invariant, free = results
    print(f"{'':24}{'ms':>10}{'tokens/s':>10}{'of bandwidth':>14}{'ms, not invariant':>19}{'cost':>8}")
    for count, taken in invariant.items():
        positions = count * (options.context + options.tokens // 2)
        read = step_bytes(options.model, QUANTISED_BITS.get(options.quantization), positions)
        label = f"decode, batch {count}" if count else f"prefill, {options.prefill} tokens"
        share = f"{read / taken / bandwidth:.0%}" if count else ""
        rate, cost = (count or options.prefill) / taken, taken / free[count] - 1
        print(f"{label:24}{taken * 1e3:10.2f}{rate:10.0f}{share:>14}{free[count] * 1e3:19.2f}{cost:+8.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="8b")
    parser.add_argument("--quantization", choices=QUANTISED_BITS)
    parser.add_argument("--bandwidth", type=float, help="the data sheet's GB/s, in place of a measured rate")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--context", type=int, default=256, help="tokens in each prompt that is decoded from")
    parser.add_argument("--tokens", type=int, default=128, help="decode steps that are timed")
    parser.add_argument("--prefill", type=int, default=2048, help="tokens in the long prompt")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only checks that it runs")
    try:
        main(parser.parse_args())
    except InvalidInputError as error:
        parser.exit(1, f"{error}\n")
