"""The metrics that a server gives at /metrics."""

from spanwise.async_llm import AsyncLLM
from spanwise.engine.prometheus import EngineMetrics
from spanwise.utils.budget import Budget


class PrometheusStatLogger(EngineMetrics):
    """The engine's, and those of the server's memory budget."""

    def __init__(self, llm: AsyncLLM, budget: Budget, model: str) -> None:
        super().__init__(llm.get_stats, model)
        self._gauge("request_memory_bytes", "Bytes of the request memory budget in use.", lambda: budget.used)
        self._gauge("num_requests_waiting_for_memory", "Requests waiting for that memory.", lambda: budget.waiting)
