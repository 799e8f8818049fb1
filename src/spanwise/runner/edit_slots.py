"""Keeps steering vectors in fixed slots, so that a change of vectors needs no new recording."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from spanwise.config import ModelShape
from spanwise.core.edits import EditRow, PositionEdits
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import FLOAT32, Array
from spanwise.kernels.interface import Batch, Kernels, RowEdits
from spanwise.kernels.writable import writable_tensors

MIN_SLOTS = 1024


class EditSlots:
    """The steering vectors on the device. Each is uploaded when first needed, and full slots are all emptied."""

    def __init__(self, kernels: Kernels[Any], shape: ModelShape) -> None:
        self.version = 0
        """Changes with more slots, or with a place that was never edited before. A recording is valid for one."""
        self._kernels, self._width, self._place_count = kernels, shape.hidden_size, shape.num_layers + 2
        self._places, self._count = frozenset[int](), 0
        self._slot_of: dict[bytes, int] = {}
        self._lists: dict[bytes, Array] = {}
        """As in `RowEdits.page_table`, by the digest of a position's edits."""

    def activate(self, edits: Sequence[PositionEdits], page_table: Array) -> tuple[Array, Array]:
        """Loads these edits. Gives the page table with their lists appended, and the offset of each, followed by -1."""
        if not all(own.digest in self._lists for own in edits):
            try:
                self._load(edits)
            except BaseException:  # an interrupt may have left slots that are named and not written
                self._slot_of, self._lists = {}, {}
                raise
        lists = [page_table, *(self._lists[own.digest] for own in edits)]
        offsets = np.cumsum([len(own) for own in lists], dtype=np.int32)
        offsets[-1] = -1
        return np.concatenate(lists), offsets

    def steerer(self, batch: Batch) -> Callable[[Buffer, int], Buffer]:
        """The `steer` function of a `ForwardContext`. The batch's "edits" column holds each row's offset."""
        edits = RowEdits(self._vectors, self._factors, batch.columns["edits"], batch.page_table)
        return lambda x, place: self._kernels.steer(x, place, edits) if place in self._places else x

    def _load(self, edits: Sequence[PositionEdits]) -> None:
        rows = {row.key: row for own in edits for row in own.rows}
        if len(self._slot_of.keys() | rows.keys()) > self._count or len(self._lists) > self._count:
            self._slot_of, self._lists = {}, {}
            self._make_room(len(rows))
        if (places := self._places.union(row.place for own in edits for row in own.rows)) != self._places:
            self._places, self.version = places, self.version + 1
        if new := [row for key, row in rows.items() if key not in self._slot_of]:
            self._write(new)
        for own in (own for own in edits if own.digest not in self._lists):
            starts = np.searchsorted([row.place for row in own.rows], np.arange(self._place_count + 1))
            slots = [self._slot_of[row.key] for row in own.rows]
            self._lists[own.digest] = np.concatenate([starts + len(starts), slots], dtype=np.int32)

    def _make_room(self, needed: int) -> None:
        if 2 * needed > self._count:  # with less to spare, most steps would upload everything
            count = max(MIN_SLOTS, 4 * needed)
            with writable_tensors():
                self._vectors, self._factors = (self._kernels.zeros((count, own), FLOAT32) for own in (self._width, 3))
            self._count, self.version = count, self.version + 1

    def _write(self, rows: list[EditRow]) -> None:
        kernels, slots = self._kernels, range(len(self._slot_of), len(self._slot_of) + len(rows))
        kernels.put_rows(self._vectors, slots, kernels.upload(np.stack([row.vector for row in rows])))
        kernels.put_rows(self._factors, slots, kernels.upload(np.array([row.factors for row in rows], np.float32)))
        self._slot_of.update(zip((row.key for row in rows), slots, strict=True))
