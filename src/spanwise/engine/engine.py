"""The step loop: schedule, execute, read out, report."""

import copy
import itertools
import time
from collections import defaultdict
from collections.abc import Generator, Iterable
from concurrent import futures
from dataclasses import replace
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.core.readout import StepOutput, run_readouts
from spanwise.core.sequence import Companion, Sequence
from spanwise.engine import companions
from spanwise.engine.input_processor import InputProcessor
from spanwise.engine.request import Request
from spanwise.engine.scheduler import Scheduler
from spanwise.engine.speculation.config import SpeculativeConfig
from spanwise.engine.speculation.copy_runner import CopyRunner
from spanwise.engine.speculation.draft import DraftModelProposer, load_draft
from spanwise.engine.speculation.ngram import NgramProposer
from spanwise.engine.speculation.self_draft import SelfProposer
from spanwise.engine.speculation.speculator import Speculator
from spanwise.engine.stat_logger import StatLogger
from spanwise.engine.stats import SchedulerStats
from spanwise.engine.watchdog import Watchdog
from spanwise.engine.weight_control import WeightControl
from spanwise.kernels.dtypes import Array
from spanwise.kernels.writable import writable_tensors
from spanwise.loading.int4_copy import check_copyable, load_int4_copy
from spanwise.loading.loader import LoadedModel, load_model
from spanwise.options import EngineArgs
from spanwise.outputs import Output
from spanwise.prompts.parser import TokenizeOptions
from spanwise.runner.runner import ModelRunner
from spanwise.utils import checks, float_arrays
from spanwise.utils.lazy_imports import torch
from spanwise.utils.logs import logger, warn_once

SECONDS_TO_IDLE = 0.005  # when every sequence waits for another thread: new requests wait no longer than this


