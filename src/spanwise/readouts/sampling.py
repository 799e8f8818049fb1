"""Draws each next token from a sequence's newest position."""

import copy
import hashlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from spanwise.core.readout import Draw, LogitEdit, Readout, Scores, StepOutput
from spanwise.core.sequence import Sequence
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.readouts.adjustments import Adjustments
from spanwise.sampling_params import SamplingParams
from spanwise.utils.logs import logger

if TYPE_CHECKING:
    from spanwise.readouts.guide import Guide

GREEDY_BELOW, MIN_TEMPERATURE = 1e-5, 0.01
FORKS_PER_STEP = 32  # each copies a block table, so thousands at once would stall a step
GREEDY = Draw(0, 0, 1, 0, 0)
NO_TOKEN = "no token can be drawn: every one is banned, or the logits hold NaN"


@dataclass(frozen=True)
class SamplingPlan:
    """A request's parameters, with what the model and the engine add to them."""

    params: SamplingParams
    seed: int
    max_tokens: int
    eos_id: int | None
    ending_ids: frozenset[int]
    """The tokens that end a sequence: the stop ids and, unless they are ignored, every end-of-sequence id."""
    top_logprobs: int | None
    """How many of the likeliest tokens to score, or None for no logprobs at all."""
    logprobs_mode: str
    reports_candidates: bool = False


