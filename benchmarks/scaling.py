"""Measures how cost grows: with the number of requests, with the context, and what each of two ranks holds."""

import argparse
import random
import statistics
import time

import psutil

from spanwise import LLM, SamplingParams
from spanwise.bench.ceilings import measure_ceilings
from spanwise.bench.roofline import Roofline
from spanwise.bench.workloads import SAFE_VOCABULARY
from spanwise.options import EngineArgs

DRAW = random.Random(0)


def ids(count: int) -> list[int]:
    return DRAW.choices(range(3, SAFE_VOCABULARY), k=count)


def seconds(llm: LLM, prompts: list[list[int]], tokens: int) -> float:
    began = time.perf_counter()
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), use_tqdm=False)
    return time.perf_counter() - began


def requests(model: str) -> None:
    llm = LLM(model)
    before, many, after = (seconds(llm, [ids(8) for _ in range(count)], 4) for count in (300, 3000, 300))
    print(f"3,000 requests take {2 * many / (before + after):.1f} times as long as 300")


def context(model: str) -> None:
    engines, prompt, tokens = {kind: LLM(model, kv_cache_dtype=kind) for kind in ("auto", "int8")}, ids(8000), 64
    prefills = {kind: seconds(llm, [prompt], 1) for kind, llm in engines.items()}
    rounds = {kind: list[tuple[float, float]]() for kind in engines}
    for kind, llm in [*engines.items()] * 5:
        loaded = llm._engine.runner.loaded
        roofline = Roofline.of(loaded, EngineArgs(model, kv_cache_dtype=kind), measure_ceilings(loaded.kernels))
        token = (seconds(llm, [prompt], 1 + tokens) - seconds(llm, [prompt], 1)) / tokens  # the prompt is cached
        rounds[kind].append((token, roofline.step(1, 1, len(prompt), len(prompt), 1) / token))
    for kind, llm in engines.items():
        (token, share), engine = statistics.median_low(rounds[kind]), llm._engine
        print(
            f"8,000 tokens, kv_cache_dtype={kind}: prefill {prefills[kind]:.1f} s, then {token * 1e3:.1f} ms a token, "
            f"{share:.0%} of the ceiling, with {engine.runner.cache_bytes / engine.capacity.max_tokens:,.0f} bytes each"
        )


def ranks(model: str) -> None:
    prompts, bare = [ids(32) for _ in range(2)], psutil.Process().memory_info()
    for size in (2, 1):
        with LLM(model, tensor_parallel_size=size, max_model_len=256) as llm:
            taken = [seconds(llm, [prompt], 32) for prompt in prompts][-1]
            used = [own.memory_info() for own in (psutil.Process(), *psutil.Process().children())]
        held = [f"{(own.rss - own.shared - bare.rss + bare.shared) / 1e6:.0f}" for own in used]
        print(f"{size} ranks: {taken:.2f} s for 32 tokens. MB above the imports, the caller first: {', '.join(held)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--split-model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--only", default="ranks,requests,context")
    args = parser.parse_args()
    for name in args.only.split(","):
        {"requests": requests, "context": context, "ranks": ranks}[name](
            args.split_model if name == "ranks" else args.model
        )
