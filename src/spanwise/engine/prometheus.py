"""Prometheus metrics, under vLLM's names so that its dashboards work."""

from collections.abc import Callable, Iterable

import prometheus_client as prometheus

from spanwise.engine.request import Request
from spanwise.engine.stat_logger import StatLogger
from spanwise.engine.stats import SchedulerStats

SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class EngineMetrics(StatLogger):
    """Records the engine's events in a Prometheus registry of its own."""

    def __init__(self, stats: Callable[[], SchedulerStats], model: str) -> None:
        self.registry = prometheus.CollectorRegistry()
        self._stats, self._model, self._counted_preemptions = stats, model, 0
        self._gauge("num_requests_running", "Requests that hold KV blocks.", lambda: stats().num_running_reqs)
        self._gauge("num_requests_waiting", "Requests waiting to be scheduled.", lambda: stats().num_waiting_reqs)
        self._gauge("kv_cache_usage_perc", "KV cache usage, from 0 to 1.", lambda: stats().kv_cache_usage)
        self._prompt_tokens = self._counter("prompt_tokens", "Prompt tokens processed.")
        self._generation_tokens = self._counter("generation_tokens", "Tokens generated.")
        self._preemptions = self._counter("num_preemptions", "Sequences preempted for KV blocks.")
        self._cache_queries = self._counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._cache_hits = self._counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._drafted = self._counter("spec_decode_num_draft_tokens", "Draft tokens proposed.")
        self._accepted = self._counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        ended = prometheus.Counter(
            "vllm:request_success", "Choices finished.", ["model_name", "finished_reason"], registry=self.registry
        )
        self._ended = {reason: ended.labels(model, reason) for reason in ("stop", "length", "abort", "error")}
        self._first_token = self._histogram("time_to_first_token_seconds", "Time to the first token.", SECONDS)
        self._between_tokens = self._histogram("inter_token_latency_seconds", "Time between tokens.", SECONDS)
        self._latency = self._histogram("e2e_request_latency_seconds", "Time from arrival to the end.", SECONDS)
        self._queue_time = self._histogram("request_queue_time_seconds", "Time until first scheduled.", SECONDS)
        self._prompt_sizes = self._histogram("request_prompt_tokens", "A request's prompt tokens.", TOKENS)
        self._output_sizes = self._histogram("request_generation_tokens", "A request's generated tokens.", TOKENS)

    def collect(self) -> Iterable[prometheus.Metric]:
        self._count_preemptions()
        return self.registry.collect()

    def started(self, request: Request) -> None:
        times, length = request.metrics, len(request.prompt)
        self._queue_time.observe((times.first_scheduled_time or 0) - times.arrival_time)
        self._prompt_tokens.inc(length)
        self._cache_queries.inc(length)
        self._cache_hits.inc(request.num_cached_tokens)

    def generated(self, request: Request, tokens: int, previous_time: float | None) -> None:
        self._generation_tokens.inc(tokens)
        histogram = self._first_token if previous_time is None else self._between_tokens
        histogram.observe((request.metrics.last_token_time or 0) - (previous_time or request.metrics.arrival_time))

    def speculated(self, drafted: int, accepted: int) -> None:
        self._drafted.inc(drafted)
        self._accepted.inc(accepted)

    def finished(self, request: Request) -> None:
        self._latency.observe((request.metrics.finished_time or 0) - request.metrics.arrival_time)
        self._prompt_sizes.observe(len(request.prompt))
        self._output_sizes.observe(request.generated)
        for sequence in request.sequences:
            self._ended[sequence.finish_reason or "abort"].inc()

    def _count_preemptions(self) -> None:
        if (new := self._stats().num_preemptions - self._counted_preemptions) > 0:
            self._counted_preemptions += new
            self._preemptions.inc(new)

    def _gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        gauge = prometheus.Gauge(f"vllm:{name}", meaning, ["model_name"], registry=self.registry)
        gauge.labels(self._model).set_function(read)

    def _counter(self, name: str, meaning: str) -> prometheus.Counter:
        return prometheus.Counter(f"vllm:{name}", meaning, ["model_name"], registry=self.registry).labels(self._model)

    def _histogram(self, name: str, meaning: str, buckets: list[float] | list[int]) -> prometheus.Histogram:
        histogram = prometheus.Histogram(
            f"vllm:{name}", meaning, ["model_name"], registry=self.registry, buckets=buckets
        )
        return histogram.labels(self._model)
