"""Measures how fast this machine can read memory and multiply, with the kernels' own instructions."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from spanwise.kernels.cpu.backend import CpuKernels
from spanwise.kernels.cpu.program import Kernel
from spanwise.kernels.memory import lazy_zeros
from spanwise.kernels.selection import select_kernels

TASKS = 256
FLOATS_A_TASK = 1 << 20  # 1 GiB in all, well past any cache
MULTIPLY_ADDS_A_TASK = 48 << 20


class Ceilings(NamedTuple):
    gigabytes_per_second: float
    float32_gigaflops: float


def measure_ceilings() -> Ceilings | None:
    """None without native kernels."""
    kernels = select_kernels(may_round=False)
    if not isinstance(kernels, CpuKernels):
        return None
    memory = lazy_zeros((TASKS, FLOATS_A_TASK), torch.float32).fill_(1)
    sums = torch.empty(TASKS, dtype=torch.float32)
    reading = _best_seconds(lambda: kernels.call(Kernel.READ_MEMORY, TASKS, memory, FLOATS_A_TASK, sums))
    multiplying = _best_seconds(lambda: kernels.call(Kernel.MULTIPLY_ADDS, TASKS, MULTIPLY_ADDS_A_TASK, sums))
    return Ceilings(memory.nbytes / reading / 1e9, 2 * TASKS * MULTIPLY_ADDS_A_TASK / multiplying / 1e9)


def _best_seconds(work: Callable[[], None]) -> float:
    times = []
    for _ in range(7):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
