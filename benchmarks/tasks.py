"""Counts the tasks and barriers of one decoded token, for more threads than this machine need have.

Nothing is timed. The kernels plan for that many threads, and then run on one.
"""

import argparse
import random
from pathlib import Path

from spanwise import LLM, SamplingParams
from spanwise.bench.workloads import SAFE_VOCABULARY
from spanwise.kernels.cpu.library import Library, TaskCounts
from spanwise.kernels.cpu.program import Program

CONTEXT = 512


class CountingLibrary:
    """Stands in for a library, and adds up how each program would be shared."""

    call = Library.call

    def __init__(self, library: Library) -> None:
        self._library, self.schema, self.counts = library, library.schema, list[TaskCounts]()

    def run(self, program: Program, threads: int, borrows: bool = False) -> None:
        self.counts.append(self._library.count_tasks(program, threads))


def count(llm: LLM, prompt: list[int], tokens: int, threads: int) -> TaskCounts:
    kernels = llm._engine.runner.loaded.kernels
    before, counting = (kernels._library, kernels.threads), CountingLibrary(kernels._library)
    kernels._library, kernels.threads = counting, threads
    llm.generate(prompt, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), use_tqdm=False)
    kernels._library, kernels.threads = before
    return TaskCounts(*map(sum, zip(*counting.counts, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--threads", nargs="+", type=int, default=[2, 16, 64])
    args = parser.parse_args()
    prompt = random.Random(0).choices(range(3, SAFE_VOCABULARY), k=CONTEXT)
    print("| A token | Threads | Jobs | With a barrier | Tasks | Threads a barrier |\n" + "|---" * 6 + "|")
    for model in args.models:
        with LLM(model, skip_tokenizer_init=True, device="cpu") as llm:
            llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)  # from now on, it is cached
            for threads in args.threads:
                two, one = (count(llm, prompt, tokens, threads) for tokens in (2, 1))
                jobs, barriers, tasks, shares = (more - less for more, less in zip(two, one, strict=True))
                cells = f"{threads} | {jobs} | {barriers} | {tasks:,} | {shares / max(1, barriers):.1f}"
                print(f"| {Path(model).name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
