"""Measures how fast this machine can read memory and multiply, with the kernels' own instructions."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from spanwise.kernels.cpu.backend import CpuKernels
from spanwise.kernels.cpu.program import DTYPE_CODES, INTEGER_CODES, Kernel
from spanwise.kernels.memory import lazy_zeros

TASKS = 256
FLOATS_A_TASK = 1 << 20  # 1 GiB in all, well past any cache
MULTIPLY_ADDS_A_TASK = 48 << 20
CODES = {
    "float32": DTYPE_CODES[torch.float32],
    "bfloat16": DTYPE_CODES[torch.bfloat16],
    "int8": INTEGER_CODES[8],
    "int4": INTEGER_CODES[4],
}


class Ceilings(NamedTuple):
    bytes_per_second: float
    operations_per_second: dict[str, float]
    """By the weights that the instructions are for. A multiply-add is two."""


def measure_ceilings(kernels: CpuKernels) -> Ceilings:
    memory = lazy_zeros((TASKS, FLOATS_A_TASK), torch.float32).fill_(1)
    sums, rates = torch.empty(TASKS, dtype=torch.float32), {}
    for name, code in CODES.items():
        if name != "bfloat16" or kernels.has_bfloat16_dot:
            multiply = functools.partial(kernels.call, Kernel.MULTIPLY_ADDS, TASKS, MULTIPLY_ADDS_A_TASK, code, sums)
            rates[name] = 2 * TASKS * MULTIPLY_ADDS_A_TASK / _best_seconds(multiply)
    reading = _best_seconds(lambda: kernels.call(Kernel.READ_MEMORY, TASKS, memory, FLOATS_A_TASK, sums))
    return Ceilings(memory.nbytes / reading, rates)


def _best_seconds(work: Callable[[], None]) -> float:
    times = []
    for _ in range(7):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
