"""The queue limit and the memory budget, which all of a server's models share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from prometheus_client import Counter

from spanwise.engine.preparer import Preparer
from spanwise.server.http import limits
from spanwise.server.http.errors import ApiError
from spanwise.utils.budget import Budget


class Admission:
    """Counts the open requests, and refuses those for which there is no room. Each refusal adds to `rejections`."""

    def __init__(self, max_queued_requests: int) -> None:
        self.budget = Budget(0)
        """The memory for requests. `ModelRegistry.start` replaces it, once the models' needs are known."""
        self.preparer = Preparer()
        self.open_requests = self._open_responses = 0
        self._max_queued = max_queued_requests
        self._unqueued: set[asyncio.Timeout] = set()

    @property
    def is_saturated(self) -> bool:
        """Whether requests are waiting for memory, or the queue is full."""
        return bool(self.budget.waiting) or self.open_requests >= self._max_queued

    @property
    def load(self) -> int:
        """How many HTTP requests are arriving, being prepared or on an engine, however many prompts each has."""
        return self._open_responses + len(self._unqueued)

    def check_arrival(self, has_large_body: bool, rejections: Counter) -> None:
        """Raises a 503 if too many requests are open or still uploading, as those take connections too.

        The limit is higher for small bodies, so that large uploads cannot shut them out.
        """
        self._check_queue(rejections)
        most = self._max_queued + (1 if has_large_body else 3) * limits.SPARE_CONNECTIONS // 4
        if (count := self.open_requests + len(self._unqueued)) >= most:
            rejections.inc()
            raise ApiError(503, f"The queue is full, with {count} requests open or arriving: retry shortly.")

    @contextlib.contextmanager
    def admitted(self, prompts: int, rejections: Counter) -> Iterator[None]:
        """Counts `prompts` prompts as open for the duration of a `with` block, or raises a 503 if there is no room."""
        self._check_queue(rejections)
        self.open_requests += prompts
        self._open_responses += 1
        try:
            yield
        finally:
            self.open_requests -= prompts
            self._open_responses -= 1

    @contextlib.asynccontextmanager
    async def until_closed(self) -> AsyncIterator[None]:
        """Makes a `with` block fail with a 503 at shutdown, for a request that has not reached an engine yet."""
        self._unqueued.add(deadline := asyncio.timeout(None))
        try:
            async with deadline:
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
            raise ApiError(503, "The server is being shut down: retry when it is back.") from None
        finally:
            self._unqueued.discard(deadline)

    def refuse_unqueued(self) -> None:
        """Fails every request that is inside `until_closed`."""
        while self._unqueued:
            self._unqueued.pop().reschedule(0)

    def _check_queue(self, rejections: Counter) -> None:
        if self.open_requests >= self._max_queued:
            rejections.inc()
            raise ApiError(503, f"The queue is full, with {self.open_requests} prompts open: retry shortly.")
