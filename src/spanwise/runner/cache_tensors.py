"""The memory behind the KV cache's blocks, and the per-row inputs that address it."""

from typing import Any, Protocol, cast

import numpy as np

from spanwise.cache.layout import CacheLayout
from spanwise.cache.specs import PAGE, KeysAndValues, Recurrent, page_shape
from spanwise.config import Capacity, ModelShape
from spanwise.core.step import NULL_BLOCK, Run
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import BFLOAT16, BYTE, FLOAT32, Array, DType
from spanwise.kernels.interface import Kernels
from spanwise.layers.attention import scratch_pages
from spanwise.layers.context import LayerCache
from spanwise.runner.page_table import PageTable

Columns = dict[str, Array]


class LayerMemory(Protocol):
    """Where a model's layers keep their state."""

    layers: list[LayerCache]
    bytes: int

    def addresses(self, runs: tuple[Run, ...], lengths: Array) -> tuple[Columns, Array]:
        """The columns that `ForwardContext` finds each group's state by, and the page table. `lengths` are int32."""


class CacheTensors:
    """One allocation of equal blocks, of which the first is `NULL_BLOCK`. Each group sees them as its own layers.

    A block's layers lie together, so memory is touched only for the blocks that were used.
    """

    def __init__(self, layout: CacheLayout, blocks: int, dtype: DType, kernels: Kernels[Any]) -> None:
        self._layout, self._kernels, self._pages_per_block = layout, kernels, layout.block_size // PAGE
        block_bytes, self.bytes = layout.block_bytes, blocks * layout.block_bytes
        page_bytes, memory = block_bytes // self._pages_per_block, kernels.zeros((self.bytes + block_bytes,), BYTE)
        self._blocks = kernels.view(memory, block_bytes, 0, (block_bytes,), BYTE)
        paged = [group for group in range(len(layout.groups)) if group not in layout.state_blocks]
        self._page_table, caches = PageTable(paged, self._pages_per_block), {}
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
            offset = layout.used_bytes(0) // self._pages_per_block - 4 * PAGE * layout.hidden_size
            self._hidden_states = kernels.view(memory, page_bytes, offset, (PAGE, layout.hidden_size), FLOAT32)

    def addresses(self, runs: tuple[Run, ...], lengths: Array) -> tuple[Columns, Array]:
        offsets, table = self._page_table.place(runs)
        columns = {f"page_offsets.{group}": np.array(own, np.int32).repeat(lengths) for group, own in offsets.items()}
        if not self._layout.state_blocks:
            return columns, table
        states: list[int] = []  # their blocks follow the pages, and are listed anew in each step
        for group in self._layout.state_blocks:
            both = np.array(_state_offsets(runs, group, states, len(table)), np.int32)
            columns[f"read_offsets.{group}"], columns[f"write_offsets.{group}"] = both
        return columns, np.append(table, np.array(states, np.int32) - NULL_BLOCK)

    def copy(self, copies: tuple[tuple[int, int], ...]) -> None:
        """Copies blocks, each as (source, destination)."""
        for pair in copies:
            self._kernels.copy(*(self._blocks.rows(block - NULL_BLOCK, block - NULL_BLOCK + 1) for block in pair))

    def store_hidden_states(self, columns: Columns, page_table: Array, states: Buffer) -> None:
        """Keeps the final hidden states of the pass that had these inputs."""
        pages, slots = np.divmod(columns["cache_positions"], PAGE)
        self._kernels.put_rows(
            self._hidden_states, page_table[columns["page_offsets.0"] + pages] * PAGE + slots, states
        )

    def hidden_states(self, reads: list[tuple[Any, range]]) -> Buffer:
        """The final hidden states at some positions of each of the first group's block tables."""
        size = self._layout.block_size
        slots = [(table[at // size] - NULL_BLOCK) * size + at % size for table, positions in reads for at in positions]
        return self._kernels.take_rows(self._hidden_states, slots)


class EncoderScratch:
    """An encoder keeps no KV cache, so its layers take turns with the pages for one step."""

    bytes = 0

    def __init__(self, shape: ModelShape, capacity: Capacity, kernels: Kernels[Any]) -> None:
        count = capacity.max_rows // PAGE + min(capacity.max_num_seqs, capacity.max_rows)
        dtype = BFLOAT16 if kernels.all_bfloat16 else FLOAT32
        pages = scratch_pages(count, cast(KeysAndValues, shape.layer_specs[0]), dtype, kernels)
        self.layers = [LayerCache(pages, 0)] * shape.num_layers

    def addresses(self, runs: tuple[Run, ...], lengths: Array) -> tuple[Columns, Array]:
        ends = np.cumsum(counts := -(-lengths // PAGE), dtype=np.int32)
        return {"page_offsets.0": (ends - counts).repeat(lengths)}, np.arange(ends[-1], dtype=np.int32)


def _state_offsets(runs: tuple[Run, ...], group: int, table: list[int], start: int) -> tuple[list[int], list[int]]:
    """Adds states' blocks to `table`, which will lie at `start`. Gives where those before and after each row lie."""
    reads, writes = list[int](), list[int]()
    for run in runs:
        offsets = [-1] * (run.length + 1)
        for end, blocks in run.block_tables[group]:
            if 0 <= end - run.start <= run.length:
                offsets[end - run.start] = start + len(table)
                table += blocks
        if not run.start:
            offsets[0] = start + len(table)
            table += [NULL_BLOCK] * len(run.block_tables[group][0][1])
        reads += [offsets[0], *[-1] * (run.length - 1)]
        writes += offsets[1:]
    return reads, writes
