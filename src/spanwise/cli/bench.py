"""Time the standard workloads on this machine."""

import argparse
import functools
import json
from typing import Any

from spanwise.bench import workloads
from spanwise.cli.flags import add_engine_flags, engine_options
from spanwise.options import EngineArgs
from spanwise.sampling_params import SamplingParams
from spanwise.utils import checks

USAGE = "MODEL [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ",".join(workloads.DESCRIPTIONS)
    parser.add_argument("--only", metavar="NAMES", help=f"some of {names} (default: all that fit the model's context)")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="report the median of N (default: 3)")
    parser.add_argument("--json", action="store_true", help="print the times and roofline figures as one JSON object")
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> None:
    asked = [] if options.only is None else options.only.split(",")
    names = [checks.choice("--only", name, workloads.DESCRIPTIONS) for name in asked]
    checks.integer("--rounds", options.rounds, 1)

    from spanwise.bench.ceilings import measure_ceilings
    from spanwise.bench.roofline import Roofline
    from spanwise.kernels.cpu.backend import CpuKernels
    from spanwise.llm import LLM

    report: dict[str, Any] = {}
    with LLM(**(keywords := engine_options(options))) as llm:
        loaded, args = llm._engine.runner.loaded, EngineArgs(**keywords)
        roofline = None
        if (
            isinstance(loaded.kernels, CpuKernels)
            and loaded.model.lm_head is not None
            and args.tensor_parallel_size == 1
        ):
            ceilings = measure_ceilings(loaded.kernels)
            roofline, rates = Roofline.of(loaded, args, ceilings), ceilings.operations_per_second
            report = {"gigabytes_per_second": ceilings.bytes_per_second / 1e9, "shares": {}}
            report |= {f"{name}_gigaflops": rate / 1e9 for name, rate in rates.items()}
            if not options.json:
                each = ", ".join(f"{rate / 1e9:.0f} for {name}" for name, rate in rates.items())
                print(
                    f"Ceilings: {report['gigabytes_per_second']:.1f} GB/s; in billions of operations a second, {each}."
                )
        context = llm._engine.capacity.max_model_len
        for name in names or [name for name in workloads.DESCRIPTIONS if workloads.context_of(name) <= context]:
            runner = functools.partial(workloads.run_offline, llm, SamplingParams)
            report[name] = seconds = workloads.median_seconds(runner, name, loaded.shape.vocab_size, options.rounds)
            workload, share = workloads.make_workload(name, loaded.shape.vocab_size, 0), ""
            if roofline is not None:
                report["shares"][name] = roofline.seconds(workload) / seconds
                share = f"{report['shares'][name]:5.0%} of its ceiling"
            generates = max(workload.counts) > 1
            tokens = sum(workload.counts) if generates else sum(map(len, workload.prompts))
            if not options.json:
                rate = f"{tokens / seconds:7.0f} {'output' if generates else 'prompt'} tokens/s"
                print(f"{name:8}{seconds:7.2f} s {rate}{share}   {workloads.DESCRIPTIONS[name]}", flush=True)
    if options.json:
        print(json.dumps(report))
