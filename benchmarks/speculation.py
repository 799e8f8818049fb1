"""Times the speculative method "self" against no speculation, on ordinary chat, code and story prompts.

The two sides take turns, so that drift affects both alike, and must give the same tokens. "whole" includes the prompt,
and "decode" runs from the first token to the last.
"""

import argparse
import os
import statistics
import time
from pathlib import Path
from typing import Any

from spanwise import LLM, SamplingParams
from spanwise.engine.stat_logger import StatLogger

PROMPTS = {
    "chat: vaccines": "How do vaccines work, and why do some of them need a booster?",
    "chat: travel": "I have three days in Lisbon in March. What should I see and eat?",
    "code: intervals": "Write a Python function that merges overlapping intervals, and show how to use it.",
    "code: backup": "Write a bash script that archives a folder with today's date and deletes week-old archives.",
    "story: lighthouse": "Tell me a story about a lighthouse keeper who finds a message in a bottle.",
    "story: robot": "Write a short story about a robot who learns to bake bread.",
}


class Tally(StatLogger):
    drafted = accepted = 0

    def speculated(self, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def load(model: str, **options: Any) -> tuple[LLM, int]:
    """A warmed engine, and the resident memory that it took."""
    before = resident_bytes()
    llm = LLM(model, enable_prefix_caching=False, max_model_len=2048, **options)
    llm.generate("Hello, my name is", SamplingParams(temperature=0, max_tokens=8, ignore_eos=True), use_tqdm=False)
    return llm, resident_bytes() - before


def timed(llm: LLM, questions: list[str], params: SamplingParams) -> tuple[list[Any], float, float]:
    """The tokens, and the seconds for the whole and for decoding."""
    time.sleep(0.3)  # lets the other side's threads stop spinning
    began = time.perf_counter()
    results = llm.chat([[{"role": "user", "content": each}] for each in questions], params, use_tqdm=False)
    whole = time.perf_counter() - began
    first, last = (
        pick(getattr(result.metrics, name) for result in results)
        for pick, name in ((min, "first_token_time"), (max, "last_token_time"))
    )
    return [result.outputs[0].token_ids for result in results], whole, last - first


def main(arguments: argparse.Namespace) -> None:
    plain, plain_bytes = load(arguments.model, quantization=arguments.quantization)
    config = {"method": "self", "num_speculative_tokens": arguments.num_speculative_tokens}
    fast, fast_bytes = load(arguments.model, quantization=arguments.quantization, speculative_config=config)
    params = SamplingParams(temperature=arguments.temperature, seed=0, max_tokens=arguments.tokens)
    names, wholes, decodes = arguments.only or list(PROMPTS), [], []
    print("| Prompt | Tokens | Plain, s | Self, s | Whole | Decode | Accepted |\n|---|---|---|---|---|---|---|")
    for turn, start in enumerate(range(0, len(names), arguments.batch)):
        batch = names[start : start + arguments.batch]
        tally = fast._engine.stat_logger = Tally()
        runs = {llm: timed(llm, [PROMPTS[name] for name in batch], params) for llm in (plain, fast)[:: (-1) ** turn]}
        (expected, plain_whole, plain_decode), (tokens, whole, decode) = runs[plain], runs[fast]
        if tokens != expected:
            raise SystemExit("Speculation changed a token.")
        wholes.append(plain_whole / whole)
        decodes.append(plain_decode / decode)
        print(
            f"| {', '.join(batch)} | {sum(map(len, tokens))} | {plain_whole:.2f} | {whole:.2f} | {wholes[-1]:.2f}× "
            f"| {decodes[-1]:.2f}× | {tally.accepted} of {tally.drafted} |",
            flush=True,
        )
    for span, ratios in (("whole", wholes), ("decode", decodes)):
        print(f"{span}: median {statistics.median(ratios):.2f}×, minimum {min(ratios):.2f}×")
    added = fast_bytes - plain_bytes
    print(f"resident memory: {plain_bytes / 1e6:.0f} MB, and {added / 1e6:.0f} MB more ({added / plain_bytes:.0%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--only", nargs="+", choices=PROMPTS)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--batch", type=int, default=1, help="how many prompts run together")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--quantization", choices=["int8"], help="of the target")
    parser.add_argument("--num-speculative-tokens", type=int, help="in place of the default")
    main(parser.parse_args())
