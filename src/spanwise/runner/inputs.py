"""Turns a step's runs into the inputs of a forward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from spanwise.config import ModelShape
from spanwise.core.edits import PositionEdits
from spanwise.core.span import Span, Tile
from spanwise.core.step import AXES, Run
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.interface import Kernels
from spanwise.lora.adapter import Adapter, LayerChanges
from spanwise.models.model import ExtraInputs
from spanwise.runner.cache_tensors import LayerMemory
from spanwise.runner.tables import Tables

if TYPE_CHECKING:
    from torch import Tensor

PADDING = dict.fromkeys((*AXES, "token_type_ids", "context_lens", "adapter_rows"), 0)
"""A column's value in a row that only pads a CUDA graph, which attends to nothing. Any other column has -1 there."""


class BatchInputs(NamedTuple):
    """A batch on the host, but for its embeddings."""

    columns: dict[str, Array]
    """int32 `[rows]`. "adapters" is each row's index in `adapters`, or -1, and "edits" its index in `edits`."""
    page_table: Array
    adapters: tuple[LayerChanges, ...]
    edits: tuple[PositionEdits, ...] = ()


def batch_inputs(runs: tuple[Run, ...], memory: LayerMemory, shape: ModelShape) -> BatchInputs:
    """Builds the positions, cache addresses and other per-row inputs of one forward pass."""
    _, spans, starts, lengths, _, positions, adapters, edits = zip(*runs, strict=True)
    counts = np.array(lengths, np.int32)
    firsts = counts.cumsum(dtype=np.int32) - counts
    columns, page_table = memory.addresses(runs, counts)
    columns["positions"] = np.fromiter(chain.from_iterable(positions), np.int32)
    rows, shifts = len(columns["positions"]), np.array(starts, np.int32) - firsts
    columns["cache_positions"] = places = np.arange(rows, dtype=np.int32) + shifts.repeat(counts)
    columns["context_lens"] = places + 1 if shape.causal else (shifts + firsts + counts).repeat(counts)
    columns["token_type_ids"], columns["adapters"] = np.zeros(rows, np.int32), np.full(rows, -1, np.int32)
    for axis in AXES[1 : shape.position_axes]:
        columns[axis] = columns["positions"].copy()
    every_span = list(chain.from_iterable(spans))
    if any(span.token_type or span.is_bidirectional or span.offsets is not None for span in every_span):
        for span, stop in zip(every_span, accumulate(map(len, every_span)), strict=True):
            _apply_span(span, slice(stop - len(span), stop), columns)
    listed: dict[LayerChanges, int] = {}
    if any(adapters):
        choices = [listed.setdefault(own.layers, len(listed)) if own and own.layers else -1 for own in adapters]
        columns["adapters"] = np.array(choices, np.int32).repeat(counts)
    edited = _list_edits(dict(zip(firsts.tolist(), runs, strict=True)), columns) if any(edits) else ()
    return BatchInputs(columns, page_table, tuple(listed), edited)


def _list_edits(runs: dict[int, Run], columns: dict[str, Array]) -> tuple[PositionEdits, ...]:
    """Lists the edits of these runs, which are keyed by first row, and adds the "edits" column if there are any."""
    choices, listed = [-1] * len(columns["positions"]), list[PositionEdits]()
    for first, run in runs.items():
        for own, edits in run.edits.over(run.start, run.start + run.length) if run.edits else ():
            choices[first + own.start - run.start : first + own.stop - run.start] = [len(listed)] * len(own)
            listed.append(edits)
    if listed:
        columns["edits"] = np.array(choices, np.int32)
    return tuple(listed)


def _apply_span(span: Span, rows: slice, columns: dict[str, Array]) -> None:
    """Gives a span's rows their token type and further axes, and lets them attend up to its end."""
    columns["token_type_ids"][rows] = span.token_type
    if span.offsets is not None:
        for axis, offsets in zip(AXES[1:], span.offsets.T[1:], strict=False):
            columns[axis][rows] += offsets - span.offsets[:, 0]
    if span.is_bidirectional:
        columns["context_lens"][rows] = columns["context_lens"][rows.stop - 1]


class EmbeddingBuilder:
    """The runner's `ModelInputs`, which joins spans' rows. Adjacent token ids of one table are looked up together."""

    def __init__(
        self,
        kernels: Kernels[Any],
        tables: Tables,
        encode: Callable[[Tile], Buffer],
        extra: ExtraInputs | None,
        width: int,
    ) -> None:
        """`width` is the hidden size. Rows of that width get the `extra` inputs appended."""
        self._kernels, self._tables, self._encode, self._extra, self._width = kernels, tables, encode, extra, width
        self._embedding = tables.embedding(None)
        self._parts: list[Buffer] = []
        self._ids: list[int] = []

    def build(self, inputs: Iterable[tuple[Iterable[Span], Adapter | None]]) -> Buffer:
        last: Adapter | None = None
        for spans, adapter in inputs:
            if adapter is not last and (embedding := self._tables.embedding(last := adapter)) is not self._embedding:
                self._look_up()
                self._embedding = embedding
            for span in spans:
                span.add_to(self)
        self._look_up()
        return self._parts[0] if len(self._parts) == 1 else self._kernels.concat(self._parts)

    def add_tokens(self, ids: Sequence[int]) -> None:
        self._ids += ids

    def add_embeddings(self, rows: Array | Tensor) -> None:
        self._look_up()
        own = self._kernels.upload(rows)
        if self._extra:
            own = self._beside(own, self._extra.of_embeddings(self._kernels.download(own)))
        self._parts.append(own)

    def add_tile(self, tile: Tile, rows: range) -> None:
        self._look_up()
        encoded = tile.embeddings
        own = self._encode(tile) if encoded is None else self._kernels.upload(encoded[rows.start : rows.stop])
        if self._extra and own.width == self._width:
            own = self._beside(own, self._extra.of_images(len(own)))
        self._parts.append(own)

    def _look_up(self) -> None:
        if self._ids:
            rows = self._embedding.lookup(self._ids)
            self._parts.append(self._beside(rows, self._extra.of_tokens(self._ids)) if self._extra else rows)
            self._ids = []

    def _beside(self, rows: Buffer, extra: Array) -> Buffer:
        return self._kernels.concat([rows, self._kernels.upload(extra)], axis=1)
