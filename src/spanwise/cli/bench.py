"""Time the standard workloads on this machine."""

import argparse
import functools
import json

from spanwise.bench import workloads
from spanwise.cli.options import add_engine_flags, engine_options
from spanwise.core import checks
from spanwise.core.sampling_params import SamplingParams

USAGE = "MODEL [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ",".join(workloads.DESCRIPTIONS)
    parser.add_argument("--only", default=names, metavar="NAMES", help=f"the workloads to run (default: {names})")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="report the median of N (default: 3)")
    parser.add_argument("--json", action="store_true", help="print one JSON object of seconds and ceilings")
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> None:
    names = [checks.choice("--only", name, workloads.DESCRIPTIONS) for name in options.only.split(",")]
    checks.integer("--rounds", options.rounds, 1)

    from spanwise.bench.ceilings import measure_ceilings
    from spanwise.engine.llm import LLM

    report: dict[str, float] = {}
    with LLM(**engine_options(options)) as llm:
        vocab_size = llm._engine.intake.parser.vocab_size
        for name in names:
            runner = functools.partial(workloads.run_offline, llm, SamplingParams)
            report[name] = seconds = workloads.median_seconds(runner, name, vocab_size, options.rounds)
            workload = workloads.make_workload(name, vocab_size, 0)
            generates = max(workload.counts) > 1
            tokens = sum(workload.counts) if generates else sum(map(len, workload.prompts))
            if not options.json:
                rate = f"{tokens / seconds:7.0f} {'output' if generates else 'prompt'} tokens/s"
                print(f"{name:8}{seconds:7.2f} s {rate}   {workloads.DESCRIPTIONS[name]}", flush=True)
    ceilings = measure_ceilings()
    if options.json:
        print(json.dumps(report | (ceilings._asdict() if ceilings else {})))
    elif ceilings:
        print("This machine reads {:.1f} GB/s and multiplies at {:.0f} GFLOP/s in float32.".format(*ceilings))
