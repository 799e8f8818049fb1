"""Measures what HTTP costs: start-up, throughput beside the offline engine, and responsiveness under load."""

import argparse
import contextlib
import functools
import json
import random
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from spanwise.bench.workloads import SAFE_VOCABULARY, Workload, make_workload, run_offline, warm_up

SPANWISE = [sys.executable, "-m", "spanwise"]
ROUNDS = {"single": 9, "batch": 3}


def seconds_of(work: Any, *arguments: Any) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def fetch(url: str, body: object = None) -> None:
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as reply:
        reply.read()


def load(url: str, *flags: str) -> dict[str, Any]:
    return json.loads(subprocess.check_output([*SPANWISE, "bench", "serve", "--base-url", url, "--json", *flags]))


@contextlib.contextmanager
def serving(model: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    began, url = time.perf_counter(), f"http://127.0.0.1:{port}"
    server = subprocess.Popen([*SPANWISE, "serve", model, "--port", str(port)], stdout=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            with contextlib.suppress(OSError):
                fetch(url + "/health")
                break
            time.sleep(0.01)
        print(f"Healthy after {time.perf_counter() - began:.2f} s")
        yield url
    finally:
        server.terminate()
        server.wait()


def throughput(url: str, offline: Callable[[Workload], None], name: str, rounds: int) -> None:
    """The two take turns, so that drift affects both alike."""
    offline(warm_up(name, SAFE_VOCABULARY))
    shares = [
        seconds_of(offline, make_workload(name, SAFE_VOCABULARY, at)) / load(url, "--workload", name)["seconds"]
        for at in range(rounds)
    ]
    print(
        f"{name}, streamed over HTTP, keeps {statistics.median(shares):.0%} of the offline throughput "
        f"({min(shares):.0%} to {max(shares):.0%} in single rounds)"
    )


def waits(url: str) -> None:
    with ThreadPoolExecutor(1) as pool:
        busy, times = pool.submit(load, url, "--workload", "batch"), []
        while not busy.done():
            times.append(seconds_of(fetch, url + "/health"))
            time.sleep(0.01)
        print(f"/health under a batch: median {statistics.median(times) * 1e3:.0f} ms, most {max(times) * 1e3:.0f} ms")

        stream = pool.submit(load, url, "--num-prompts", "1", "--output-len", "400")
        time.sleep(2)
        fetch(url + "/v1/completions", {"prompt": random.choices(range(3, SAFE_VOCABULARY), k=2000), "max_tokens": 1})
        print(f"A 2,000-token prompt stalls a stream for {stream.result()['time_between_tokens_ms']['max']:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=[*ROUNDS, "waits"], default=[*ROUNDS, "waits"])
    parser.add_argument("--rounds", type=int, help=f"by default {ROUNDS}")
    args = parser.parse_args()

    with serving(args.model) as url:
        from spanwise import LLM, SamplingParams

        offline = functools.partial(run_offline, LLM(args.model), SamplingParams)
        for name in args.only:
            if name in ROUNDS:
                throughput(url, offline, name, args.rounds or ROUNDS[name])
            else:
                waits(url)


if __name__ == "__main__":
    main()
