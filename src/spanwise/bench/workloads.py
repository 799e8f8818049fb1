"""Workloads of random token ids, each decoded greedily with end-of-sequence ignored."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Workload:
    """Requests that are sent together, with prompts as token ids."""

    prompts: list[list[int]]
    counts: list[int]
    """Tokens to generate for each prompt."""
    scored: bool = False
    """Whether every prompt token's logprob is wanted."""


DESCRIPTIONS = {
    "single": "one 32-token prompt, 128 tokens out",
    "prefill": "one 1,024-token prompt, one token out",
    "batch": "32 requests of 16 to 128 tokens in and out",
    "prefix": "16 requests that share 512 of their 528 tokens, 16 tokens out",
    "score": "4 contexts of 256 tokens with 4 endings of 8 each, every token scored",
    "long": "one 7,000-token prompt, 64 tokens out",
}
LONGEST_CONTEXT = 8192
SAFE_VOCABULARY = 32000  # ids that every model of interest has


def make_workload(name: str, vocab_size: int, round_number: int) -> Workload:
    """Builds a named workload. Every round has the same lengths but different ids, so none hits the prefix cache."""
    tokens, lengths = random.Random(f"{name} {round_number}"), random.Random(0)

    def draw(count: int) -> list[int]:
        return tokens.choices(range(3, vocab_size), k=count)

    if name == "single":
        return Workload([draw(32)], [128])
    if name == "prefill":
        return Workload([draw(1024)], [1])
    if name == "long":
        return Workload([draw(7000)], [64])
    if name == "batch":
        sizes = [lengths.randint(16, 128) for _ in range(64)]
        return Workload([draw(size) for size in sizes[::2]], sizes[1::2])
    if name == "prefix":
        prefix = draw(512)
        return Workload([prefix + draw(16) for _ in range(16)], [16] * 16)
    contexts = [draw(256) for _ in range(4)]
    return Workload([context + draw(8) for context in contexts for _ in range(4)], [1] * 16, scored=True)


def context_of(name: str) -> int:
    """The most positions that one of a workload's requests takes."""
    workload = make_workload(name, SAFE_VOCABULARY, 0)
    return max(len(prompt) + count for prompt, count in zip(workload.prompts, workload.counts, strict=True))


def warm_up(name: str, vocab_size: int) -> Workload:
    """A short workload of the same kind."""
    sample = make_workload(name, vocab_size, -1)
    return Workload([prompt[-40:] for prompt in sample.prompts[:4]], [4] * len(sample.prompts[:4]), sample.scored)


def median_seconds(run: Callable[[Workload], object], name: str, vocab_size: int, rounds: int) -> float:
    """The median time of a workload over `rounds` runs, after a warm-up."""
    run(warm_up(name, vocab_size))
    times = []
    for round_number in range(rounds):
        workload = make_workload(name, vocab_size, round_number)
        began = time.perf_counter()
        run(workload)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def run_offline(llm: Any, sampling_params: Callable[..., object], workload: Workload) -> None:
    """Runs a workload on any engine with vLLM's interface."""
    scores = 1 if workload.scored else None
    params = [
        sampling_params(temperature=0, max_tokens=count, ignore_eos=True, prompt_logprobs=scores)
        for count in workload.counts
    ]
    prompts = [{"prompt_token_ids": ids} for ids in workload.prompts]
    results = llm.generate(prompts, params, use_tqdm=False)
    if [len(result.outputs[0].token_ids) for result in results] != workload.counts:
        raise RuntimeError("The engine did not generate the requested numbers of tokens, so its time is not valid.")
