"""The memory behind the KV cache's blocks, and the per-row inputs that address it."""

import math
from typing import Any, Protocol, cast

import numpy as np

from spanwise.cache.layout import CacheLayout
from spanwise.cache.specs import PAGE, KeysAndValues, Recurrent, page_shape
from spanwise.config import Capacity, ModelShape
from spanwise.core.step import NULL_BLOCK, Run
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import BFLOAT16, FLOAT32, Array, DType
from spanwise.kernels.interface import Kernels
from spanwise.layers.attention import scratch_pages
from spanwise.layers.context import LayerCache

BYTE = np.dtype(np.uint8)
Columns = dict[str, list[int]]


class LayerMemory(Protocol):
    """Where a model's layers keep their state."""

    layers: list[LayerCache]
    bytes: int

    def addresses(self, runs: tuple[Run, ...]) -> tuple[Columns, Array]:
        """The columns that `ForwardContext` finds each group's state by, and the page table."""


class CacheTensors:
    """One allocation of equal blocks, of which the first is `NULL_BLOCK`. Each group sees them as its own layers.

    A block's layers lie together, so memory is touched only for the blocks that were used.
    """

    def __init__(self, layout: CacheLayout, blocks: int, dtype: DType, kernels: Kernels[Any]) -> None:
        self._layout, self._kernels, self._pages_a_block = layout, kernels, layout.block_size // PAGE
        block_bytes, self.bytes = layout.block_bytes, blocks * layout.block_bytes
        page_bytes, memory = block_bytes // self._pages_a_block, kernels.zeros((self.bytes + block_bytes,), BYTE)
        self._blocks = kernels.view(memory, block_bytes, 0, (block_bytes,), BYTE)
        caches = {}
        for group, (spec, layers) in enumerate(layout.groups):
            for place, layer in enumerate(layers):
                offset = place * spec.block_bytes(PAGE, dtype.itemsize)
                if isinstance(spec, Recurrent):
                    view = kernels.view(memory, block_bytes, offset, spec.shape, FLOAT32)
                else:
                    shape = page_shape(spec.num_kv_heads, spec.head_dim, dtype.itemsize)
                    view = kernels.view(memory, page_bytes, offset, shape, dtype)
                caches[layer] = LayerCache(view, group)
        self.layers = [caches[layer] for layer in sorted(caches)]
        if layout.hidden_size:
            offset = layout.used_bytes(0) // self._pages_a_block - 4 * PAGE * layout.hidden_size
            self._hidden_states = kernels.view(memory, page_bytes, offset, (PAGE, layout.hidden_size), FLOAT32)

    def addresses(self, runs: tuple[Run, ...]) -> tuple[Columns, Array]:
        columns: Columns = {}
        blocks, pages = list[int](), self._pages_a_block
        for group, (spec, _) in enumerate(self._layout.groups):
            if isinstance(spec, Recurrent):
                columns[f"read_blocks.{group}"], columns[f"write_blocks.{group}"] = _state_blocks(runs, group)
                continue
            offsets = columns[f"page_offsets.{group}"] = []
            for run in runs:
                offsets += [len(blocks) * pages] * run.length
                blocks += run.block_tables[group]
        table = np.array(blocks, np.int32) - NULL_BLOCK
        return columns, table if pages == 1 else (table[:, None] * pages + np.arange(pages, dtype=np.int32)).ravel()

    def copy(self, copies: tuple[tuple[int, int], ...]) -> None:
        """Copies blocks, each as (source, destination)."""
        for pair in copies:
            self._kernels.copy(*(self._blocks.rows(block - NULL_BLOCK, block - NULL_BLOCK + 1) for block in pair))

    def store_hidden_states(self, runs: tuple[Run, ...], states: Buffer) -> None:
        reads = [(run.block_tables[0], range(run.start, run.start + run.length)) for run in runs]
        self._kernels.put_rows(self._hidden_states, self._slots(reads), states)

    def hidden_states(self, reads: list[tuple[Any, range]]) -> Buffer:
        """The final hidden states at some positions of each of the first group's block tables."""
        return self._kernels.take_rows(self._hidden_states, self._slots(reads))

    def _slots(self, reads: list[tuple[Any, range]]) -> list[int]:
        size = self._layout.block_size
        return [(table[at // size] - NULL_BLOCK) * size + at % size for table, positions in reads for at in positions]


class EncoderScratch:
    """An encoder keeps no KV cache, so its layers take turns with the pages for one step."""

    bytes = 0

    def __init__(self, shape: ModelShape, capacity: Capacity, kernels: Kernels[Any]) -> None:
        count = capacity.max_rows // PAGE + min(capacity.max_num_seqs, capacity.max_rows)
        dtype = BFLOAT16 if kernels.all_bfloat16 else FLOAT32
        pages = scratch_pages(count, cast(KeysAndValues, shape.layer_specs[0]), dtype, kernels)
        self.layers = [LayerCache(pages, 0)] * shape.num_layers

    def addresses(self, runs: tuple[Run, ...]) -> tuple[Columns, Array]:
        offsets, taken = list[int](), 0
        for run in runs:
            offsets += [taken] * run.length
            taken += math.ceil(run.length / PAGE)
        return {"page_offsets.0": offsets}, np.arange(taken, dtype=np.int32)


def _state_blocks(runs: tuple[Run, ...], group: int) -> tuple[list[int], list[int]]:
    """For each row, the block of the state that it starts from and of the one that it leaves, or -1."""
    reads, writes = list[int](), list[int]()
    for run in runs:
        states = dict(run.block_tables[group])
        reads += [(states[run.start] if run.start else NULL_BLOCK) - NULL_BLOCK, *[-1] * (run.length - 1)]
        writes += [
            states[end] - NULL_BLOCK if end in states else -1
            for end in range(run.start + 1, run.start + run.length + 1)
        ]
    return reads, writes
