"""Measures decoding on a GPU against its memory bandwidth and Transformers, and what bit-identical results cost.

The model is an 8B Llama with random weights, so it needs no network. A step must read every matrix but the embeddings,
and the keys and values.
"""

import argparse
import contextlib
import functools
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from spanwise import LLM, SamplingParams
from spanwise.core.errors import InvalidInputError
from spanwise.kernels.formats.integer_layout import GROUP
from spanwise.kernels.selection import uses_gpu
from spanwise.options import QUANTISED_BITS

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS = {"8b": (128256, 4096, 14336, 32, 32), "1b": (128256, 2048, 8192, 16, 32), "tiny": (512, 128, 256, 2, 8)}
KV_HEADS, DRAW = 8, random.Random(0)
PROBE_BYTES = 4 << 30  # well past any cache

Generate = Callable[[list[list[int]], int], object]
"""Decodes so many tokens greedily from each prompt."""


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


def prompts_of(count: int, length: int, options: argparse.Namespace) -> list[list[int]]:
    return [DRAW.choices(range(MODELS[options.model][0]), k=length) for _ in range(count)]


def measure(generate: Generate, options: argparse.Namespace) -> dict[int, float]:
    """The seconds of a decode step by batch size, and under 0 those of one long prompt."""

    def run(count: int, length: int, tokens: int) -> float:
        return seconds(functools.partial(generate, prompts_of(count, length, options), tokens))

    def step(count: int) -> float:
        return (run(count, options.context, 2 + options.tokens) - run(count, options.context, 2)) / options.tokens

    def median(work: Callable[[], float]) -> float:
        work()  # compiles kernels and captures graphs
        return statistics.median(work() for _ in range(options.rounds))

    steps = {count: median(functools.partial(step, count)) for count in options.batches}
    return steps | {0: median(lambda: run(1, options.prefill, 1))}


def generate(llm: LLM, prompts: list[list[int]], tokens: int, **options: Any) -> list[Any]:
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **options)
    return llm.generate(prompts, params, use_tqdm=False)


def is_bit_identical(llm: LLM, options: argparse.Namespace) -> bool:
    """Whether a prompt's scores are the same alone and at the end of each batch."""
    prompts = prompts_of(max(options.batches), options.context + 3, options)
    results = [generate(llm, prompts[-count:], 8, logprobs=5)[-1].outputs[0].logprobs for count in options.batches]
    return all(own == results[0] for own in results)


def load_transformers(folder: str, device: torch.device, compiled: bool) -> Generate:
    """With a static cache, `generate` compiles the model and replays CUDA graphs."""
    import transformers

    with device:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    settings = {"do_sample": False, "pad_token_id": 0, "cache_implementation": "static" if compiled else None}

    def run(prompts: list[list[int]], tokens: int) -> object:
        ids = torch.tensor(prompts, device=device)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **lengths, **settings).tolist()

    return run


def print_table(results: dict[str, dict[int, float]], options: argparse.Namespace, bandwidth: float) -> None:
    print(f"{'':22}{'tokens/s':>9}{'of bandwidth':>14}", *(f"{label:>14}" for label in results))
    for count, taken in results["ms"].items():
        positions = count * (options.context + options.tokens // 2)
        read = step_bytes(options.model, QUANTISED_BITS.get(options.quantization), positions)
        label = f"decode, batch {count}" if count else f"prefill, {options.prefill} tokens"
        share = f"{read / taken / bandwidth:.0%}" if count else ""
        times = (f"{own[count] * 1e3:14.2f}" for own in results.values())
        print(f"{label:22}{(count or options.prefill) / taken:9.0f}{share:>14}", *times)


def main(options: argparse.Namespace) -> None:
    device = torch.device("cuda" if uses_gpu(options.device) else "cpu")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "The CPU"
    bandwidth = options.bandwidth * 1e9 if options.bandwidth else reading_rate(device)
    print(f"{name}: {bandwidth / 1e9:.0f} GB/s, {'as given' if options.bandwidth else 'as measured'}.", flush=True)

    config = dict(zip(SIZES, MODELS[options.model], strict=True)) | {"num_key_value_heads": KV_HEADS}
    config |= {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    config["max_position_embeddings"] = max(options.prefill, options.context + options.tokens) + 16
    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False}
    results: dict[str, dict[int, float]] = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as ending:
        Path(folder, "config.json").write_text(json.dumps(config))
        for label, invariant in (("ms", "1"), ("not invariant", "0"))[: 1 if options.quantization else 2]:
            os.environ["SPANWISE_BATCH_INVARIANT"] = invariant
            with LLM(folder, device=options.device, quantization=options.quantization, **settings) as llm:
                results[label] = measure(functools.partial(generate, llm), options)
                if invariant == "1":
                    ending.callback(print_table, results, options, bandwidth)  # even if the rest is interrupted
                    print(f"Bit-identical in every batch: {(is_identical := is_bit_identical(llm, options))}.")
        if options.transformers != "none":
            results["Transformers"] = measure(
                load_transformers(folder, device, options.transformers == "compiled"), options
            )
    if not is_identical:
        raise SystemExit("A result depended on its batch.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="8b")
    parser.add_argument("--quantization", choices=QUANTISED_BITS)
    parser.add_argument("--bandwidth", type=float, help="the data sheet's GB/s, in place of a measured rate")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--context", type=int, default=256, help="tokens in each prompt that is decoded from")
    parser.add_argument("--tokens", type=int, default=64, help="decode steps that are timed")
    parser.add_argument("--prefill", type=int, default=2048, help="tokens in the long prompt")
    parser.add_argument("--transformers", choices=("plain", "compiled", "none"), default="plain")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only checks that it runs")
    try:
        main(parser.parse_args())
    except InvalidInputError as error:
        parser.exit(1, f"{error}\n")
