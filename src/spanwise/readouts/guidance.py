"""Classifier-free guidance: a sampler whose logits are pushed away from those of its sequence's companion."""

from collections.abc import Iterator
from typing import Self, cast

import numpy as np

from spanwise.core.readout import Readout, StepOutput
from spanwise.core.sequence import Companion, Sequence
from spanwise.kernels.buffer import Buffer
from spanwise.readouts.beams import Beam
from spanwise.readouts.sampling import Sampler

PAIRS_AT_ONCE = 32  # so that the logits' size is bounded


class NewestState(Readout):
    """A companion's only readout, which keeps the state that its leader's next token needs."""

    stage = 0

    def due(self, sequence: Sequence) -> range:
        is_due = sequence.num_computed == len(sequence) and cast(Companion, sequence).state is None
        return range(len(sequence) - is_due, len(sequence))

    def fork(self) -> Self:
        return self

    @classmethod
    def run(cls, reads: list[tuple[Self, Sequence, range]], output: StepOutput) -> None:
        states = output.hidden_states([read[1:] for read in reads])
        for row, (_, sequence, _) in enumerate(reads):
            cast(Companion, sequence).newest = len(sequence), states.rows(row, row + 1)


class GuidedSampler(Sampler):
    """Samples from guided logits, once its companion has computed the same step."""

    def due(self, sequence: Sequence) -> range:
        return range(0) if cast(Companion, sequence.companion).state is None else super().due(sequence)

    @classmethod
    def _logits(cls, batch: list[tuple[Self, Sequence]], output: StepOutput) -> Iterator[tuple[slice, Buffer]]:
        """Both branches go through the LM head together, so its weights are read once."""
        kernels = output.kernels
        for start in range(0, len(batch), PAIRS_AT_ONCE):
            samplers, sequences = zip(*batch[start : start + PAIRS_AT_ONCE], strict=True)
            own = output.hidden_states([(each, range(len(each) - 1, len(each))) for each in sequences])
            states = kernels.concat([own, *(each.companion.state for each in sequences)])
            parts = [
                logits if len(logits) == len(states) else kernels.concat([logits])
                for _, logits in output.logits(states, [each.adapter for each in sequences] * 2)
            ]
            both, count = parts[0] if len(parts) == 1 else kernels.concat(parts), len(sequences)
            scales = np.array([sampler.plan.params.guidance_scale for sampler in samplers], np.float32)
            kernels.guide_logits(guided := both.rows(0, count), both.rows(count, 2 * count), scales)
            yield slice(start, start + count), guided


class GuidedBeam(GuidedSampler, Beam):
    """Each beam has a companion of its own."""
