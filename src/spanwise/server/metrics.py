"""The metrics that a server gives at /metrics."""

from collections.abc import Callable, Iterable
from typing import Any

import prometheus_client as prometheus

from spanwise.async_llm import AsyncLLM
from spanwise.engine.generation_request import GenerationRequest
from spanwise.engine.prometheus import SECONDS, TOKENS, EngineMetrics
from spanwise.engine.request import Request
from spanwise.engine.stats import SchedulerStats
from spanwise.utils.budget import Budget

COUNTS = [0, 1, 2, 5, 10, 20]


class PrometheusStatLogger(EngineMetrics):
    """`EngineMetrics`, plus the others that vLLM's dashboards read. Counts carry over when a model is reloaded."""

    def __init__(self, model: str) -> None:
        self._llm: AsyncLLM | None = None
        super().__init__(lambda: SchedulerStats() if (llm := self._llm) is None else llm.get_stats(), model)
        self._gauge("model_loaded", "1 while the model is in memory.", lambda: self._llm is not None)
        by_reason: dict[str, Any] = {"labelnames": ["model_name", "reason"], "registry": self.registry}
        waiting = prometheus.Gauge("vllm:num_requests_waiting_by_reason", "Requests waiting, by reason.", **by_reason)
        waiting.labels(model, "capacity").set_function(lambda: self._stats().num_waiting_reqs)
        rejections = prometheus.Counter("vllm:admission_rejections", "Requests that met a full queue.", **by_reason)
        self.rejections = rejections.labels(model, "max_num_queued_reqs")
        info = prometheus.Info("vllm:cache_config", "The KV cache's settings.", ["model_name"], registry=self.registry)
        self._cache_info = info.labels(model)

        self._inference = self._histogram("request_inference_time_seconds", "Time from scheduling to the end.", SECONDS)
        self._prefill = self._histogram("request_prefill_time_seconds", "Of that, before the first token.", SECONDS)
        self._decode = self._histogram("request_decode_time_seconds", "Of that, after the first token.", SECONDS)
        self._preempted = self._histogram("request_num_preemptions", "A request's preemptions.", COUNTS)
        self._samples = self._histogram("request_params_n", "A request's n.", COUNTS[1:])
        self._max_tokens = self._histogram("request_params_max_tokens", "A request's max_tokens.", TOKENS)
        self._step_sizes = self._histogram("iteration_tokens_total", "Tokens that a step began or generated.", TOKENS)
        self._step_tokens = self._max_model_len = 0

    def attach(self, llm: AsyncLLM) -> None:
        """Begins to record an engine."""
        self._counted_preemptions, self._max_model_len = 0, llm.input_processor.parser.max_model_len
        self._describe_cache(llm)
        llm.set_stat_logger(self)
        self._llm = llm

    def detach(self) -> None:
        self._count_preemptions()
        self._llm = None

    def watch_budget(self, budget: Callable[[], Budget]) -> None:
        """Adds the gauges of the server's memory budget."""
        self._gauge("request_memory_bytes", "Bytes of the request memory budget in use.", lambda: budget().used)
        self._gauge("num_requests_waiting_for_memory", "Requests waiting for that memory.", lambda: budget().waiting)

    def started(self, request: Request) -> None:
        super().started(request)
        self._step_tokens += len(request.prompt) - request.num_cached_tokens

    def generated(self, request: Request, tokens: int, previous_time: float | None) -> None:
        super().generated(request, tokens, previous_time)
        self._step_tokens += tokens

    def stepped(self) -> None:
        if self._step_tokens:
            self._step_sizes.observe(self._step_tokens)
            self._step_tokens = 0

    def finished(self, request: Request) -> None:
        super().finished(request)
        times = request.metrics
        if (scheduled := times.first_scheduled_time) and (end := times.last_token_time or times.finished_time):
            self._inference.observe(end - scheduled)
            self._prefill.observe((times.first_token_time or end) - scheduled)
            self._decode.observe(end - (times.first_token_time or end))
        self._preempted.observe(sum(sequence.num_preemptions for sequence in request.sequences))
        if isinstance(request, GenerationRequest):
            self._samples.observe(request.params.n)
            room, asked = self._max_model_len - len(request.prompt), request.params.max_tokens
            self._max_tokens.observe(room if asked is None else min(asked, room))

    def _describe_cache(self, llm: AsyncLLM) -> None:
        cache, capacity = vars(llm.vllm_config.cache_config), llm.input_processor.capacity
        tokens = capacity.max_tokens if capacity.blocks else 0
        sizes = {"kv_cache_size_tokens": tokens, "kv_cache_max_concurrency": tokens / capacity.max_model_len}
        self._cache_info.info({name: str(value) for name, value in (cache | sizes).items()})


class _Merged:
    """Several models' metrics. Prometheus wants each family once, with all its samples."""

    def __init__(self, loggers: Iterable[EngineMetrics]) -> None:
        self._loggers = loggers

    def collect(self) -> Iterable[prometheus.Metric]:
        families: dict[str, prometheus.Metric] = {}
        for family in (family for each in self._loggers for family in each.collect()):
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        return families.values()


def exposition(loggers: Iterable[EngineMetrics]) -> bytes:
    """The metrics of these models, in Prometheus' text format."""
    return prometheus.generate_latest(_Merged(loggers))
