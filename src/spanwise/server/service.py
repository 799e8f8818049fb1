"""What the routes share: the engine, the operator's settings, and the way from a body to requests."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Iterator

from spanwise.async_llm import AsyncLLM
from spanwise.engine.preparer import Preparer
from spanwise.engine.request_logger import RequestLogger
from spanwise.server.http import limits
from spanwise.server.http.errors import ApiError
from spanwise.server.metrics import PrometheusStatLogger
from spanwise.server.openai.adapters import ServedAdapters
from spanwise.server.options import ServerArgs
from spanwise.server.processors import ProcessorRegistry
from spanwise.utils.budget import Budget


class Service:
    def __init__(self, llm: AsyncLLM, args: ServerArgs, processors: ProcessorRegistry) -> None:
        self.llm, self.args = llm, args
        self.input_processor, self.parser = llm.input_processor, llm.input_processor.parser
        self.names = args.served_model_name or [self.parser.model]
        self.adapters = ServedAdapters(self.input_processor.adapters, self.names, args.lora_modules)
        self.budget, self.preparer = Budget(llm.engine_args.request_memory_bytes), Preparer()
        self.metrics = PrometheusStatLogger(llm, self.budget, self.names[0])
        llm.set_stat_logger(self.metrics)
        self.output_logger = RequestLogger(args.max_log_len) if args.enable_log_outputs else None
        self.created = int(time.time())
        self.open_requests = 0
        self.processors, self._serials = processors, itertools.count()
        self._unqueued: set[asyncio.Timeout] = set()

    @property
    def is_saturated(self) -> bool:
        """Whether requests wait for memory, or are refused for a full queue."""
        return bool(self.budget.waiting) or self.open_requests >= self.args.max_queued_requests

    def check_capacity(self) -> None:
        if problem := self.llm.health_problem:
            raise ApiError(503, problem)
        if self.open_requests >= self.args.max_queued_requests:
            raise ApiError(503, f"The queue is full, with {self.open_requests} prompts open: retry shortly.")

    @contextlib.contextmanager
    def admitted(self, prompts: int) -> Iterator[None]:
        """Counts them as open, unless the queue is full."""
        self.check_capacity()
        self.open_requests += prompts
        try:
            yield
        finally:
            self.open_requests -= prompts

    @contextlib.asynccontextmanager
    async def until_closed(self) -> AsyncIterator[None]:
        """For a request that the engine does not have yet, and so cannot end at shutdown."""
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
        """Ends each of those with a 503."""
        while self._unqueued:
            self._unqueued.pop().reschedule(0)

    def check_arrival(self, has_large_body: bool) -> None:
        """Those that are not queued yet take connections too. Small bodies have room to spare beyond large ones."""
        self.check_capacity()
        most = self.args.max_queued_requests + (1 if has_large_body else 3) * limits.SPARE_CONNECTIONS // 4
        if (count := self.open_requests + len(self._unqueued)) >= most:
            raise ApiError(503, f"The queue is full, with {count} requests open or arriving: retry shortly.")

    def request_id(self, response_id: str, index: int) -> str:
        """Clients choose reply ids, and may repeat them."""
        return f"{response_id}-{index}-{next(self._serials)}"
