"""`AsyncLLM`, the asynchronous and streaming interface."""

import asyncio
import contextlib
import math
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from spanwise.cache.capacity import cache_bytes
from spanwise.cache.sharing import Footprint
from spanwise.compat.keywords import takes_vllm_keywords
from spanwise.compat.members import AsyncLLMMembers
from spanwise.core.errors import EngineAsleepError, EngineStoppedError
from spanwise.core.span import Encoded, Vectors
from spanwise.engine.background import SHUT_DOWN, BackgroundEngine
from spanwise.engine.engine import Engine
from spanwise.engine.input_processor import InputProcessor
from spanwise.engine.output_stream import OutputStream
from spanwise.engine.preparer import Preparer
from spanwise.engine.request import Request
from spanwise.engine.request_logger import RequestLogger
from spanwise.engine.stat_logger import StatLogger
from spanwise.engine.stats import SchedulerStats
from spanwise.engine.turns import Turns
from spanwise.inputs import PromptType, Weights
from spanwise.kernels.memory import release_gpu_memory
from spanwise.lora.request import LoRARequest
from spanwise.options import EngineArgs
from spanwise.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from spanwise.pooling_params import PoolingParams
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.sampling_params import SamplingParams
from spanwise.utils import checks
from spanwise.utils.budget import Budget
from spanwise.utils.lazy_imports import torch

T = TypeVar("T")
SECONDS_BETWEEN_CHECKS = 0.01  # of whether a pause's open requests have finished


