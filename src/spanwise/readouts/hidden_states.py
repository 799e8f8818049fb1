"""Collects the hidden states of the positions fed to the model."""

import copy
from typing import Self

import torch
from torch import Tensor

from spanwise.core.readout import Head, Readout
from spanwise.core.sequence import Sequence


class HiddenStates(Readout):
    stage = 0  # other layers' states last for one step, so it never waits

    def __init__(self, keep_all: bool, layers: tuple[int, ...] = ()) -> None:
        self.layers = layers
        self._keep_all = keep_all
        self._chunks: list[Tensor] = []
        self._read = 0

    def reusable(self, sequence: Sequence) -> int:
        return self._read if self.layers else len(sequence)

    def due(self, sequence: Sequence) -> range:
        return range(self._read, sequence.num_computed)

    def fork(self) -> Self:
        other = copy.copy(self)
        other._chunks = list(self._chunks)
        return other

    @classmethod
    def run(cls, reads: list[tuple[Self, Sequence, range]], head: Head) -> None:
        for readout, sequence, positions in reads:
            readout._read = positions.stop
            if not readout._keep_all:
                positions = positions[-1:]
                readout._chunks.clear()
            if readout.layers:
                states = torch.stack([head.layer_states(sequence, positions, layer) for layer in readout.layers])
            else:
                states = head.states([(sequence, positions)])
            readout._chunks.append(states.cpu())

    def result(self) -> Tensor | None:
        """`[positions, hidden]` for all and `[hidden]` for the last; with layers, one of those for each."""
        if not self._chunks:
            return None
        states = torch.cat(self._chunks, dim=-2)
        return states if self._keep_all else states.squeeze(-2)
