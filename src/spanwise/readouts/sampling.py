"""Draws each next token from a sequence's newest position."""

import copy
import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from torch import Tensor

from spanwise.core.logs import logger
from spanwise.core.readout import Draw, Head, Readout, Scores
from spanwise.core.sampling_params import SamplingParams
from spanwise.core.sequence import Sequence
from spanwise.readouts.adjustments import Adjustments

if TYPE_CHECKING:
    from spanwise.readouts.grammars import Guide

GREEDY_BELOW, LEAST_TEMPERATURE = 1e-5, 0.01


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
    """How many of the likeliest tokens to report, or None for no logprobs at all."""
    logprobs_mode: str


class Sampler(Readout):
    stage = 2

    def __init__(self, plan: SamplingPlan, adjustments: Adjustments, guide: "Guide | None") -> None:
        self.scores: list[Scores] = []
        self.plan, self._adjustments, self.guide = plan, adjustments, guide
        self._started = False

    def due(self, sequence: Sequence) -> range:
        # Its token may end the sequence, so the other readouts must have caught up.
        length = len(sequence)
        if sequence.computed < length or any(other is not self and other.due(sequence) for other in sequence.readouts):
            return range(0)
        return range(length - 1, length)

    def fork(self) -> Self:
        other = copy.copy(self)
        other.scores, other._adjustments = list(self.scores), self._adjustments.clone()
        other.guide = self.guide and self.guide.clone()
        return other

    @classmethod
    def run(cls, reads: list[tuple[Self, Sequence, range]], head: Head) -> None:
        for sampler, sequence, _ in reads:
            sampler._prepare(sequence)
        if reads := [read for read in reads if read[1].finish_reason is None]:
            for rows, logits in head.logits(head.states([(sequence, newest) for _, sequence, newest in reads])):
                cls._sample([(sampler, sequence) for sampler, sequence, _ in reads[rows]], logits, head)

    @classmethod
    def _sample(cls, batch: list[tuple[Self, Sequence]], logits: Tensor, head: Head) -> None:
        reporting = [row for row, (sampler, _) in enumerate(batch) if sampler.plan.top_logprobs is not None]
        mode = batch[0][0].plan.logprobs_mode
        for row, (sampler, _) in enumerate(batch):
            if sampler.guide is not None:
                sampler.guide.apply(logits[row])
        raw = logits[reporting] if reporting and mode.startswith("raw") else None

        for row, (sampler, sequence) in enumerate(batch):
            try:
                if sampler._adjustments.active:
                    sampler._adjustments.apply(sequence, logits[row], sampler.guide)
            except Exception as error:
                _fail(sequence, error)
        tokens = head.sample(logits, [sampler._draw(sequence) for sampler, sequence in batch])

        scores: dict[int, Scores] = {}
        if reporting:
            plans = {row: batch[row][0].plan for row in reporting}
            ids = [[max(tokens[row], 0), *(plan.params.logprob_token_ids or ())] for row, plan in plans.items()]
            tops = [plan.top_logprobs or 0 for plan in plans.values()]
            found = head.score(logits[reporting] if raw is None else raw, ids, tops, mode.endswith("logprobs"))
            scores = dict(zip(reporting, found, strict=True))
        for index, (sampler, sequence) in enumerate(batch):
            if sequence.finish_reason is None:
                sampler._accept(sequence, tokens[index], scores.get(index))

    def _prepare(self, sequence: Sequence) -> None:
        """Once the prompt is computed, a request's one sequence becomes its n."""
        if not self._started:
            self._started = True
            try:
                self._adjustments = self._adjustments.clone()  # the caller's own processors keep their state
                for index in range(1, self.plan.params.n):
                    sequence.fork(index)
            except Exception as error:
                return _fail(sequence, error)
        if self.plan.max_tokens == 0:
            sequence.finish("length")

    def _draw(self, sequence: Sequence) -> Draw:
        params = self.plan.params
        if params.temperature < GREEDY_BELOW:
            return Draw(0, 0, 1, 0, 0)
        # No generator state: the draw depends on the seed and the output position alone.
        key = f"{self.plan.seed + sequence.index} {len(sequence.output_ids)}".encode()
        uniform = (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 11) / 2**53
        temperature = max(params.temperature, LEAST_TEMPERATURE)
        return Draw(temperature, min(params.top_k, 2**53), params.top_p, params.min_p, uniform)

    def _accept(self, sequence: Sequence, token: int, scores: Scores | None) -> None:
        plan = self.plan
        if token < 0:
            return _fail(sequence, ValueError("no token can be drawn: every one is banned, or the logits hold NaN"))
        sequence.output_ids.append(token)
        self._adjustments.record(token)
        if scores is not None:
            self.scores.append(scores)
        if token in plan.ending_ids:
            return sequence.finish("stop", None if token == plan.eos_id else token)
        try:
            is_complete = self.guide is not None and self.guide.advance(token)
        except ValueError as error:
            return _fail(sequence, error)
        if is_complete:
            sequence.finish("stop")
        elif len(sequence.output_ids) >= plan.max_tokens:
            sequence.finish("length")


def _fail(sequence: Sequence, error: Exception) -> None:
    cause = f"{type(error).__name__}: {error}"
    logger.warning("Request %r failed: %r", sequence.request_id, cause, exc_info=error.__traceback__ and error)
    sequence.finish("error", cause)
