"""Measures Python's time for a decode step of many sequences, with kernels that do nothing.

On a GPU that time is a floor under every step. The model has SmolLM2's tokenizer and one small layer.
"""

import argparse
import itertools
import random
import statistics
import time
from typing import Any

from spanwise import LLM, SamplingParams

SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "penalised": {"temperature": 0.7, "repetition_penalty": 1.1},
}
SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}


def step_seconds(llm: LLM, params: SamplingParams, options: argparse.Namespace) -> list[float]:
    engine, draw, seconds = llm._engine, random.Random(0), []

    def timed_step() -> Any:
        is_decoding = all(sequence.output_ids for sequence in engine.scheduler.queue)
        began, outputs = time.perf_counter(), type(engine).step(engine)
        if is_decoding and len(engine.requests) == options.sequences:
            seconds.append(time.perf_counter() - began)
        return outputs

    engine.step = timed_step
    lengths = [draw.randint(options.context // 2, options.context * 3 // 2) for _ in range(options.sequences)]
    llm.generate([draw.choices(range(100, 40000), k=length) for length in lengths], params, use_tqdm=False)
    return seconds


def main(options: argparse.Namespace) -> None:
    sizes = {"max_num_batched_tokens": 16384, "max_num_seqs": options.sequences, "enable_prefix_caching": True}
    llm = LLM(options.model, device="cpu", load_format="dummy", hf_overrides=SMALL, **sizes)
    kernels, tokens = llm._engine.runner.loaded.kernels, itertools.cycle(range(1000, 3000))
    kernels._library.run = lambda *_: None
    kernels.sample = lambda logits, draws: list(itertools.islice(tokens, len(draws)))
    for name, settings in SETTINGS.items():
        seconds = step_seconds(llm, SamplingParams(max_tokens=options.tokens, ignore_eos=True, **settings), options)
        print(f"{name}: {statistics.median(seconds) * 1e3:.2f} ms, the median of {len(seconds)} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--context", type=int, default=1024, help="the mean length of a prompt")
    parser.add_argument("--tokens", type=int, default=200)
    main(parser.parse_args())
