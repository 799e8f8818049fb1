"""How code that turns input into requests claims memory, and waits for what is slow.

Under a `Preparer` it must never block its thread. So a function here may raise `NotYet`, and the whole preparation is
then run again once the wait is over. Without one, as in `LLM`, memory is not counted and waits simply block.
"""

import contextlib
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar, cast

from spanwise.core.errors import InvalidInputError

if TYPE_CHECKING:  # it imports asyncio, which `LLM` does not need
    from spanwise.utils.budget import Claim

T = TypeVar("T")

UNCOUNTED_SCRATCH = 8 << 20  # few threads prepare requests, so this much each needs no claim
HEAVY_BYTES = 16 << 20
SECONDS_BETWEEN_RESTS, SECONDS_OF_REST = 0.01, 0.0005


class NotYet(BaseException):
    """Not an `Exception`, so that no handler takes it for a fault in the input."""

    def __init__(self, wait: Callable[[], Awaitable[None]]) -> None:
        self.wait = wait


@dataclass
class Preparation:
    claim: "Claim"
    base: int
    """The bytes that outlast an attempt: what was claimed before, and what was fetched since."""
    held: int = 0
    """The bytes that this attempt has taken on top of those."""
    is_heavy: bool = False
    """Whether it runs on the threads for large inputs, where it keeps no small one waiting."""
    is_abandoned: bool = False
    results: dict[Hashable, Any] = field(default_factory=dict)
    made: list[Any] = field(default_factory=list)
    """What `once` has made, of which this attempt has met `replayed`."""
    replayed: int = 0
    rested_at: float = 0

    def take(self, size: int, field: str, is_heavy: bool = False) -> None:
        # A thread that often drops the GIL for an instant is never asked to give it up, and starves the others.
        if time.monotonic() > self.rested_at + SECONDS_BETWEEN_RESTS:
            time.sleep(SECONDS_OF_REST)
            self.rested_at = time.monotonic()
        wanted = self.base + self.held + size
        is_heavy |= wanted > HEAVY_BYTES
        has_room = wanted <= self.claim.size or self.claim.try_resize(wanted, field)
        if has_room and not self.is_abandoned and (self.is_heavy or not is_heavy):
            self.held += size
            return

        async def wait() -> None:
            self.is_heavy |= is_heavy
            if not has_room:  # for twice what it had come to, so that it starts again only a few times
                self.claim.try_resize(self.base)
                await self.claim.resize(max(wanted, min(wanted + self.held, self.claim.budget.max_claim)), field)

        raise NotYet(wait)


current: ContextVar[Preparation | None] = ContextVar("preparation", default=None)


def is_budgeted() -> bool:
    return current.get() is not None


def hold(size: int, field: str) -> None:
    """Claims bytes until the request ends. `field` is blamed if they can never fit."""
    if (preparation := current.get()) is not None:
        preparation.take(size, field)


@contextlib.contextmanager
def scratch(size: int, field: str) -> Iterator[None]:
    """Claims bytes for a while."""
    if (preparation := current.get()) is None or size <= UNCOUNTED_SCRATCH:
        yield
        return
    preparation.take(size, field)
    try:
        yield
    finally:
        preparation.held -= size


def working_hard() -> None:
    """For each round of work that is slow though it takes little memory, so that no small input waits for it."""
    if (preparation := current.get()) is not None:
        preparation.take(0, "body", is_heavy=True)


def once(make: Callable[[], T]) -> T:
    """For what must not be done again when a preparation starts again, such as drawing a seed."""
    if (preparation := current.get()) is None:
        return make()
    if preparation.replayed == len(preparation.made):
        preparation.made.append(make())
    preparation.replayed += 1
    return cast(T, preparation.made[preparation.replayed - 1])


def awaited(key: Hashable, blocking: Callable[[], T], later: Callable[["Claim"], Awaitable[T]]) -> T:
    """The result of slow work, done once for each key: by `later` on the event loop, or else by `blocking` here."""
    if (preparation := current.get()) is None:
        return blocking()
    if key in preparation.results:
        if isinstance(result := preparation.results[key], InvalidInputError):
            raise InvalidInputError(str(result), result.field)  # here, where the callers may reword it
        return cast(T, result)

    async def wait() -> None:
        preparation.claim.try_resize(preparation.base)
        try:
            preparation.results[key] = await later(preparation.claim)
            preparation.base = preparation.claim.size
        except InvalidInputError as error:
            preparation.results[key] = error.with_traceback(None)

    raise NotYet(wait)
