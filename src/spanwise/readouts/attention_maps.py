"""Collects the attention probabilities of the positions fed to the model."""

import copy
from typing import Self

import numpy as np

from spanwise.core.readout import Readout, StepOutput
from spanwise.core.sequence import Sequence
from spanwise.core.step import Tap
from spanwise.kernels.dtypes import Array


class AttentionMaps(Readout):
    stage = 0  # queries last for one step, so it never waits

    def __init__(self, layers: tuple[int, ...], last: int | None) -> None:
        """With `last`, only that many of the last rows are kept, and the prefix cache may supply those before."""
        self.taps, self._last = tuple(Tap("attention", layer) for layer in layers), last
        self._chunks: list[Array] = []
        """Each is `[layers, rows, heads, the positions up to its last row]`."""
        self._num_read = 0

    def reusable(self, sequence: Sequence) -> int:
        return self._num_read if self._last is None else max(self._num_read, len(sequence) - self._last)

    def due(self, sequence: Sequence) -> range:
        return range(self.reusable(sequence), sequence.num_computed)

    def fork(self) -> Self:
        other = copy.copy(self)
        other._chunks = list(self._chunks)
        return other

    @classmethod
    def run(cls, reads: list[tuple[Self, Sequence, range]], output: StepOutput) -> None:
        for readout, sequence, positions in reads:
            chunks, readout._num_read = readout._chunks, positions.stop
            chunks.append(np.stack([output.attention(tap.layer, sequence, positions) for tap in readout.taps]))
            while readout._last is not None and chunks[0].shape[-1] <= positions.stop - readout._last:
                del chunks[0]

    def result(self) -> Array | None:
        """The probabilities, as `[layers, heads, query positions, key positions]`."""
        if not self._chunks:
            return None
        layers, rows, heads, end = self._chunks[0].shape
        first = max(end - rows, 0 if self._last is None else self._num_read - self._last)
        maps = np.zeros((layers, heads, self._num_read - first, self._num_read), np.float32)
        for chunk in self._chunks:
            end = chunk.shape[-1]
            start = max(first, end - chunk.shape[1])
            maps[:, :, start - first : end - first, :end] = chunk[:, start - end :].swapaxes(1, 2)
        return maps
