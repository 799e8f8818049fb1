"""The throughput of one-core replicas in a Ray Data stage: two against one."""

import argparse
import statistics
from typing import Any

from spanwise import RequestOutput, SamplingParams
from spanwise.bench.workloads import SAFE_VOCABULARY, make_workload
from spanwise.ray import generate, ray_session

TARGET = 1.8
SECONDS_TO_START = 600


def moments(result: RequestOutput) -> list[float | None]:
    return [result.metrics.arrival_time, result.metrics.finished_time] if result.metrics else []


def tokens_a_second(ray: Any, model: str, replicas: int, requests: int) -> float:
    """From the first row's arrival at an engine to the last one's end. Every replica has loaded by then."""
    workloads = [make_workload("batch", SAFE_VOCABULARY, number) for number in range(-(-requests // 32))]
    rows = [{"prompt": p, "count": n} for w in workloads for p, n in zip(w.prompts, w.counts, strict=True)][:requests]
    dataset = ray.data.from_items(rows, override_num_blocks=1)
    dataset.context.wait_for_min_actors_s = SECONDS_TO_START
    dataset.context.enable_progress_bars = False
    results = generate(
        dataset,
        model,
        lambda row: SamplingParams(temperature=0, max_tokens=row["count"], ignore_eos=True),
        extract=moments,
        num_replicas=replicas,
        # Either way an engine runs 32 requests at a time, so that one replica gains nothing from a larger batch.
        max_num_seqs=32,
        batch_size=8,
    ).take_all()
    if len(results) != requests or any(len(row["generated_token_ids"] or ()) != row["count"] for row in results):
        raise RuntimeError("The stage generated other lengths than were asked for, so its time means nothing.")
    arrivals, ends = zip(*(row["extracted"] for row in results), strict=True)
    return sum(row["count"] for row in results) / (max(ends) - min(arrivals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=96, help="for each replica, of 16 to 128 tokens in and out")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()

    rates: dict[int, list[float]] = {1: [], 2: []}
    with ray_session() as ray:
        for _ in range(options.rounds):
            for replicas, own in rates.items():
                own.append(tokens_a_second(ray, options.model, replicas, replicas * options.requests))
    one, two = map(statistics.median, rates.values())
    print(
        f"One replica: {one:.1f} tokens/s. Two: {two:.1f} tokens/s. That is {two / one:.2f}×, for a goal of {TARGET}×."
    )


if __name__ == "__main__":
    main()
