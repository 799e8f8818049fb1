"""Measures peak memory, and what embeddings cost over token ids. Linux only."""

import argparse
import math
import random
import statistics
import time
from pathlib import Path

from spanwise import LLM, SamplingParams
from spanwise.bench.workloads import SAFE_VOCABULARY

MB = 1e6


def peak_bytes() -> int:
    """The most resident memory so far. It counts shared libraries too, so it bounds private memory."""
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    llm = LLM(parser.parse_args().model)
    llm.generate("Hello", SamplingParams(max_tokens=8), use_tqdm=False)
    loaded = peak_bytes()
    print(f"Loading and generating: {loaded / MB:.0f} MB")

    ids, engine = random.Random(0).choices(range(3, SAFE_VOCABULARY), k=8000), llm._engine
    llm.generate(ids, SamplingParams(max_tokens=0, prompt_logprobs=1), use_tqdm=False)
    blocks = math.ceil(len(ids) / engine.capacity.block_size) * engine.runner.cache_bytes / engine.capacity.blocks
    print(f"Scoring 8,000 tokens: {(peak_bytes() - loaded - blocks) / MB:.0f} MB beside {blocks / MB:.0f} MB of blocks")

    def seconds(prompt: object) -> float:
        llm.reset_prefix_cache()
        began = time.perf_counter()
        llm.generate([prompt], SamplingParams(max_tokens=1), use_tqdm=False)
        return time.perf_counter() - began

    rows = llm.embed_tokens(ids[:2000])
    ratio = statistics.median(seconds({"prompt_embeds": rows}) / seconds(ids[:2000]) for _ in range(7))
    print(f"2,000 embeddings take {ratio:.3f} of the time of 2,000 ids")


if __name__ == "__main__":
    main()
