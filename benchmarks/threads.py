"""Times the default threads against one thread while other processes are busy, in turns.

python benchmarks/threads.py [--busy 1] [--model-impl transformers]
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from multiprocessing.connection import Connection

from spanwise.bench.workloads import SAFE_VOCABULARY, make_workload, run_offline


def engine(link: Connection, options: argparse.Namespace, variables: dict[str, str]) -> None:
    os.environ.update(variables)
    from spanwise import LLM, SamplingParams

    llm = LLM(options.model, model_impl=options.model_impl)
    while True:
        workload, began = link.recv(), time.perf_counter()
        run_offline(llm, SamplingParams, workload)
        link.send(time.perf_counter() - began)


def seconds_of(link: Connection, name: str, round_number: int) -> float:
    link.send(make_workload(name, SAFE_VOCABULARY, round_number))
    return link.recv()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--model-impl", default="auto")
    parser.add_argument("--busy", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--workloads", nargs="+", default=["single", "prefill", "prefix"])
    options, links = parser.parse_args(), []
    for variables in ({}, {"SPANWISE_NUM_THREADS": "1"}):
        near, far = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(target=engine, args=(far, options, variables), daemon=True).start()
        far.close()
        seconds_of(near, "prefix", -1)
        links.append(near)
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(options.busy)]
    try:
        for name in options.workloads:
            rounds = [[seconds_of(link, name, at) for link in links] for at in range(options.rounds)]
            default, one = map(statistics.median, zip(*rounds, strict=True))
            ratio = statistics.median(first / second for first, second in rounds)
            print(f"{name}: {default:.2f} s by default, {one:.2f} s on one thread, {ratio:.2f}× in turns", flush=True)
    finally:
        for process in busy:
            process.kill()


if __name__ == "__main__":
    main()
