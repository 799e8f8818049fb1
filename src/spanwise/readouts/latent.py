"""Latent steps: before its first token, a sequence takes positions whose inputs it makes from its own last state."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from spanwise.core.readout import Readout, StepOutput
from spanwise.core.sequence import Sequence
from spanwise.core.span import Prompt, Vectors
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.readouts.sampling import Sampler, fail
from spanwise.utils import checks
from spanwise.utils.float_arrays import as_tensor, finite_copy


class LatentSteps(Readout):
    """Each step lengthens the prompt by a row, so to the cache and the scheduler it is like any embedding."""

    stage = 2  # a longer prompt keeps the sampler waiting

    def __init__(
        self, prompt: Prompt, steps: int, source: str | Callable[..., Any], top_k: int, max_length: int
    ) -> None:
        """`source` is `SamplingParams.latent_input`. The output is cut to what the steps leave of `max_length`."""
        self.steps = steps
        """The most steps to take. A callable `source` may stop sooner."""
        self._source, self._top_k = source, top_k
        self._prompt, self._max_length, self._is_done = prompt, max_length, False
        self._rows: Array = np.empty(0, np.float32)

    def due(self, sequence: Sequence) -> range:
        if self._is_done or sequence.num_computed < len(sequence):
            return range(0)
        if any(other.stage < self.stage and other.due(sequence) for other in sequence.readouts):
            return range(0)  # they read the prompt as it was given
        return range(len(sequence) - 1, len(sequence))

    def backlog(self, sequence: Sequence, length: int) -> float:
        return 0  # as a sampler's

    def fork(self) -> Self:
        return self  # forks come after its last step

    @classmethod
    def run(cls, reads: list[tuple[Self, Sequence, range]], output: StepOutput) -> None:
        kernels = output.kernels
        if plain := [read for read in reads if read[0]._source == "hidden"]:
            states = kernels.download(output.hidden_states([read[1:] for read in plain]))
            for (readout, sequence, _), state in zip(plain, states, strict=True):
                readout._append(sequence, state)
        if others := [read for read in reads if read[0]._source != "hidden"]:
            buffer = output.hidden_states([read[1:] for read in others])
            for rows, logits in output.logits(buffer, [sequence.adapter for _, sequence, _ in others]):
                for row, (readout, sequence, _) in enumerate(others[rows]):
                    own = buffer.rows(rows.start + row, rows.start + row + 1), logits.rows(row, row + 1)
                    readout._step(sequence, *own, output)

    def _step(self, sequence: Sequence, state: Buffer, logits: Buffer, output: StepOutput) -> None:
        if not callable(self._source):
            return self._append(sequence, self._soft_token(sequence, logits, output))
        try:  # it gets copies, so it may edit or keep them
            made = self._source(*(output.kernels.as_tensor(own)[0].clone() for own in (state, logits)))
            row = None if made is None else _checked_row(made, state.width)
        except BaseException as error:
            return fail(sequence, error)
        return self._end(sequence) if row is None else self._append(sequence, row)

    def _soft_token(self, sequence: Sequence, logits: Buffer, output: StepOutput) -> Array:
        """The likeliest tokens' embeddings, weighted by their probabilities among themselves."""
        ((ids, values, _),) = output.score(logits, [[0]], [min(self._top_k, logits.width)], normalise=False)
        weights = np.exp(np.array(values[1:]) - values[1])
        rows = output.kernels.download(output.embeddings(sequence, ids[1:]))
        mixed: Array = (rows * (weights / weights.sum())[:, None]).sum(0)
        return mixed

    def _append(self, sequence: Sequence, row: Array) -> None:
        """Lengthens the prompt by one embedding, `[hidden]`."""
        taken = sequence.num_latent
        if taken == len(self._rows):
            self._rows = np.resize(self._rows, (2 * taken + 16, len(row)))
        self._rows[taken] = row
        sequence.extend_prompt(replace(self._prompt, spans=(*self._prompt.spans, Vectors(self._rows[: taken + 1]))))
        if sequence.num_latent == self.steps:
            self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        """Lets the sampler start, with no more tokens than the context now has room for."""
        self._is_done, sampler = True, Sampler.of(sequence)
        sampler.plan = replace(sampler.plan, max_tokens=min(sampler.plan.max_tokens, self._max_length - len(sequence)))


def _checked_row(made: Any, width: int) -> Array:
    field = "latent_input's result"
    if tuple((row := as_tensor(field, made)).shape) not in ((width,), (1, width)):
        raise checks.invalid(field, f"None, or a tensor of shape [{width}]", list(row.shape))
    return finite_copy(field, row).reshape(width)
