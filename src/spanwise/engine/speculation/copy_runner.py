"""Runs a copy of the target over the target's own KV cache."""

import math
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from spanwise.cache.group_manager import Copies
from spanwise.core.sequence import Sequence
from spanwise.core.span import Tokens
from spanwise.core.step import Run, Step
from spanwise.engine.scheduler import Scheduler
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import FLOAT32
from spanwise.loading.loader import LoadedModel
from spanwise.lora.adapter import Adapter
from spanwise.models.model import ComputeLogits
from spanwise.readouts.sampling import Sampler
from spanwise.runner.forward_cache import ForwardCache
from spanwise.runner.inputs import batch_inputs
from spanwise.runner.runner import ModelRunner
from spanwise.runner.tables import changes_head

# Fitted to how often the int4 copies of SmolLM2-135M and SmolLM2-1.7B agree with them.
ODDS_PER_LOGIT = 2.5  # greedy: the log odds of agreeing, for each unit of the best logit's lead
MIN_SAMPLED_CHANCE = 0.55  # sampled: the chance for the rarest tokens, which rises to 1 with their probability


class Prediction(NamedTuple):
    token: int
    """-1 if none could be drawn."""
    confidence: float
    """The chance that the target draws the same token after the same ones."""


class CopyRunner:
    """The copy reads the state that the target computed, so it needs no prefill, and sees images and embeddings.

    It writes only past a sequence's computed positions, in blocks that the sequence alone holds. Those positions never
    count as computed or reach the prefix cache until the target has written them again.
    """

    def __init__(self, copy: LoadedModel, target: ModelRunner, enforce_eager: bool) -> None:
        self.kernels, self._lm_head, self._target = copy.kernels, cast(ComputeLogits, copy.model.lm_head), target
        self._copy, self._max_rows = copy, None if enforce_eager else target.capacity.max_rows

    @cached_property
    def _forward(self) -> ForwardCache:
        return ForwardCache(self._copy, self._target.memory.layers, self._max_rows)

    def free_cache(self) -> None:
        """Drops its recorded passes, which hold the target's KV cache."""
        vars(self).pop("_forward", None)

    def predict(self, guesses: dict[Sequence, list[int]], scheduler: Scheduler) -> dict[Sequence, list[Prediction]]:
        """One pass: for each sequence, what follows its `draft_ids`, and then each of its n-gram `guesses`.

        The copy must have met all its tokens but the last. One that finds no free block is left out.
        Call `scheduler.rewind` afterwards, to return the blocks.
        """
        copies: Copies = []
        runs = {own: run for own, ids in guesses.items() if (run := _run(own, ids, scheduler, copies)) is not None}
        if copies:
            self._target.execute(Step((), tuple(copies)))
        if not runs:
            return {}
        embeddings = self._target.embed((run.spans, run.adapter) for run in runs.values())
        inputs = batch_inputs(tuple(runs.values()), self._target.memory, self._target.loaded.shape)
        (states,) = self._forward(embeddings, inputs, ())
        logits = self._logits(states, [run.adapter for run in runs.values() for _ in range(run.length)])
        # With the target's own uniform numbers, so that the two pick alike wherever they predict alike.
        draws = [
            Sampler.of(sequence).draw(sequence, len(sequence.draft_ids) + row)
            for sequence, run in runs.items()
            for row in range(run.length)
        ]
        tokens = self.kernels.sample(logits, draws)
        _, logprobs, _ = self.kernels.score(logits, np.array(tokens, np.int64).clip(0)[:, None], 2, True)
        predictions = (
            Prediction(token, _confidence(draw.temperature == 0, *own))
            for token, draw, own in zip(tokens, draws, logprobs.tolist(), strict=True)
        )
        return {sequence: [next(predictions) for _ in range(run.length)] for sequence, run in runs.items()}

    def _logits(self, states: Buffer, adapters: list[Adapter | None]) -> Buffer:
        """`[rows, vocabulary]` logits, by the copy's LM head, or by the target's if an adapter changes it."""
        if not changes_head(adapters):
            return self._lm_head(states)
        out = self.kernels.zeros((len(states), self._target.loaded.shape.vocab_size), FLOAT32)
        return self._target.tables.logits(states, adapters, out)


def _run(sequence: Sequence, guesses: list[int], scheduler: Scheduler, copies: Copies) -> Run | None:
    """A run of the sequence's last token, and of as many n-gram `guesses` as there are free blocks for."""
    cache, start, ids = scheduler.cache, len(sequence) + len(sequence.draft_ids) - 1, list[int]()
    for token in ((sequence.draft_ids or sequence.output_ids)[-1], *guesses):
        if cache.missing(sequence, stop := start + len(ids) + 1) > scheduler.pool.free:
            break
        cache.reserve(sequence, stop, copies)
        ids.append(token)
    if not ids:
        return None
    tables, positions = cache.tables_for_step(sequence, start), sequence.positions(start, start + len(ids))
    return Run(sequence.id, (Tokens(tuple(ids)),), start, len(ids), tables, positions, sequence.adapter, sequence.edits)


def _confidence(is_greedy: bool, drawn: float, best: float, second: float) -> float:
    """The chance that the target agrees, from the logprobs of the drawn token and of the two likeliest."""
    if is_greedy:
        return 1 / (1 + math.exp(ODDS_PER_LOGIT * (second - best)))
    return MIN_SAMPLED_CHANCE + (1 - MIN_SAMPLED_CHANCE) * math.exp(drawn)
