"""The memory behind the blocks."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from spanwise.config import Capacity, ModelShape
from spanwise.core.sequence import Sequence
from spanwise.core.step import Run
from spanwise.kernels.interface import PAGE, Kernels
from spanwise.kernels.memory import lazy_pages, lazy_zeros


class Cache:
    """Every layer's keys and values, and each position's final hidden state, which readouts read."""

    def __init__(self, shape: ModelShape, dtype: torch.dtype, capacity: Capacity, kernels: Kernels[Any]) -> None:
        self._block_size, self._kernels = capacity.block_size, kernels
        self._pages_a_block = capacity.block_size // PAGE
        pages = capacity.blocks * self._pages_a_block
        # A block's layers lie together, so memory is touched only for the blocks that were used.
        self._pages = lazy_pages(pages, shape.layers, shape.kv_heads, shape.head_dim, dtype, kernels.device)
        self.layers = list(self._pages.unbind(1))
        self._states = lazy_zeros((pages * PAGE, shape.hidden_size), torch.float32, kernels.device)
        self.bytes = self._pages.untyped_storage().nbytes() + self._states.nbytes

    def pages(self, run: Run, taken: int) -> Iterable[int]:
        count = self._pages_a_block
        return run.blocks if count == 1 else [block * count + page for block in run.blocks for page in range(count)]

    def keep(self, runs: tuple[Run, ...], states: Tensor) -> None:
        slots = [slot for run in runs for slot in self._slots(run.blocks, range(run.start, run.start + run.length))]
        self._kernels.put_rows(self._states, slots, states)

    def states(self, reads: list[tuple[Sequence, range]]) -> Tensor:
        slots = [slot for sequence, positions in reads for slot in self._slots(sequence.blocks, positions)]
        return self._kernels.take_rows(self._states, slots)

    def copy(self, copies: tuple[tuple[int, int], ...]) -> None:
        for source, destination in copies:
            for memory, size in ((self._pages, self._pages_a_block), (self._states, self._block_size)):
                memory.narrow(0, destination * size, size).copy_(memory.narrow(0, source * size, size))

    def _slots(self, blocks: list[int] | tuple[int, ...], positions: range) -> list[int]:
        size = self._block_size
        return [blocks[position // size] * size + position % size for position in positions]


class Scratch:
    """Stands in for the cache of a model that is not causal. It holds one layer of one step."""

    bytes = 0

    def __init__(self, shape: ModelShape, capacity: Capacity, kernels: Kernels[Any]) -> None:
        pages = capacity.max_rows // PAGE + min(capacity.max_num_seqs, capacity.max_rows)
        memory = lazy_pages(pages, 1, shape.kv_heads, shape.head_dim, torch.float32, kernels.device)
        self.layers = [memory[:, 0]] * shape.layers
        self._kernels, self._states = kernels, torch.empty(0)

    def pages(self, run: Run, taken: int) -> Iterable[int]:
        return range(taken, taken + math.ceil(run.length / PAGE))

    def keep(self, runs: tuple[Run, ...], states: Tensor) -> None:
        self._states = states

    def states(self, reads: list[tuple[Sequence, range]]) -> Tensor:
        rows = [sequence.first_row + position for sequence, positions in reads for position in positions]
        return self._kernels.take_rows(self._states, rows)

    def copy(self, copies: tuple[tuple[int, int], ...]) -> None:
        """There are no blocks, so there are none."""
