"""What a route is given: one loaded model."""

import itertools
from contextlib import AbstractContextManager

from spanwise.async_llm import AsyncLLM
from spanwise.engine.request_logger import RequestLogger
from spanwise.replies.planner import ChatPlanner
from spanwise.server.admission import Admission
from spanwise.server.http.errors import ApiError
from spanwise.server.metrics import PrometheusStatLogger
from spanwise.server.openai.adapters import ServedAdapters
from spanwise.server.options import ServerArgs
from spanwise.server.processors import ProcessorRegistry
from spanwise.utils.budget import Budget


class Service:
    """A model's engine, with the operator's settings for it and its way into the server's queue."""

    def __init__(
        self,
        llm: AsyncLLM,
        args: ServerArgs,
        processors: ProcessorRegistry,
        adapters: ServedAdapters,
        admission: Admission,
        metrics: PrometheusStatLogger,
    ) -> None:
        self.llm, self.args, self.processors = llm, args, processors
        self.input_processor, self.parser = llm.input_processor, llm.input_processor.parser
        self.chat_planner = ChatPlanner(self.parser, args.tool_call_parser, args.reasoning_parser)
        self.names, self.adapters = adapters.base_names, adapters
        self.output_logger = RequestLogger(args.max_log_len) if args.enable_log_outputs else None
        self._admission, self._metrics, self._serials = admission, metrics, itertools.count()

    @property
    def budget(self) -> Budget:
        return self._admission.budget

    def check_health(self) -> None:
        """Raises a 503 if the engine has stopped, or is stuck."""
        if problem := self.llm.health_problem:
            raise ApiError(503, problem)

    def admitted(self, prompts: int) -> AbstractContextManager[None]:
        """Counts `prompts` prompts as open for the duration of a `with` block, or raises a 503 if they cannot run."""
        self.check_health()
        return self._admission.admitted(prompts, self._metrics.rejections)

    def request_id(self, response_id: str, index: int) -> str:
        """A unique id for one prompt's engine request. Clients choose response ids, and may repeat them."""
        return f"{response_id}-{index}-{next(self._serials)}"
