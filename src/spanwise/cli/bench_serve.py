"""Put load on a running server with OpenAI's interface, and report its throughput and latency."""

import argparse
import asyncio
import json
import math
import os
import random
from typing import Any

from spanwise.bench import workloads
from spanwise.core.errors import InvalidInputError
from spanwise.utils import checks

USAGE = "[options]"
WORDS = "time year way day man thing world life hand part child eye place work week case point home water room"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base-url", "--url", default="http://127.0.0.1:8000", metavar="URL", help="default: %(default)s")
    add("--endpoint", default="/v1/completions", metavar="PATH", help="or /v1/chat/completions")
    add("--model", help="default: the first that the server lists")
    add("--api-key", default=os.environ.get("SPANWISE_API_KEY"), metavar="KEY", help="default: $SPANWISE_API_KEY")
    add("--num-prompts", type=int, default=32, metavar="N", help="default: %(default)s")
    add("--input-len", "--random-input-len", type=int, default=64, metavar="N", help="words in a prompt (default: 64)")
    add("--output-len", "--random-output-len", type=int, default=64, metavar="N", help="output tokens (default: 64)")
    add("--workload", choices=["single", "prefill", "batch", "prefix", "long"], help="send a standard workload instead")
    add("--request-rate", type=float, default=math.inf, metavar="X", help="requests a second (default: all at once)")
    add("--max-concurrency", "--concurrency", type=int, metavar="N", help="the most requests open at once")
    add("--seed", type=int, help="fixes the prompts, so a second run may hit the server's prefix cache")
    add("--ignore-eos", action=argparse.BooleanOptionalAction, default=True, help="some servers refuse this field")
    add("--json", action="store_true", help="print the report as one JSON object")


def run(options: argparse.Namespace) -> None:
    for name in ("num_prompts", "input_len", "output_len", "max_concurrency"):
        checks.optional_integer("--" + name.replace("_", "-"), getattr(options, name), 1)
    checks.number("--request-rate", options.request_rate, 0, math.inf, above_low=True)
    if options.workload and "chat" in options.endpoint:
        raise InvalidInputError(
            "--workload sends token ids, which a chat cannot take: use --endpoint /v1/completions.", "workload"
        )
    seed = random.getrandbits(32) if options.seed is None else options.seed

    from spanwise.bench.load import Load, run_load

    url = options.base_url.rstrip("/").removesuffix("/v1")
    pace = options.request_rate, options.max_concurrency, seed
    load = Load(url, options.endpoint, options.model, options.api_key, *pace, options.ignore_eos)
    report = asyncio.run(run_load(load, *_prompts(options, seed)))
    print(json.dumps(report) if options.json else _table(report))
    if report["failed"]:
        raise SystemExit(1)


def _prompts(options: argparse.Namespace, seed: int) -> tuple[list[Any], list[int]]:
    if options.workload:
        workload = workloads.make_workload(options.workload, workloads.SAFE_VOCABULARY, seed)
        return workload.prompts, workload.counts
    words, count = random.Random(seed), options.num_prompts
    prompts = [" ".join(words.choices(WORDS.split(), k=options.input_len)) for _ in range(count)]
    return prompts, [options.output_len] * count


def _table(report: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, dict):
            return "   ".join(f"{name} {number:.1f}" for name, number in value.items())
        return f"{value:.2f}" if isinstance(value, float) else repr(value)

    return "\n".join(
        f"{name.replace('_', ' '):26}{shown(value)}" for name, value in report.items() if value is not None
    )