class AsyncLLM(AsyncLLMMembers):
    """An engine that runs on its own thread, and serves any number of tasks and event loops.

    Most callers need only `generate` and `encode`. A front end such as the HTTP server builds its requests with
    `input_processor` and runs them with `submit`. It monitors the engine with `get_stats`, `set_stat_logger` and
    `health_problem`.
    """

    def __init__(
        self, engine_args: EngineArgs, *, request_logger: RequestLogger | None = None, turns: Turns | None = None
    ) -> None:
        """Engines that are given the same `turns` never step at once."""
        logs = getattr(engine_args, "enable_log_requests", False)
        self._request_logger = request_logger or (RequestLogger() if logs else None)
        background = BackgroundEngine(engine_args, turns)
        self._running: BackgroundEngine | None = background
        self._stop_cause = SHUT_DOWN
        self.engine_args = engine_args
        self.max_num_seqs = background.engine.capacity.max_num_seqs
        """How many sequences may run at once, after defaults were applied."""
        self._stop = weakref.finalize(self, background.stop)
        self._budget, self._preparer = Budget(self.input_processor.request_memory_bytes, refuses=False), Preparer()
        self._is_paused = False
        """Whether `pause_generation` was called. That pause outlasts the one that `sleep` makes for itself."""
        self._parsing: dict[object, str] = {}
        """The ids of requests whose prompts are still being processed. `abort` removes them."""

    @classmethod
    @takes_vllm_keywords
    def from_engine_args(
        cls,
        engine_args: EngineArgs,
        start_engine_loop: bool = True,
        usage_context: Any = None,
        *,
        request_logger: RequestLogger | None = None,
    ) -> Self:
        """Builds an engine. vLLM's `start_engine_loop` and `usage_context` are accepted and ignored."""
        return cls(engine_args, request_logger=request_logger)

    @takes_vllm_keywords
    def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: dict[str, Any] | None = None,
        trace_headers: Any = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Streams outputs as `sampling_params.output_kind` says. Closing or cancelling the generator aborts them.

        Nothing is traced, so vLLM's `trace_headers` changes nothing.
        """
        return self._run(
            InputProcessor.request, request_id, prompt, sampling_params, priority, tokenization_kwargs, lora_request
        )

    @takes_vllm_keywords
    def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams | None,
        request_id: str,
        lora_request: LoRARequest | None = None,
        trace_headers: Any = None,
        priority: int = 0,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Yields one pooling output, for `pooling_params.task` or else for the model's default task."""
        options = pooling_params, priority, tokenization_kwargs, lora_request
        return self._run(InputProcessor.pooling_request, request_id, prompt, *options)

    @takes_vllm_keywords
    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Aborts requests, each of which yields a last output with `finish_reason="abort"`. Unknown ids are ignored."""
        ids, background = [request_id] if isinstance(request_id, str) else list(request_id), self._background
        for ticket in [ticket for ticket, id in list(self._parsing.items()) if id in ids]:
            self._parsing.pop(ticket, None)
        await background.call(lambda: background.abort(ids))

    def embed_tokens(
        self, text_or_ids: "str | Sequence[int] | torch.Tensor", *, add_special_tokens: bool = True
    ) -> "torch.Tensor":
        """Looks up input embeddings, float32 `[tokens, hidden size]`, as `LLM.embed_tokens` does."""
        return self._background.engine.embed_tokens(text_or_ids, add_special_tokens)

    async def unembed(
        self, states: "torch.Tensor", norm: bool = False, *, lora_request: LoRARequest | None = None
    ) -> "torch.Tensor":
        """Gives the logits of `[..., hidden size]` states, as `LLM.unembed` does, between two steps."""
        return torch.from_numpy(await self.unembed_array(states, norm, lora_request=lora_request))

    async def unembed_array(
        self, states: Any, norm: bool = False, *, lora_request: LoRARequest | None = None
    ) -> NDArray[np.float32]:
        """`unembed`, as a NumPy array. It does not import PyTorch."""
        return await self._between_steps(lambda engine: engine.unembed(states, norm, lora_request))

    def get_tokenizer(self) -> Tokenizer:
        return self.input_processor.parser.require_tokenizer("get_tokenizer")

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """As `LLM.reset_prefix_cache`."""
        background = self._background
        await background.call(lambda: background.engine.forget_prefixes(reset_running_requests))
        return True

    async def load_weights(self, weights: Weights) -> set[str]:
        """Replaces tensors between two steps, as `LLM.load_weights` does. Open requests go on with the new weights.

        To send a model in several calls with no step between them, pause first.
        """
        return await self._between_steps(lambda engine: engine.load_weights(weights))

    async def sleep(self, level: int = 1, mode: Literal["abort", "wait", "keep"] = "keep") -> None:
        """Frees memory, as `LLM.sleep` does. Requests wait for `wake_up`, unless `mode` ends the open ones first."""
        checks.integer("level", level, 1, 2)
        holds, background = checks.choice("mode", mode, ("abort", "wait", "keep")) != "keep", self._background
        try:
            if holds:
                await self._pause(mode, insists=True)
            await self._between_steps(lambda engine: engine.sleep(level))
        finally:
            if holds and not self._is_paused and background.alive:
                await background.call(background.engine.resume)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._between_steps(lambda engine: engine.weights.wake_up(tags))

    async def is_sleeping(self) -> bool:
        return bool(self._background.engine.weights.asleep)

    async def pause_generation(
        self,
        *,
        mode: Literal["abort", "wait", "keep"] = "abort",
        wait_for_inflight_requests: bool = False,
        clear_cache: bool = True,
    ) -> None:
        """Has new requests wait for `resume_generation`. Open ones are aborted, waited for, or kept for later.

        `wait_for_inflight_requests` is vLLM's older way to ask for "wait". `clear_cache` resets the prefix cache.
        """
        checks.choice("mode", mode, ("abort", "wait") if wait_for_inflight_requests else ("abort", "wait", "keep"))
        was_paused, self._is_paused = self._is_paused, True
        try:
            await self._pause("wait" if wait_for_inflight_requests else mode)
        except EngineAsleepError:
            self._is_paused = was_paused
            raise
        if clear_cache:
            await self.reset_prefix_cache()

    async def resume_generation(self) -> None:
        self._is_paused = False
        await self._background.call(self._background.engine.resume)

    async def is_paused(self) -> bool:
        return self._background.engine.is_paused

    @property
    def input_processor(self) -> InputProcessor:
        """Validates prompts and parameters, and builds requests for `submit`. Any thread may use it."""
        return self._background.engine.input_processor

    @contextlib.contextmanager
    def submit(self, requests: Sequence[Request]) -> Iterator[OutputStream]:
        """Queues the requests as one scheduling group, and gives an asynchronous iterator over all their outputs.

        It must be entered on an event loop. Requests that are unfinished when the `with` block ends are aborted.
        """
        background = self._background
        self._log_inputs(requests)
        stream = background.submit(requests)
        del requests  # so that each is freed as soon as it finishes
        try:
            yield stream
        finally:
            background.release(stream)

    def get_stats(self) -> SchedulerStats:
        """The current load. It never waits for a step, and is all zeros after `shutdown`."""
        return SchedulerStats() if (running := self._running) is None else running.stats()

    def set_stat_logger(self, stat_logger: StatLogger) -> None:
        """Sets the one object that is told, on the engine's thread, as requests start, generate and finish."""
        self._background.engine.stat_logger = stat_logger

    @property
    def footprint(self) -> Footprint:
        """The memory of the weights and the KV cache, apart from what Ray's ranks hold."""
        args, engine = self.engine_args, self._background.engine
        loaded, ranks = engine.runner.loaded, 0 if args.ranks_are_actors else args.tensor_parallel_size
        cache, context = cache_bytes(args, engine.capacity) if ranks else (0, 0)
        if loaded.kernels.on_gpu:
            return Footprint(loaded.gpu_bytes, cache, context, gpu_total=loaded.kernels.gpu_bytes()[1])
        weights = sum(matrix.format.size * (ranks if matrix.is_shard else 1) for matrix in loaded.registry.matrices)
        return Footprint(weights, cache, context)

    @property
    def is_replaceable(self) -> bool:
        """Whether a new engine could take its place: it runs, is not paused or asleep, and has its first weights."""
        if (running := self._running) is None or not running.alive:
            return False
        engine = running.engine
        return not (engine.is_paused or engine.weights.asleep or engine.input_processor.weights_version)

    @property
    def health_problem(self) -> str | None:
        """Why the engine cannot take requests (it has stopped, or is stuck in a step), or None if it can."""
        if (running := self._running) is None:
            return self._stop_cause
        return running.engine.watchdog.stall_message if running.alive else running.stop_cause or SHUT_DOWN

    async def check_health(self) -> None:
        """Raises `RuntimeError` if the engine has stopped, or is stuck in a step."""
        if stall_message := self._background.engine.watchdog.stall_message:
            raise RuntimeError(stall_message)

    @property
    def is_running(self) -> bool:
        return self._running is not None and self._running.alive

    @property
    def errored(self) -> bool:
        return not self.is_running

    def shutdown(self, timeout: float | None = None) -> None:
        """Fails the unfinished requests, stops the engine's thread, and frees the weights and the KV cache.

        It first waits for the current step, unless that step is stuck or takes over `timeout` seconds.
        """
        running, self._running = self._running, None
        if self._stop.detach() and running is not None:
            self._stop_cause = running.stop_cause or SHUT_DOWN
            running.stop(math.inf if timeout is None else timeout)
        del running
        release_gpu_memory()

    close = shutdown

    @property
    def _background(self) -> BackgroundEngine:
        if (running := self._running) is None or not running.alive:
            raise EngineStoppedError((running and running.stop_cause) or "This AsyncLLM has stopped: make a new one.")
        return running

    async def _pause(self, mode: str, insists: bool = False) -> None:
        """Pauses the engine. A "wait" ends early if another caller resumes, unless `insists` has it pause again."""
        background, engine = self._background, self._background.engine

        def is_waiting() -> bool:
            if insists and not engine.is_paused:
                background.pause(mode)
            return engine.is_paused and bool(engine.started_ids())

        await background.call(lambda: background.pause(mode), may_refuse=True)
        while mode == "wait" and await background.call(is_waiting, may_refuse=True):
            await asyncio.sleep(SECONDS_BETWEEN_CHECKS)

    async def _between_steps(self, command: Callable[[Engine], T]) -> T:
        background = self._background
        return await background.call(lambda: command(background.engine), may_refuse=True)

    async def _run(self, build: Callable[..., Request], request_id: str, *arguments: Any) -> AsyncGenerator[Any, None]:
        background, ticket = self._background, object()
        self._parsing[ticket] = checks.text("request_id", request_id)
        with self._budget.claim() as claim:
            try:
                request = await self._preparer.run(
                    claim, build, background.engine.input_processor, request_id, *arguments
                )
            finally:
                aborted = self._parsing.pop(ticket, None) is None
            claim.settle()
            with self.submit([request]) as stream:
                stream.on_finished = claim.close  # a caller who reads late, or never, must not hold memory
                del request
                if aborted:
                    background.release(stream)
                async for output in stream:
                    yield output

    def _log_inputs(self, requests: Sequence[Request]) -> None:
        if self._request_logger is not None:
            for request in requests:
                prompt = request.prompt
                tensors = [span.rows for span in prompt.spans if isinstance(span, Vectors)]
                tiles = [span.tile for span in prompt.spans if isinstance(span, Encoded) and span.is_whole]
                tensors += [tensor for tile in tiles for tensor in tile.inputs().values()]
                ids = [token for token in prompt.token_ids if token is not None] or None
                self._request_logger.log_inputs(
                    request.id, prompt.text, ids, tensors, request.params, request.lora_request
                )
