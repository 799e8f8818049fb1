"""The metrics that a server gives at /metrics."""

from typing import Any

import prometheus_client as prometheus

from spanwise.async_llm import AsyncLLM
from spanwise.engine.generation_request import GenerationRequest
from spanwise.engine.prometheus import SECONDS, TOKENS, EngineMetrics
from spanwise.engine.request import Request
from spanwise.utils.budget import Budget

COUNTS = [0, 1, 2, 5, 10, 20]


class PrometheusStatLogger(EngineMetrics):
    """The engine's, with those of the server's queue and memory budget, and the others that vLLM's dashboards read."""

    def __init__(self, llm: AsyncLLM, budget: Budget, model: str) -> None:
        super().__init__(llm.get_stats, model)
        self._gauge("request_memory_bytes", "Bytes of the request memory budget in use.", lambda: budget.used)
        self._gauge("num_requests_waiting_for_memory", "Requests waiting for that memory.", lambda: budget.waiting)
        by_reason: dict[str, Any] = {"labelnames": ["model_name", "reason"], "registry": self.registry}
        waiting = prometheus.Gauge("vllm:num_requests_waiting_by_reason", "Requests waiting, by reason.", **by_reason)
        waiting.labels(model, "capacity").set_function(lambda: llm.get_stats().num_waiting_reqs)
        rejections = prometheus.Counter("vllm:admission_rejections", "Requests that met a full queue.", **by_reason)
        self.rejections = rejections.labels(model, "max_num_queued_reqs")
        self._describe_cache(llm)

        self._inference = self._histogram("request_inference_time_seconds", "Time from scheduling to the end.", SECONDS)
        self._prefill = self._histogram("request_prefill_time_seconds", "Of that, before the first token.", SECONDS)
        self._decode = self._histogram("request_decode_time_seconds", "Of that, after the first token.", SECONDS)
        self._preempted = self._histogram("request_num_preemptions", "A request's preemptions.", COUNTS)
        self._samples = self._histogram("request_params_n", "A request's n.", COUNTS[1:])
        self._max_tokens = self._histogram("request_params_max_tokens", "A request's max_tokens.", TOKENS)
        self._step_sizes = self._histogram("iteration_tokens_total", "Tokens that a step began or generated.", TOKENS)
        self._step_tokens, self._max_model_len = 0, llm.input_processor.parser.max_model_len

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
        info = prometheus.Info("vllm:cache_config", "The KV cache's settings.", registry=self.registry)
        info.info({name: str(value) for name, value in (cache | sizes).items()})
