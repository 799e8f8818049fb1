"""The state that all routes share, and the admission of requests."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Iterator

from spanwise.async_llm import AsyncLLM
from spanwise.engine.preparer import Preparer
from spanwise.engine.request_logger import RequestLogger
from spanwise.replies.planner import ChatPlanner
from spanwise.server.http import limits
from spanwise.server.http.errors import ApiError
from spanwise.server.metrics import PrometheusStatLogger
from spanwise.server.openai.adapters import ServedAdapters
from spanwise.server.options import ServerArgs
from spanwise.server.processors import ProcessorRegistry
from spanwise.utils.budget import Budget


class Service:
    """The engine, the operator's settings, the memory budget and the count of open requests."""

    def __init__(self, llm: AsyncLLM, args: ServerArgs, processors: ProcessorRegistry) -> None:
        self.llm, self.args = llm, args
        self.input_processor, self.parser = llm.input_processor, llm.input_processor.parser
        self.chat_planner = ChatPlanner(self.parser, args.tool_call_parser, args.reasoning_parser)
        self.names = args.served_model_name or [self.parser.model]
        self.adapters = ServedAdapters(self.input_processor.adapters, self.names, args.lora_modules)
        self.budget, self.preparer = Budget(self.input_processor.request_memory_bytes), Preparer()
        self.metrics = PrometheusStatLogger(llm, self.budget, self.names[0])
        llm.set_stat_logger(self.metrics)
        self.output_logger = RequestLogger(args.max_log_len) if args.enable_log_outputs else None
        self.created = int(time.time())
        self.open_requests = self._open_responses = 0
        self.processors, self._serials = processors, itertools.count()
        self._unqueued: set[asyncio.Timeout] = set()

    @property
    def is_saturated(self) -> bool:
        """Whether requests are waiting for memory, or the queue is full."""
        return bool(self.budget.waiting) or self.open_requests >= self.args.max_queued_requests

    @property
    def load(self) -> int:
        """How many HTTP requests are arriving, being prepared or on the engine, however many prompts each has."""
        return self._open_responses + len(self._unqueued)

    def check_capacity(self) -> None:
        """Raises a 503 if the engine is unhealthy or the queue is full."""
        if problem := self.llm.health_problem:
            raise ApiError(503, problem)
        if self.open_requests >= self.args.max_queued_requests:
            self.metrics.rejections.inc()
            raise ApiError(503, f"The queue is full, with {self.open_requests} prompts open: retry shortly.")

    @contextlib.contextmanager
    def admitted(self, prompts: int) -> Iterator[None]:
        """Counts `prompts` prompts as open for the duration of a `with` block, or raises a 503 if there is no room."""
        self.check_capacity()
        self.open_requests += prompts
        self._open_responses += 1
        try:
            yield
        finally:
            self.open_requests -= prompts
            self._open_responses -= 1

    @contextlib.asynccontextmanager
    async def until_closed(self) -> AsyncIterator[None]:
        """Makes a `with` block fail with a 503 at shutdown. It is for requests that the engine does not have yet."""
        self._unqueued.add(deadline := asyncio.timeout(None))
        try:
            async with deadline:
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
            raise ApiError(503, "The engine was shut down.") from None
        finally:
            self._unqueued.discard(deadline)

    def refuse_unqueued(self) -> None:
        """Fails every request that is inside `until_closed`."""
        while self._unqueued:
            self._unqueued.pop().reschedule(0)

    def check_arrival(self, has_large_body: bool) -> None:
        """Raises a 503 if too many requests are open or still uploading, as those take connections too.

        The limit is higher for small bodies, so that large uploads cannot shut them out.
        """
        self.check_capacity()
        most = self.args.max_queued_requests + (1 if has_large_body else 3) * limits.SPARE_CONNECTIONS // 4
        if (count := self.open_requests + len(self._unqueued)) >= most:
            self.metrics.rejections.inc()
            raise ApiError(503, f"The queue is full, with {count} requests open or arriving: retry shortly.")

    def request_id(self, response_id: str, index: int) -> str:
        """A unique id for one prompt's engine request. Clients choose response ids, and may repeat them."""
        return f"{response_id}-{index}-{next(self._serials)}"
