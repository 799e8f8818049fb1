"""Computes slow grammar masks off the engine's thread, on few cores, with grammars taking turns."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from spanwise.utils import machine

T = TypeVar("T")

VERY_SLOW_SECONDS = 0.05


class MaskQueue:
    """Passes one grammar's masks to the shared threads one at a time, so that other grammars' masks get turns."""

    def __init__(self) -> None:
        self._threads: dict[int, ThreadPoolExecutor] = {}

    def submit(self, work: Callable[[], T], expected_seconds: float) -> Future[T]:
        if (process := os.getpid()) not in self._threads:  # a forked child does not have its parent's threads
            self._threads[process] = ThreadPoolExecutor(1, "spanwise-mask-queue")
        shared = _shared_threads(process, expected_seconds > VERY_SLOW_SECONDS)
        return self._threads[process].submit(lambda: shared.submit(work).result())


@functools.cache
def _shared_threads(process: int, is_very_slow: bool) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, machine.core_count() // 8), "spanwise-masks")
