"""Runs parsing, tokenising and decoding off the event loop, within a memory budget."""

import asyncio
import contextvars
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from spanwise.kernels.openmp import ThreadLimit
from spanwise.utils import machine, preparation
from spanwise.utils.budget import Claim
from spanwise.utils.preparation import HEAVY_BYTES, NotYet, Preparation

T = TypeVar("T")

LIGHT_THREADS = 4  # more would only queue for the GIL, ahead of the engine and the event loop


class Preparer:
    """Two thread pools for input processing, so that a small input never queues behind large ones."""

    def __init__(self) -> None:
        self._light = ThreadPoolExecutor(LIGHT_THREADS, "spanwise-prepare")
        self._heavy = ThreadPoolExecutor(min(8, max(2, machine.core_count() // 2)), "spanwise-prepare-large")

    async def run(self, claim: Claim, work: Callable[..., T], *arguments: Any) -> T:
        """Runs `work(*arguments)` on a pool, and retries it after each wait that `utils.preparation` asks for.

        The memory that the successful attempt holds stays in `claim`.
        """
        before = claim.size
        state = Preparation(claim, before, is_heavy=before > HEAVY_BYTES)
        try:
            while True:
                state.held = state.replayed = 0
                threads = self._heavy if state.is_heavy else self._light
                attempt = threads.submit(contextvars.copy_context().run, _attempt, state, work, arguments)
                claim.in_use = attempt
                result = await asyncio.wrap_future(attempt)
                claim.in_use = None
                if not isinstance(result, NotYet):
                    claim.try_resize(before + state.held)
                    return result
                await result.wait()
        finally:
            state.is_abandoned = True  # after a cancellation, the thread stops when it next claims memory


def _attempt(state: Preparation, work: Callable[..., T], arguments: tuple[Any, ...]) -> T | NotYet:
    preparation.current.set(state)
    state.rested_at = time.monotonic()
    try:
        with ThreadLimit(1):  # or PyTorch would start a spinning thread pool for each of these threads
            return work(*arguments)
    except NotYet as pause:
        return pause.with_traceback(None)  # the traceback would keep the attempt's allocations alive
