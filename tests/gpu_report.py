"""What `make test-gpu` runs: the tests and the benchmark on a GPU, the most telling first, then one short report."""

import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

ROOT, LIMIT_SECONDS, BENCHMARK_SECONDS, NAMED_FAILURES = Path(__file__).parents[1], 470, 150, 5
STAGES = {
    "Kernels against the reference": ["--noconftest", "tests/kernels/triton_cases.py"],
    "The engine, and models against Transformers": ["-m", "gpu", "tests/kernels/test_device.py", "tests/test_gpu.py"],
}


def describe_machine():
    import torch
    import triton

    from spanwise import __version__
    from spanwise.kernels.selection import uses_gpu
    from spanwise.kernels.triton.checked import ptxas_versions

    uses_gpu("cuda")  # which says why there is none
    gpu, count = torch.cuda.get_device_properties(0), torch.cuda.device_count()
    ptxas, transformers = ptxas_versions(), metadata.version("transformers")
    return [
        f"{count} x {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB",
        f"Spanwise {__version__}, Python {platform.python_version()}, PyTorch {torch.__version__}, Triton "
        f"{triton.__version__}, ptxas {ptxas}, Transformers {transformers}",
    ]


def run(arguments, deadline, **options):
    """Gives the exit status. At the deadline it interrupts, so that pytest still says what it ran."""
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, **options) as process:
        try:
            return process.wait(max(1, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
    return "out of time"


def run_tests(name, selection, deadline, folder):
    began, results, workers = time.monotonic(), folder / f"{len(name)}.xml", min(12, len(os.sched_getaffinity(0)))
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--numprocesses={workers}", f"--junitxml={results}"]
    status = run(["-m", "pytest", *options, "--dist=worksteal", *selection], deadline)
    cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    failed = [case.get("name") for case in cases if case.find("failure") is not None or case.find("error") is not None]
    skipped = sum(case.find("skipped") is not None for case in cases)
    counts = f"{len(cases) - len(failed) - skipped} passed, {len(failed)} failed, {skipped} skipped"
    summary = f"{name}: {counts}, {time.monotonic() - began:.0f} s{f' (ended: {status})' if status else ''}"
    return status, [summary, *(f"  {own[:110]}" for own in failed[:NAMED_FAILURES])]


def run_benchmark(deadline, folder):
    with open(folder / "benchmark.txt", "w+") as output:
        status = run(["benchmarks/gpu.py", *sys.argv[1:]], deadline, stdout=output)
        output.seek(0)
        return status, output.read().splitlines() + [f"The benchmark ended: {status}"] * bool(status)


def main():
    began = time.monotonic()
    os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "2", "PYTHONUNBUFFERED": "1"}
    try:
        machine = describe_machine()
    except (ImportError, ValueError) as error:
        sys.exit(f"The GPU tests cannot run: {error}")
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), began + LIMIT_SECONDS
        share = (LIMIT_SECONDS - BENCHMARK_SECONDS) / len(STAGES)  # what a stage leaves of its share goes to the next
        results = [run_tests(*stage, began + share * at, folder) for at, stage in enumerate(STAGES.items(), 1)]
        results.append(run_benchmark(deadline, folder))
    has_failed = any(status for status, _ in results)
    ending = f"{'FAILED' if has_failed else 'Passed'} in {time.monotonic() - began:.0f} s."
    print("", "```", *machine, *(line for _, lines in results for line in lines), ending, "```", sep="\n")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
