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
                if isinstance(spec, Recurrent):
                    heads = layout.used_bytes(group) // spec.head_bytes, spec.head_bytes // FLOAT32.itemsize
                    view = kernels.view(memory, block_bytes, 0, heads, FLOAT32)
                    caches[layer] = LayerCache(view, group, spec.heads_in(place))
                else:
                    offset = place * spec.block_bytes(PAGE, dtype.itemsize)
                    shape = page_shape(spec.num_kv_heads, spec.head_dim, dtype.itemsize)
                    caches[layer] = LayerCache(kernels.view(memory, page_bytes, offset, shape, dtype), group)
        caches |= {layer: caches[source] for layer, source in layout.shared.items()}
        self.layers = [caches[layer] for layer in sorted(caches)]
        if layout.hidden_size:
            offset = layout.used_bytes(0) // self._pages_a_block - 4 * PAGE * layout.hidden_size
            self._hidden_states = kernels.view(memory, page_bytes, offset, (PAGE, layout.hidden_size), FLOAT32)

    def addresses(self, runs: tuple[Run, ...]) -> tuple[Columns, Array]:
        columns: Columns = {}
        blocks, pages, recurrent = list[int](), self._pages_a_block, self._layout.state_blocks
        for group in recurrent:
            columns[f"read_offsets.{group}"], columns[f"write_offsets.{group}"] = _state_offsets(runs, group, blocks)
        states = len(blocks)  # these are listed whole, and those that follow by their pages
        for group in range(len(self._layout.groups)):
            if group not in recurrent:
                offsets = columns[f"page_offsets.{group}"] = []
                for run in runs:
                    offsets += [states + (len(blocks) - states) * pages] * run.length
                    blocks += run.block_tables[group]
        table = np.array(blocks, np.int32) - NULL_BLOCK
        if pages == 1:
            return columns, table
        return columns, np.append(table[:states], table[states:, None] * pages + np.arange(pages, dtype=np.int32))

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


def _state_offsets(runs: tuple[Run, ...], group: int, table: list[int]) -> tuple[list[int], list[int]]:
    """Adds states' blocks to `table`. Gives where those before each row start in it, and those after, or -1."""
    reads, writes = list[int](), list[int]()
    for run in runs:
        offsets = [-1] * (run.length + 1)
        for end, blocks in run.block_tables[group]:
            if 0 <= end - run.start <= run.length:
                offsets[end - run.start] = len(table)
                table += blocks
        if not run.start:
            offsets[0] = len(table)
            table += [NULL_BLOCK] * len(run.block_tables[group][0][1])
        reads += [offsets[0], *[-1] * (run.length - 1)]
        writes += offsets[1:]
    return reads, writes
