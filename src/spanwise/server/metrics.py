"""Prometheus metrics, under vLLM's names so that its dashboards work."""

from collections.abc import Callable

import prometheus_client as prometheus

from spanwise.engine.engine import Engine
from spanwise.engine.observer import Observer
from spanwise.engine.request import Request
from spanwise.utils.budget import Budget

SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics(Observer):
    def __init__(self, engine: Engine, budget: Budget, model: str) -> None:
        self.registry = prometheus.CollectorRegistry()
        self._engine, self._model = engine, model
        self._counted = (engine.scheduler, 0)
        self._gauge("num_requests_running", "Requests that hold cache blocks.", self.running)
        self._gauge("num_requests_waiting", "Requests that wait for their turn.", self.waiting)
        self._gauge("kv_cache_usage_perc", "The share of cache blocks held, from 0 to 1.", self.cache_usage)
        self._gauge("request_memory_bytes", "What open requests have claimed of their budget.", lambda: budget.used)
        self._gauge("num_requests_waiting_for_memory", "Requests that wait for room in it.", lambda: budget.waiting)
        self._prompt_tokens = self._counter("prompt_tokens", "Prompt positions taken in.")
        self._generation_tokens = self._counter("generation_tokens", "Tokens generated.")
        self._preemptions = self._counter("num_preemptions", "Sequences that lost their blocks to another.")
        self._cache_queries = self._counter("prefix_cache_queries", "Prompt positions looked for in the cache.")
        self._cache_hits = self._counter("prefix_cache_hits", "Prompt positions found in the cache.")
        self._guessed = self._counter("spec_decode_num_draft_tokens", "Tokens guessed ahead.")
        self._accepted = self._counter("spec_decode_num_accepted_tokens", "Guessed tokens that were right.")
        ended = prometheus.Counter(
            "vllm:request_success", "Choices finished.", ["model_name", "finished_reason"], registry=self.registry
        )
        self._ended = {reason: ended.labels(model, reason) for reason in ("stop", "length", "abort", "error")}
        self._first_token = self._histogram("time_to_first_token_seconds", "From arrival to a token.", SECONDS)
        self._between_tokens = self._histogram("inter_token_latency_seconds", "From token to token.", SECONDS)
        self._latency = self._histogram("e2e_request_latency_seconds", "From arrival to the end.", SECONDS)
        self._queue_time = self._histogram("request_queue_time_seconds", "From arrival to the first step.", SECONDS)
        self._prompt_sizes = self._histogram("request_prompt_tokens", "A request's prompt positions.", TOKENS)
        self._output_sizes = self._histogram("request_generation_tokens", "A request's generated tokens.", TOKENS)

    def running(self) -> int:
        return len({sequence.request_id for sequence in self._engine.scheduler.running.copy()})

    def waiting(self) -> int:
        return max(0, len(self._engine.requests) - self.running())

    def cache_usage(self) -> float:
        return self._engine.scheduler.pool.held / max(1, self._engine.capacity.blocks)

    def exposition(self) -> bytes:
        scheduler, (counted_in, counted) = self._engine.scheduler, self._counted
        self._counted = (scheduler, scheduler.preemptions)
        self._preemptions.inc(self._counted[1] - (counted if counted_in is scheduler else 0))
        return prometheus.generate_latest(self.registry)

    def started(self, request: Request) -> None:
        times, length = request.metrics, len(request.first.prompt)
        self._queue_time.observe((times.first_scheduled_time or 0) - times.arrival_time)
        self._prompt_tokens.inc(length)
        self._cache_queries.inc(length)
        self._cache_hits.inc(request.first.num_cached or 0)

    def generated(self, request: Request, tokens: int, previous_time: float | None) -> None:
        self._generation_tokens.inc(tokens)
        histogram = self._first_token if previous_time is None else self._between_tokens
        histogram.observe((request.metrics.last_token_time or 0) - (previous_time or request.metrics.arrival_time))

    def speculated(self, guessed: int, accepted: int) -> None:
        self._guessed.inc(guessed)
        self._accepted.inc(accepted)

    def finished(self, request: Request) -> None:
        self._latency.observe((request.metrics.finished_time or 0) - request.metrics.arrival_time)
        self._prompt_sizes.observe(len(request.first.prompt))
        self._output_sizes.observe(request.generated)
        for sequence in request.sequences:
            self._ended[sequence.finish_reason or "abort"].inc()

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
