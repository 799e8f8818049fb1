"""The memory that open requests may take between them, outside the weights and the KV cache."""

import asyncio
import threading
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Self

from spanwise.core.errors import InvalidInputError

FREE_BYTES = 64 << 10
"""Of each claim. They are not counted, so a small request always has room."""


class Budget:
    """Requests claim bytes before they allocate them, and wait if there is no room. Any thread may use it.

    One request may take 70% of the budget. Two rules decide who waits:

    - A claim must leave as much free as it takes, up to 10% of the budget, so large ones never shut smaller ones out.
    - Claims grow in steps, and could each wait for another's bytes. So those that may still grow, but for the largest,
      share 20% of the budget. The largest can then always grow to its limit, once the settled ones have ended.
    """

    def __init__(self, size: int, refuses: bool = True) -> None:
        """Unless it `refuses`, a claim past the limit counts as being at the limit."""
        self.size, self.max_claim, self.refuses = size, size * 7 // 10, refuses
        self.used = 0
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
        """False if there is no room. It then completes `granted`, if given, once it has made the change."""
        with self._lock:
            self._waiting.pop(claim, None)
            grows = self._counted(size) > self._counted(claim.size)
            if grows and not self._fits(claim, size, *self._growth()):
                if granted is not None:
                    self._waiting[claim] = size, granted
                return False
            frees = self._counted(claim.size) and not grows
            self._set(claim, size)
            if frees:
                self._admit_waiting()
            return True

    def _admit_waiting(self) -> None:
        growth = self._growth()
        for claim, (size, granted) in list(self._waiting.items()):
            if claim in self._waiting and self._fits(claim, size, *growth):
                del self._waiting[claim]
                if granted.set_running_or_notify_cancel():
                    self._set(claim, size)
                    granted.set_result(None)
                growth = self._growth()

    def _fits(self, claim: "Claim", size: int, growing: int, largest: int) -> bool:
        before, after = self._counted(claim.size), self._counted(size)
        margin = min(max(after, claim.expected), self.size // 10)
        if self.used - before + after + margin > self.size:
            return False
        return before == largest or growing - before + min(after, largest) + margin <= self.size // 5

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
        """A size that it is known to be on its way to. It leaves room for others as if it were there."""
        self.in_use: Future[Any] | None = None
        """Work on another thread. The claim outlasts it, even if it is closed sooner."""

    def try_resize(self, size: int, field: str = "body") -> bool:
        """False if it must wait. Raises if it could never fit, and names `field` as the cause."""
        if self.budget.refuses and size > (most := self.budget.max_claim):
            raise InvalidInputError(
                f"With this {field}, the request would take {size / 2**20:.1f} MiB of memory or more, and one may take "
                f"{most / 2**20:.1f}: ask for less, or raise --request-memory-bytes.",
                field,
            )
        return self.budget._resize(self, size)

    async def resize(self, size: int, field: str = "body") -> None:
        """Waits for room."""
        if not self.try_resize(size, field) and not self.budget._resize(self, size, granted := Future[None]()):
            await asyncio.wrap_future(granted)

    def settle(self) -> None:
        """Promises that it will grow no more."""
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