class Engine:
    """Runs requests on one model, a step at a time, as vLLM's `EngineCore` and `OutputProcessor` do together.

    One thread at a time may drive it. If a call is interrupted or raises, `reset` it.
    """

    def __init__(self, args: EngineArgs) -> None:
        with writable_tensors():
            self._load(copy.copy(args))  # the caller may go on to edit them

    def _load(self, args: EngineArgs) -> None:
        speculation = None if args.speculative_config is None else SpeculativeConfig.read(args.speculative_config)
        if speculation and speculation.method == "self":
            check_copyable(args)
        # The GPUs that are asked for may all be on other machines.
        own = replace(args, device="auto") if args.ranks_are_actors and args.device == "cuda" else args
        model = load_model(own)
        # The draft loads before the cache takes the rest of a GPU.
        draft = _draft(speculation, own, model) if speculation else None
        if speculation and draft and speculation.method == "self":  # it needs room for its weights, but no cache
            self.runner = ModelRunner(replace(model, gpu_bytes=model.gpu_bytes + draft.gpu_bytes), args, copies=[draft])
        else:
            self.runner = ModelRunner(model, args, draft)
        self.capacity = capacity = self.runner.capacity
        try:
            self.speculator = _speculator(speculation, own, self.runner, draft) if speculation else None
            self.input_processor = InputProcessor(args, model, capacity)
            self.scheduler = Scheduler(capacity)
        except BaseException:
            self.runner.close()
            raise
        self.requests: dict[str, Request] = {}
        self.weights = WeightControl(args.model, self.runner, self.speculator, self.input_processor.note_new_weights)
        self._held: list[Request] | None = None
        """The requests that have arrived during a pause, or None if the engine is not paused."""
        self._is_frozen = False
        self._fitted_version = 0
        """No started request is behind this `weights_version`."""
        self.stat_logger = StatLogger()
        self.watchdog = Watchdog(args, model, capacity)
        self._arrivals, self._epoch = itertools.count(), 0
        size = f"a cache of {self.runner.cache_bytes / 2**30:.2f} GiB ({capacity.max_tokens} tokens)"
        cache = size if capacity.blocks else "no cache, as an encoder needs none"
        logger.info(
            "%s on %s kernels, %d threads, with %s", args.model, model.kernels.name, model.kernels.threads, cache
        )
        if args.distributed_executor_backend == "ray" and not args.ranks_are_actors:
            logger.warning("With tensor_parallel_size=1 there are no ranks for Ray to place: the model runs here.")

    def add(self, *requests: Request) -> None:
        """Queues one caller's requests. Together they get the same share of the engine as any other caller's."""
        group = next(self._arrivals)
        for request in requests:
            if request.id in self.requests:
                raise InvalidInputError(f"request_id {request.id!r} is in use: choose another.", "request_id")
            self.requests[request.id] = request
            request.first.arrival, request.first.group = next(self._arrivals), group
            if self._held is None:
                self._start(request)
            else:
                self._held.append(request)
        if not self.weights.asleep and not self.is_paused and (obstacle := self.weights.obstacle()):
            warn_once("Requests are waiting. %s", obstacle)

    @property
    def has_work(self) -> bool:
        """Whether there is a step to take."""
        return len(self.scheduler.queue) > 0 and not self._is_frozen and self.weights.obstacle() is None

    @property
    def is_paused(self) -> bool:
        return self._held is not None

    def stats(self) -> SchedulerStats:
        """A snapshot of the load. Any thread may call this."""
        scheduler = self.scheduler
        running = len({sequence.request_id for sequence in scheduler.running.copy()})
        return SchedulerStats(
            num_running_reqs=running,
            num_waiting_reqs=max(0, len(self.requests) - running),
            kv_cache_usage=scheduler.pool.held / max(1, self.capacity.blocks),
            num_preemptions=scheduler.preemptions,
        )

    def started_ids(self) -> list[str]:
        """The ids of the open requests, without those that a pause holds back."""
        held = set(self._held or ())
        return [id for id, request in self.requests.items() if request not in held]

    def pause(self, freezes: bool) -> None:
        """Holds back new requests until `resume`. If it `freezes`, those that are open wait too."""
        self._held, self._is_frozen = self._held or [], freezes
        self.input_processor.forget_images()  # or held requests would take embeddings that new weights may outdate

    def resume(self) -> None:
        held, self._held, self._is_frozen = self._held or [], None, False
        for request in held:
            if self.requests.get(request.id) is request:
                self._start(request)

    def abort(self, request_id: str) -> Output | None:
        """Ends a request, if it is open, and gives its last output."""
        request = self.requests.get(request_id)
        return None if request is None else self._report(request, request.end("abort"))

    def step(self) -> list[Output]:
        """Schedules and runs one forward pass, and returns the outputs that are due."""
        self.runner.settle()
        if self._fitted_version != self.input_processor.weights_version and (failed := self._refit()):
            return failed
        with self.runner.loaded.kernels.stepping(), self.watchdog:
            return self._step()

    def _step(self) -> list[Output]:
        drafting = [] if self.speculator is None else self.speculator.propose(self.scheduler)
        step, sequences = self.scheduler.schedule()
        if not sequences and step.to_encode is None:
            awaited = [each.waits_for for each in self.scheduler.queue.first(self.capacity.max_num_seqs)]
            futures.wait(
                [each for each in awaited if each and not each.done()], SECONDS_TO_IDLE, futures.FIRST_COMPLETED
            )
        self.watchdog.allow(step)
        started, timer = time.time(), time.perf_counter()
        computed = self.runner.execute(step)
        if step.to_encode is not None and computed.encoded is not None:
            step.to_encode.set_embeddings(computed.encoded)
        for sequence in sequences:
            request = self.requests[sequence.request_id]
            if request.metrics.first_scheduled_time is None:
                request.metrics.first_scheduled_time = started
                self.stat_logger.started(request)
        checked = {sequence: len(sequence.draft_ids) for sequence in drafting if sequence in sequences}

        # Each accepted draft token is one more computed position, which readouts see as in a step of its own.
        outputs = []
        while sequences:
            outputs += self._read_out(sequences, computed)
            sequences = [
                sequence for sequence in sequences if sequence.draft_ids and self._accept_draft_token(sequence)
            ]
        if self.speculator is not None:
            self.speculator.proposer.time_step(step, sum(checked.values()), time.perf_counter() - timer)
        for sequence in drafting:
            self._finish_drafts(sequence, checked.get(sequence, 0))
        self.stat_logger.stepped()
        return outputs

    def run(self, requests: Iterable[Request]) -> Generator[Any, None, None]:
        """Steps an idle engine until these requests finish. If it is cut short, it holds nothing after."""
        self.weights.require()
        if self.requests:  # a second interrupt cut the last reset short
            self.reset()
        try:
            self.add(*requests)
            while self.requests:
                yield from self.step()
        except BaseException:
            self.reset()
            raise

    def embed_tokens(self, text_or_ids: Any, add_special_tokens: bool) -> "torch.Tensor":
        """Looks up input embeddings, `[tokens, hidden size]`. This only reads weights, so any thread may call it."""
        form = {"prompt" if isinstance(text_or_ids, str) else "prompt_token_ids": text_or_ids}
        if not len(prompt := self.input_processor.parser.read(form, TokenizeOptions(add_special_tokens))):
            raise InvalidInputError("There is nothing to embed: pass at least one token.", "text_or_ids")
        self.weights.require(needs_cache=False)
        rows = self.runner.embed([(prompt.spans, None)], with_extra=False)
        return torch.from_numpy(self.runner.loaded.kernels.download(rows))

    def unembed(self, states: Any, norm: bool, lora_request: Any) -> Array:
        """Applies the LM head to `[..., hidden size]` states, and returns `[..., vocabulary]` logits."""
        loaded, given = self.runner.loaded, float_arrays.as_tensor("states", states)
        if loaded.model.lm_head is None:
            raise checks.refusal(
                "model",
                f"{self.input_processor.parser.model} has no lm_head to unembed with",
                "use a model that generates",
            )
        if given.shape[-1:] != (width := loaded.shape.hidden_size,):
            raise checks.invalid("states", f"of shape [..., {width}]", list(given.shape))
        checks.choice("norm", norm, (True, False))
        adapter, rows = self.input_processor.adapters.load(lora_request), float_arrays.finite_copy("states", given)
        self.weights.require(needs_cache=False)
        self.runner.settle()
        with loaded.kernels.stepping():
            logits = self.runner.unembed(rows.reshape(-1, width), norm, adapter)
        return logits.reshape(*given.shape[:-1], loaded.shape.vocab_size)

    def load_weights(self, pairs: Any) -> set[str]:
        return self.weights.load(pairs, self._restart)

    def sleep(self, level: int) -> None:
        self.weights.sleep(level, self._restart)

    def forget_prefixes(self, preempts: bool = False) -> None:
        """Resets the prefix cache. With `preempts`, open requests lose their blocks too, and compute them again."""
        if preempts:
            self.scheduler.preempt_all()
            companions.restart(self.scheduler)
        self._epoch += 1  # or open requests would go on to publish what they built on the forgotten blocks
        self.scheduler.pool.forget()
        if self.speculator is not None:
            self.speculator.reset()
        self.input_processor.forget_images()
        if self.input_processor.score_cache is not None:
            self.input_processor.score_cache.clear()

    def reset(self) -> None:
        """Drops every request and all that is cached.

        An interrupt can land anywhere, even between publishing a block and computing it, so
        nothing is repaired: the bookkeeping is made anew.
        """
        self.scheduler = Scheduler(self.capacity, self.scheduler.preemptions)
        self.forget_prefixes()
        self.requests = {}

    def close(self) -> None:
        """Ends what the runner started, such as the other ranks' processes."""
        self.runner.close()

    def _start(self, request: Request) -> None:
        self._fitted_version = min(self._fitted_version, request.weights_version)
        # Negative epochs keep old embeddings' blocks from every request that was built under other weights.
        request.first.epoch = -1 - request.weights_version if self._has_stale_images(request) else self._epoch
        companions.enqueue(request.first, self.scheduler)

    def _restart(self) -> None:
        """Drops all that was computed with the weights so far. Open requests keep their tokens, and compute anew."""
        self.forget_prefixes(preempts=True)

    def _refit(self) -> list[Output]:
        """Fits open requests' adapters to new weights. Gives the last outputs of those for which that fails."""
        failed, version = [], self.input_processor.weights_version
        for request in [own for id in self.started_ids() if (own := self.requests[id]).weights_version != version]:
            try:
                self.input_processor.refit(request)
            except InvalidInputError as error:
                failed.append(self._report(request, request.end("error", str(error))))
        self._fitted_version = version
        return [output for output in failed if output]

    def _has_stale_images(self, request: Request) -> bool:
        """Whether a request was built as the weights changed, and so may hold image embeddings from the old ones."""
        if request.weights_version == self.input_processor.weights_version:
            return False
        sequences = (own for own in (request.first, request.first.companion) if own is not None)
        return any(tile.embeddings is not None for own in sequences for tile in own.prompt.tiles)

    def _read_out(self, sequences: list[Sequence], computed: StepOutput) -> list[Output]:
        run_readouts(sequences, computed)
        stepped = defaultdict(list)
        for sequence in sequences:
            request = self.requests[sequence.request_id]
            stepped[request].append(sequence)
            while sequence.forks:
                (fork := sequence.forks.pop(0)).overhead = sequence.overhead  # which its parent has measured since
                request.add_fork(fork)
        return [output for request, own in stepped.items() if (output := self._report(request, own))]

    def _accept_draft_token(self, sequence: Sequence) -> bool:
        """Accepts the next draft token if it equals the token that was just sampled, and returns whether it did."""
        has_token = sequence.finish_reason is None and sequence.waits_for is None
        is_right = has_token and sequence.output_ids[-1] == sequence.draft_ids[0]
        if is_right:
            del sequence.draft_ids[0]
            self.scheduler.confirm_draft_token(sequence)
        return is_right

    def _finish_drafts(self, sequence: Sequence, drafted: int) -> None:
        """Drops the rejected draft tokens with their blocks, and reports how many were accepted."""
        accepted, sequence.draft_ids = drafted - len(sequence.draft_ids), []
        if drafted and self.speculator is not None:
            self.scheduler.rewind(sequence, sequence.num_computed)
            self.speculator.learn(sequence, drafted, accepted)
            self.stat_logger.speculated(drafted, accepted)

    def _report(self, request: Request, sequences: list[Sequence]) -> Output | None:
        """Updates a request after a step: queues its forks, frees its finished sequences, and returns its output."""
        stepped = None if request.first.companion is None else sequences
        if stepped is not None:
            sequences = [sequence for sequence in sequences if not isinstance(sequence, Companion)]
        for sequence in sequences:
            if sequence.finish_reason == "error":
                sequences = request.end("error", sequence.stop_reason)
                break
        generated, previous_time = request.generated, request.metrics.last_token_time
        output = request.update(sequences) if sequences else None
        if request.generated > generated:
            self.stat_logger.generated(request, request.generated - generated, previous_time)
        while request.unqueued:  # first, as they share their parents' blocks
            if (fork := request.unqueued.pop(0)).finish_reason is None:
                companions.enqueue(fork, self.scheduler)
        for sequence in sequences:
            if sequence.finish_reason is not None:
                self.scheduler.remove(sequence)
                if sequence.waits_for is not None:
                    sequence.waits_for.cancel()
                if self.speculator is not None:
                    self.speculator.forget(sequence)
        if stepped is not None:
            companions.follow_step([*stepped, *sequences], self.scheduler)
        if not request.open:
            del self.requests[request.id]
            self.stat_logger.finished(request)
        return output


def _draft(config: SpeculativeConfig, args: EngineArgs, model: LoadedModel) -> LoadedModel | None:
    if model.model.lm_head is None:
        raise InvalidInputError(
            f"{args.model} cannot generate text: leave speculative_config out.", "speculative_config"
        )
    if config.method == "self":
        return load_int4_copy(args, model)
    return None if config.method == "ngram" else load_draft(config, args, model)


def _speculator(
    config: SpeculativeConfig, args: EngineArgs, runner: ModelRunner, draft: LoadedModel | None
) -> Speculator:
    if draft is None:
        return Speculator(config, NgramProposer(config.prompt_lookup_min, config.prompt_lookup_max))
    if config.method == "self":
        copy = CopyRunner(draft, runner, config.enforce_eager or args.enforce_eager)
        return Speculator(config, SelfProposer(config, copy))
    return Speculator(config, DraftModelProposer(config, args, runner.loaded, draft, runner.capacity))
