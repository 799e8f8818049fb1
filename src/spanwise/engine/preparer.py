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
    """Large inputs have threads of their own, so a small one never queues behind them."""

    def __init__(self) -> None:
        self._light = ThreadPoolExecutor(LIGHT_THREADS, "spanwise-prepare")
        self._heavy = ThreadPoolExecutor(min(8, max(2, machine.core_count() // 2)), "spanwise-prepare-large")

    async def run(self, claim: Claim, work: Callable[..., T], *arguments: Any) -> T:
        """Runs work(*arguments), as often as `core.preparation` makes it start again. What it holds stays claimed."""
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
            state.is_abandoned = True  # if it was cancelled, its thread stops at the next claim


def _attempt(state: Preparation, work: Callable[..., T], arguments: tuple[Any, ...]) -> T | NotYet:
    preparation.current.set(state)
    state.rested_at = time.monotonic()
    try:
        with ThreadLimit(1):  # or each of these threads would get a spinning pool of PyTorch's
            return work(*arguments)
    except NotYet as pause:
        return pause.with_traceback(None)  # which would keep all that it had made