class Sampler(Readout):
    """One sequence's sampling state. `run` draws the next token of a whole batch."""

    stage = 3

    def __init__(self, plan: SamplingPlan, adjustments: Adjustments, guide: "Guide | None") -> None:
        self.scores: list[Scores] = []
        """The logprobs of the newest tokens, until the request takes them."""
        self.candidate_ids: list[Array] = []
        """For each token, those that it was drawn from, if the plan reports them."""
        self.cumulative = 0.0
        self.plan, self._adjustments, self.guide = plan, adjustments, guide
        self._started = False
        self._forking_index = 0
        """The index of the sample that is to fork the next ones."""
        self._pending_token: tuple[int, Scores | None] | None = None
        """A token that was drawn, and waits for the grammar to take it in."""
        self._draft_logits: list[tuple[int, Buffer]] = []
        """Draft tokens, each with the logits that follow it."""

    def due(self, sequence: Sequence) -> range:
        # Its token may end the sequence, so the other readouts must have caught up.
        if sequence.num_computed < (length := len(sequence)):
            return range(0)
        for other in sequence.readouts:
            if other is not self and other.due(sequence):
                return range(0)
        return range(length - 1, length)

    def backlog(self, sequence: Sequence, length: int) -> float:
        return 0  # its one row of logits is part of what any sequence in a step is charged

    def release(self) -> None:
        """Drops what only further tokens need. A request may hold thousands of finished samples."""
        self.guide, self._draft_logits = None, []
        self._adjustments.release()

    def fork(self) -> Self:
        other = copy.copy(self)
        other.scores, other._adjustments, other._draft_logits = list(self.scores), self._adjustments.clone(), []
        other.guide, other.candidate_ids = self.guide and self.guide.clone(), list(self.candidate_ids)
        return other

    @classmethod
    def run(cls, reads: list[tuple[Self, Sequence, range]], output: StepOutput) -> None:
        batch = []
        for sampler, sequence, _ in reads:
            if sequence.waits_for is not None:
                sampler._resume(sequence)
            elif (sequence.output_ids and sampler._started) or sampler._prepare(sequence):
                batch.append((sampler, sequence))
        if any(sequence.draft_ids or sampler._draft_logits for sampler, sequence in batch):
            cls._choose(batch, cls._newest_logits(batch, output), output)
        elif batch:
            for rows, logits in cls._logits(batch, output):
                cls._choose(batch[rows], logits, output)

    def draw(self, sequence: Sequence, ahead: int = 0) -> Draw:
        """How to draw the next token, or one `ahead` of it. Only the seed and the position count: there is no state."""
        params = self.plan.params
        if params.temperature < GREEDY_BELOW:
            return GREEDY
        key = f"{self.plan.seed + sequence.index} {len(sequence.output_ids) + ahead}".encode()
        uniform = (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 11) / 2**53
        temperature = max(params.temperature, MIN_TEMPERATURE)
        return Draw(temperature, min(params.top_k, 2**53), params.top_p, params.min_p, uniform)

    @classmethod
    def _logits(cls, batch: list[tuple[Self, Sequence]], output: StepOutput) -> Iterator[tuple[slice, Buffer]]:
        """Yields the logits to draw from, `[rows, vocabulary]`, for a slice of the batch at a time."""
        return output.logits_at([(own, range(own.num_computed - 1, own.num_computed)) for _, own in batch])

    @classmethod
    def _newest_logits(cls, batch: list[tuple[Self, Sequence]], output: StepOutput) -> Buffer:
        """The logits to draw from, `[batch, vocabulary]`, under speculative decoding.

        One matmul serves the newest position and the draft tokens', whose rows wait until they are confirmed.
        """
        if fresh := [(sampler, sequence) for sampler, sequence in batch if not sampler._draft_logits]:
            reads = [(own, range(len(own) - 1, len(own) + len(own.draft_ids))) for _, own in fresh]
            copies = [output.kernels.concat([logits]) for _, logits in output.logits_at(reads)]
            rows = (logits.rows(row, row + 1) for logits in copies for row in range(len(logits)))
            for sampler, sequence in fresh:
                sampler._draft_logits = [(token, next(rows)) for token in (-1, *sequence.draft_ids)]
        newest = [sampler._draft_logits.pop(0)[1] for sampler, _ in batch]
        return newest[0] if len(newest) == 1 else output.kernels.concat(newest)

    @classmethod
    def _choose(cls, batch: list[tuple[Self, Sequence]], logits: Buffer, output: StepOutput) -> None:
        """Draws a token for each row of `logits`, and offers it to its sequence."""
        raw, edits = cls._adjust(batch, logits, output)
        draws = [sampler.draw(sequence) for sampler, sequence in batch]
        tokens = output.kernels.adjust_and_sample(logits, edits, draws)
        scores = cls._report(batch, raw, logits, lambda row: [max(tokens[row], 0)], output)
        if batch[0][0].plan.reports_candidates:
            for (sampler, _), is_left in zip(batch, output.kernels.download(logits) > -math.inf, strict=True):
                sampler.candidate_ids.append(np.flatnonzero(is_left).astype(np.int32))
        for row, (sampler, sequence) in enumerate(batch):
            if sequence.finish_reason is None:
                sampler._offer(sequence, tokens[row], scores.get(row))

    @classmethod
    def _adjust(
        cls, batch: list[tuple[Self, Sequence]], logits: Buffer, output: StepOutput
    ) -> tuple[Buffer | None, list[LogitEdit]]:
        """Applies the grammars' masks and the logits processors to `logits`, `[batch, vocabulary]`, in place.

        Returns `(raw, edits)`. If logprobs are raw, `raw` is a copy of the rows that report them, with only the masks
        applied. `edits` are still to be applied, so that they can go to a GPU with the draws.
        """
        kernels, masks, reporting, adjusted = output.kernels, {}, [], []
        for row, (sampler, sequence) in enumerate(batch):
            sequence.overhead = 0
            if sampler.guide is not None:
                masks[row], sequence.overhead = sampler.guide.mask(), sampler.guide.seconds
            if sampler.plan.top_logprobs is not None:
                reporting.append(row)
            if sampler._adjustments.active:
                adjusted.append((row, sampler._adjustments, sequence))
                sequence.overhead += sampler._adjustments.seconds
        if masks:
            kernels.adjust_logits(logits, [LogitEdit(row, mask) for row, mask in masks.items()])
        is_raw = reporting and batch[0][0].plan.logprobs_mode.startswith("raw")
        raw = kernels.take_rows(logits, reporting) if is_raw else None

        edits = [adjustments.first_edit(row, sequence.output_ids) for row, adjustments, sequence in adjusted]
        if not (processed := [own for own in adjusted if own[1].processors]):
            return raw, edits
        kernels.adjust_logits(logits, edits)
        edits = []
        for row, adjustments, sequence in processed:
            began = time.thread_time()
            try:
                for processor in adjustments.processors:
                    processor.apply(sequence, kernels.as_tensor(logits)[row])
            except BaseException as error:
                fail(sequence, error)
            edits.append(adjustments.last_edit(row, sequence.output_ids, masks.get(row)))
            sequence.overhead += time.thread_time() - began
        return raw, edits

    @classmethod
    def _report(
        cls,
        batch: list[tuple[Self, Sequence]],
        raw: Buffer | None,
        logits: Buffer,
        chosen: Callable[[int], list[int]],
        output: StepOutput,
    ) -> dict[int, Scores]:
        """For each row that reports logprobs, scores its chosen tokens, `logprob_token_ids` and the likeliest ones."""
        plans = {row: sampler.plan for row, (sampler, _) in enumerate(batch) if sampler.plan.top_logprobs is not None}
        if not plans:
            return {}
        ids = [[*chosen(row), *(plan.params.logprob_token_ids or ())] for row, plan in plans.items()]
        tops = [plan.top_logprobs or 0 for plan in plans.values()]
        normalise = batch[0][0].plan.logprobs_mode.endswith("logprobs")
        found = output.score(
            output.kernels.take_rows(logits, list(plans)) if raw is None else raw, ids, tops, normalise
        )
        return dict(zip(plans, found, strict=True))

    def _prepare(self, sequence: Sequence) -> bool:
        """Once the prompt is computed, forks some of the request's other samples. Tells whether to draw a token.

        The last of them forks some more at its own first step, so few exist that have no slot.
        """
        try:
            if not self._started:
                self._started = True
                self._adjustments = self._adjustments.clone()  # the caller's own processors keep their state
            if sequence.index == self._forking_index:
                self._forking_index = min(sequence.index + FORKS_PER_STEP, self.plan.params.samples - 1)
                for index in range(sequence.index + 1, self._forking_index + 1):
                    sequence.fork(index)
        except BaseException as error:
            fail(sequence, error)
        else:
            if self.plan.max_tokens == 0:
                sequence.finish("length")
        return sequence.finish_reason is None

    def _offer(self, sequence: Sequence, token: int, scores: Scores | None) -> None:
        """Accepts a token now or, if the mask after it is likely to be slow, once another thread has computed that."""
        guide = self.guide
        if guide is None or token < 0 or token in self.plan.ending_ids:
            self._accept(sequence, token, scores)
        elif guide.is_costly:
            sequence.waits_for = guide.advance_later(token)
            self._pending_token, self._draft_logits = (token, scores), []
        else:
            self._accept(sequence, token, scores, lambda: guide.advance(token))

    def _resume(self, sequence: Sequence) -> None:
        """Accepts the token that was pending while another thread computed the mask after it."""
        advanced, held, sequence.waits_for, self._pending_token = sequence.waits_for, self._pending_token, None, None
        if advanced is not None and held is not None:
            self._accept(sequence, *held, advanced.result)

    def _accept(
        self, sequence: Sequence, token: int, scores: Scores | None, completes: Callable[[], bool] | None = None
    ) -> None:
        """Appends a token, and ends the sequence if it should. `completes` tells whether the token ends the grammar."""
        plan = self.plan
        if token < 0:
            return fail(sequence, ValueError(NO_TOKEN))
        sequence.output_ids.append(token)
        self._adjustments.record(token)
        if self._draft_logits and self._draft_logits[0][0] != token:
            self._draft_logits.clear()
        if scores is not None:
            self.scores.append(scores)
            self.cumulative += scores.values[0]
        if token in plan.ending_ids:
            return sequence.finish("stop", None if token == plan.eos_id else token)
        try:
            is_complete = completes is not None and completes()
        except ValueError as error:
            return fail(sequence, error)
        if is_complete:
            sequence.finish("stop")
        elif len(sequence.output_ids) >= plan.max_tokens:
            sequence.finish("length")


def fail(sequence: Sequence, error: BaseException) -> None:
    """Ends this sequence alone. On the main thread, an interrupt or an exit is the program's own."""
    if isinstance(error, KeyboardInterrupt | SystemExit) and threading.current_thread() is threading.main_thread():
        raise error
    cause = f"{type(error).__name__}: {error}"
    logger.warning("Request %r failed: %r", sequence.request_id, cause, exc_info=error.__traceback__ and error)
    sequence.finish("error", cause)
