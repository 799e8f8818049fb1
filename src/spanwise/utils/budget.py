"""The budget of host memory that open requests share, apart from the weights and the KV cache."""

import asyncio
import itertools
import sys
import threading
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Self

from spanwise.core.errors import InvalidInputError
from spanwise.utils import machine

FREE_BYTES = 64 << 10
"""The first bytes of each claim, which are not counted, so that a small request always has room."""
MAX_CONSIDERED = 32  # the most waiting claims that are considered each time memory is freed
# Once this many bytes have been freed, the allocator is asked to return them to the system, after this delay.
RELEASE_BYTES, RELEASE_SECONDS = 64 << 20, 0.1


class Budget:
    """Requests claim bytes before they allocate them, and wait if there is no room. Any thread may use it.

    One request may take 70% of the budget. Two rules decide which claims wait:

    - A claim must leave as much free as it takes, up to 10% of the budget, so large claims never starve small ones.
    - Claims grow in steps, so they could deadlock waiting for each other's bytes. To prevent that, all the claims that
      may still grow, except the largest, share 20% of the budget. The largest can then always reach its limit, once the
      settled claims have ended.
    """

    def __init__(self, size: int, refuses: bool = True) -> None:
        """With `refuses=False`, a claim over the limit is counted as being at the limit, instead of raising."""
        self.size, self.max_claim, self.refuses = size, size * 7 // 10, refuses
        self.used = self._freed = 0
        self._growing: dict[Claim, int] = {}
        self._waiting: dict[Claim, tuple[int, Future[None]]] = {}
        self._lock = threading.RLock()  # a claim may be closed by a generator's finalizer, at any moment

    @property
    def waiting(self) -> int:
        """How many claims wait for room."""
        return len(self._waiting)

    def claim(self) -> "Claim":
        return Claim(self)

    def _resize(self, claim: "Claim", size: int, granted: Future[None] | None = None) -> bool:
        """Resizes a claim, or returns False if there is no room.

        In that case, if `granted` is given, the claim waits in line, and `granted` completes once it has been resized.
        """
        if max(size, claim.size) <= FREE_BYTES and claim not in self._waiting:  # most requests get no further
            claim.size = size
            return True
        with self._lock:
            self._waiting.pop(claim, None)
            change = self._counted(size) - self._counted(claim.size)
            if change > 0 and not self._fits(claim, size, *self._growth()):
                if granted is not None:
                    self._waiting[claim] = size, granted
                return False
            makes_room = change < 0 or (claim.is_settled and claim in self._growing)
            self._set(claim, size)
            if makes_room:
                self._note_freed(-change)
                while self._waiting and self._admit_some():
                    pass
            return True

    def _note_freed(self, size: int) -> None:
        self._freed += size
        if self._freed >= RELEASE_BYTES and not sys.is_finalizing():
            self._freed, timer = 0, threading.Timer(RELEASE_SECONDS, machine.release_free_memory)
            timer.daemon = True
            timer.start()

    def _admit_some(self) -> bool:
        """Grants the waiting claims that now fit, and returns whether there were any.

        It considers only the oldest ones, and the largest claim, whose bytes the others may be waiting for.
        """
        growth, is_any = self._growth(), False
        largest = [claim for claim, size in self._growing.items() if size == growth[1]]
        for claim in [*largest, *itertools.islice(self._waiting, MAX_CONSIDERED)]:
            if claim in self._waiting and self._fits(claim, self._waiting[claim][0], *growth):
                size, granted = self._waiting.pop(claim)
                if granted.set_running_or_notify_cancel():
                    self._set(claim, size)
                    granted.set_result(None)
                growth, is_any = self._growth(), True
        return is_any

    def _fits(self, claim: "Claim", size: int, growing: int, largest: int) -> bool:
        """Applies the two rules in the class's docstring. `growing` and `largest` are as `_growth` returns them."""
        before, after, shared = self._counted(claim.size), self._counted(size), self.size // 5
        margin, expected = min(after, self.size // 10), min(claim.expected, self.size // 10)
        if self.used - before + after + max(margin, expected) > self.size:
            return False
        if after > largest:  # the claim that was the largest then joins the shared 20%
            return before == largest or growing - before + expected <= shared
        margin = min(margin, max(0, shared - after) // 2)  # or a lone claim could not use the whole share
        return growing - before + after - largest + max(margin, expected) <= shared

    def _growth(self) -> tuple[int, int]:
        """The sum and the largest of the claims that may still grow."""
        return sum(self._growing.values()), max(self._growing.values(), default=0)

    def _counted(self, size: int) -> int:
        return max(0, min(size, self.max_claim) - FREE_BYTES)

    def _set(self, claim: "Claim", size: int) -> None:
        self.used += self._counted(size) - self._counted(claim.size)
        claim.size = size
        if self._counted(size) and not claim.is_settled:
            self._growing[claim] = self._counted(size)
        else:
            self._growing.pop(claim, None)


class Claim:
    """One request's part of a budget."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.size, self.is_settled = budget, 0, False
        self.expected = 0
        """The size that the claim is expected to reach. It leaves as much room for others as it would at that size."""
        self.in_use: Future[Any] | None = None
        """Work on another thread that uses the memory. `close` frees the claim only after this has ended."""

    def try_resize(self, size: int, field: str = "body") -> bool:
        """Resizes the claim, or returns False if there is no room yet. Raises, naming `field`, if it can never fit."""
        if self.budget.refuses and size > (most := self.budget.max_claim):
            raise InvalidInputError(
                f"{field} would make the request take at least {size / 2**20:.1f} MiB of memory, and the limit is "
                f"{most / 2**20:.1f} MiB: ask for less, or raise --request-memory-bytes.",
                field,
            )
        return self.budget._resize(self, size)

    async def resize(self, size: int, field: str = "body") -> None:
        """Resizes the claim, waiting for room if need be."""
        if not self.try_resize(size, field) and not self.budget._resize(self, size, granted := Future[None]()):
            await asyncio.wrap_future(granted)

    def settle(self) -> None:
        """Promises that the claim will not grow any more."""
        self.is_settled = True
        self.budget._resize(self, self.size)

    def close(self) -> None:
        if self.in_use is None:
            self.budget._resize(self, 0)
        else:
            self.in_use.add_done_callback(lambda _: self.budget._resize(self, 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()
