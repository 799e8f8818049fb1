"""Measures how fast this machine can read memory and multiply, with the kernels' own instructions."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from spanwise.kernels.cpu.backend import CpuKernels
from spanwise.kernels.dtypes import FLOAT32
from spanwise.kernels.memory import lazy_zeros

TASKS = 256
FLOATS_PER_TASK = 1 << 20  # 1 GiB in all, well past any cache
MULTIPLY_ADDS_PER_TASK = 48 << 20
FORMATS = ("float32", "bfloat16", "int8", "int4")


class Ceilings(NamedTuple):
    bytes_per_second: float
    operations_per_second: dict[str, float]
    """By weight format. A multiply-add counts as two operations."""


def measure_ceilings(kernels: CpuKernels) -> Ceilings:
    (memory := lazy_zeros((TASKS, FLOATS_PER_TASK), FLOAT32)).fill(1)
    call, rates = functools.partial(kernels.call, rows=TASKS, output=np.empty(TASKS, np.float32)), {}
    for name in FORMATS:
        if name != "bfloat16" or kernels.has_bfloat16_dot:
            multiply = functools.partial(call, "MultiplyAdds", count=MULTIPLY_ADDS_PER_TASK, dtype=name)
            rates[name] = 2 * TASKS * MULTIPLY_ADDS_PER_TASK / _best_seconds(multiply)
    reading = _best_seconds(lambda: call("ReadMemory", input=memory, width=FLOATS_PER_TASK))
    return Ceilings(memory.nbytes / reading, rates)


def _best_seconds(work: Callable[[], None]) -> float:
    times = []
    for _ in range(7):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
