"""Collects the hidden states of the positions fed to the model."""

import copy
from typing import Self

import numpy as np

from spanwise.core.readout import Readout, StepOutput
from spanwise.core.sequence import Sequence
from spanwise.core.step import Tap
from spanwise.kernels.dtypes import Array


class HiddenStates(Readout):
    """Reads the final hidden states, or the residual stream at `layers`, for all positions or only the last."""

    stage = 0  # tapped activations last for one step, so it never waits

    def __init__(self, keep_all: bool, layers: tuple[int, ...] = ()) -> None:
        self.taps = tuple(Tap("residual", layer) for layer in layers)
        self._keep_all = keep_all
        self._chunks: list[Array] = []
        self._num_read = 0

    def reusable(self, sequence: Sequence) -> int:
        return self._num_read if self.taps else len(sequence)

    def due(self, sequence: Sequence) -> range:
        return range(self._num_read, sequence.num_computed)

    def fork(self) -> Self:
        other = copy.copy(self)
        other._chunks = list(self._chunks)
        return other

    @classmethod
    def run(cls, reads: list[tuple[Self, Sequence, range]], output: StepOutput) -> None:
        for readout, sequence, positions in reads:
            readout._num_read = positions.stop
            if not readout._keep_all:
                positions = positions[-1:]
                readout._chunks.clear()
            download = output.kernels.download
            if readout.taps:
                states = np.stack([download(output.tapped(tap, sequence, positions)) for tap in readout.taps])
            else:
                states = download(output.hidden_states([(sequence, positions)]))
            readout._chunks.append(states)

    def result(self) -> Array | None:
        """`[positions, hidden]` for all and `[hidden]` for the last; with layers, one of those for each."""
        if not self._chunks:
            return None
        states = np.concatenate(self._chunks, axis=-2)
        return states if self._keep_all else states.squeeze(-2)
