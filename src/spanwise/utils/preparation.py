"""How input processing claims memory, and waits for slow work such as fetching a URL.

Under a `Preparer`, that code must never block its thread. So the functions here may raise `NotYet`, and the `Preparer`
then waits on the event loop and retries from the start. Without one, as in `LLM`, memory is not counted and waits
block.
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

DEFAULT_BUDGET_BYTES = 1280 << 20
UNCOUNTED_SCRATCH = 8 << 20  # few threads prepare requests, so this much each needs no claim
HEAVY_BYTES = 16 << 20
SECONDS_BETWEEN_RESTS, SECONDS_OF_REST = 0.01, 0.0005


class NotYet(BaseException):
    """Asks for a retry after `wait()`. It is not an `Exception`, so that no handler mistakes it for bad input."""

    def __init__(self, wait: Callable[[], Awaitable[None]]) -> None:
        self.wait = wait


@dataclass
class Preparation:
    """The state of one request's input processing, which lasts across its attempts."""

    claim: "Claim"
    base: int
    """The bytes that outlast an attempt: those claimed before the first, and those fetched since."""
    held: int = 0
    """The bytes that the current attempt has claimed on top of `base`."""
    is_heavy: bool = False
    """Whether it runs on the thread pool for large inputs, where it delays no small one."""
    is_abandoned: bool = False
    results: dict[Hashable, Any] = field(default_factory=dict)
    made: list[Any] = field(default_factory=list)
    """The values that `once` has made. The current attempt has reused the first `replayed` of them."""
    replayed: int = 0
    rested_at: float = 0

    def take(self, size: int, field: str, is_heavy: bool = False) -> None:
        """Claims `size` more bytes, or raises `NotYet` to wait for room or to move to the pool for large inputs."""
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
            if not has_room:  # ask for twice what this attempt reached, so that there are only a few retries
                self.claim.try_resize(self.base)
                await self.claim.resize(max(wanted, min(wanted + self.held, self.claim.budget.max_claim)), field)

        raise NotYet(wait)


current: ContextVar[Preparation | None] = ContextVar("preparation", default=None)


def is_budgeted() -> bool:
    """Whether the calling code runs under a `Preparer`."""
    return current.get() is not None


def hold(size: int, field: str) -> None:
    """Claims bytes until the request ends. The error names `field` if they can never fit."""
    if (preparation := current.get()) is not None:
        preparation.take(size, field)


@contextlib.contextmanager
def scratch(size: int, field: str) -> Iterator[None]:
    """Claims bytes for the duration of a `with` block."""
    if (preparation := current.get()) is None or size <= UNCOUNTED_SCRATCH:
        yield
        return
    preparation.take(size, field)
    try:
        yield
    finally:
        preparation.held -= size


def mark_heavy() -> None:
    """Moves work that is slow, though it takes little memory, to the pool for large inputs. Call it in each round."""
    if (preparation := current.get()) is not None:
        preparation.take(0, "body", is_heavy=True)


def once(make: Callable[[], T]) -> T:
    """Calls `make` in the first attempt, and returns the same value in retries, as drawing a seed requires."""
    if (preparation := current.get()) is None:
        return make()
    if preparation.replayed == len(preparation.made):
        preparation.made.append(make())
    preparation.replayed += 1
    return cast(T, preparation.made[preparation.replayed - 1])


def awaited(key: Hashable, blocking: Callable[[], T], later: Callable[["Claim"], Awaitable[T]]) -> T:
    """Does slow work once for each `key`: by `later` on the event loop under a `Preparer`, or else by `blocking`."""
    if (preparation := current.get()) is None:
        return blocking()
    if key in preparation.results:
        if isinstance(result := preparation.results[key], InvalidInputError):
            raise InvalidInputError(str(result), result.field)  # raised here, so that callers can reword it
        return cast(T, result)

    async def wait() -> None:
        preparation.claim.try_resize(preparation.base)
        try:
            preparation.results[key] = await later(preparation.claim)
            preparation.base = preparation.claim.size
        except InvalidInputError as error:
            preparation.results[key] = error.with_traceback(None)

    raise NotYet(wait)
