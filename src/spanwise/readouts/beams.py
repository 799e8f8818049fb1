"""A beam proposes next tokens, where a sampler would draw one."""

import math
from collections.abc import Generator
from concurrent.futures import Future
from typing import NamedTuple, Self

from spanwise.core.readout import Scores, StepOutput
from spanwise.core.sequence import Sequence
from spanwise.kernels.buffer import Buffer
from spanwise.readouts.sampling import Sampler

PROPOSED = "proposed"
"""The finish reason of a beam that has its candidates. Those that are selected go on as its forks."""


class Candidate(NamedTuple):
    """A next token for a beam, with the beam's cumulative logprob if it takes that token."""

    cumulative: float
    token: int
    scores: Scores | None


class Beam(Sampler):
    """Ends its sequence at each step, with `2 * width` candidates for the request to select from."""

    candidates: tuple[Candidate, ...] = ()

    @classmethod
    def _choose(cls, batch: list[tuple[Self, Sequence]], logits: Buffer, output: StepOutput) -> None:
        raw, edits = cls._adjust(batch, logits, output)
        likeliest = output.kernels.adjust_and_sample(logits, edits, [beam.draw(sequence) for beam, sequence in batch])
        counts = [min(2 * beam.plan.params.width, logits.width) for beam, _ in batch]
        ranked = output.score(logits, [[0]] * len(batch), counts)
        reports = cls._report(batch, raw, logits, lambda row: ranked[row].ids[1:], output)
        for row, (beam, sequence) in enumerate(batch):
            if sequence.finish_reason is None:
                sequence.finish(PROPOSED)
                beam.candidates = tuple(
                    Candidate(beam.cumulative + gain, token, _one_of(reports.get(row), at, counts[row]))
                    for at, (token, gain) in enumerate(zip(ranked[row].ids[1:], ranked[row].values[1:], strict=True))
                    if gain > -math.inf and likeliest[row] >= 0
                )

    @classmethod
    def branch(cls, parent: Sequence, candidate: Candidate, index: int) -> Generator[Future[bool], None, Sequence]:
        """Makes the sequence that goes on with this candidate, or ends with it. Yields what it must wait for."""
        child = parent.copy(index)
        beam = cls.of(child)
        beam._offer(child, candidate.token, candidate.scores)
        if child.waits_for is not None:
            yield child.waits_for
            beam._resume(child)
        beam.cumulative, beam.candidates = candidate.cumulative, ()
        return child

    def _resume(self, sequence: Sequence) -> None:
        if self._pending_token is None:  # it waited on behalf of its request, whose selection can now go on
            sequence.finish(PROPOSED)
        super()._resume(sequence)


def _one_of(scores: Scores | None, at: int, count: int) -> Scores | None:
    """Keeps candidate `at` of the `count` that `scores` begins with, and all the scores that follow those."""
    if scores is None:
        return None
    ids, values, ranks = scores
    return Scores([ids[at], *ids[count:]], [values[at], *values[count:]], [ranks[at], *ranks[count:]])
