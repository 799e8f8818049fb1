"""A sequence's edits of the residual stream, by position."""

import hashlib
import struct
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Edit(NamedTuple):
    """One steering vector's edit, which makes a state x into `keep * x + vector * (add + project * dot(x, vector))`."""

    place: int
    """As in `Tap.layer`. Two past the last layer is that layer's output, before the final norm."""
    vectors: NDArray[np.float32]
    """`[hidden size]` for every position, or a row for each."""
    factors: tuple[float, float, float]
    """`keep`, `add` and `project`."""
    digest: bytes
    """A hash that determines `vectors`, for the prefix cache."""
    positions: range | Mapping[int, int]
    """The positions to edit. A mapping also gives each one's row of `vectors`."""


class EditRow(NamedTuple):
    """What an edit does to one position."""

    place: int
    vector: NDArray[np.float32]
    factors: tuple[float, float, float]
    key: bytes
    """Bytes that determine `vector` and `factors`."""


@dataclass(frozen=True, eq=False)
class PositionEdits:
    """All that is done to one position, in the order of places, and within one in the request's order."""

    rows: tuple[EditRow, ...]
    digest: bytes


class Edits:
    """All of a sequence's edits, as stretches of positions that are edited alike. Forks share it: it never changes."""

    def __init__(self, edits: Sequence[Edit]) -> None:
        self._edits, starts = sorted(edits, key=lambda edit: edit.place), {0}
        for edit in edits:
            if isinstance(edit.positions, range) and edit.vectors.ndim == 1:
                starts |= {edit.positions.start, edit.positions.stop}
            else:
                starts.update(edit.positions, (position + 1 for position in edit.positions))
        self._starts = sorted(starts)
        self._known: dict[int, PositionEdits | None] = {}

    def over(self, start: int, stop: int) -> Iterator[tuple[range, PositionEdits]]:
        """The edited stretches of the positions [start, stop)."""
        index = bisect_right(self._starts, start)
        while start < stop:
            end = min(stop, self._starts[index]) if index < len(self._starts) else stop
            if index not in self._known:
                self._known[index] = self._at(start)
            if (edits := self._known[index]) is not None:
                yield range(start, end), edits
            start, index = end, index + 1

    def identity(self, start: int, stop: int) -> bytes:
        """For the prefix cache, as `Span.identity`. It is empty if none of these positions is edited."""
        stretches = self.over(start, stop)
        return b"".join(struct.pack("qqq", -4, own.start, own.stop) + edits.digest for own, edits in stretches)

    def _at(self, position: int) -> PositionEdits | None:
        rows = tuple(_row_of(edit, position) for edit in self._edits if position in edit.positions)
        digest = hashlib.sha256(b"".join(struct.pack("q", row.place) + row.key for row in rows)).digest()
        return PositionEdits(rows, digest) if rows else None


def _row_of(edit: Edit, position: int) -> EditRow:
    places, row = edit.positions, -1
    if edit.vectors.ndim == 2:
        row = places.index(position) if isinstance(places, range) else places[position]
    key = edit.digest + struct.pack("qfff", row, *edit.factors)
    return EditRow(edit.place, edit.vectors if row < 0 else edit.vectors[row], edit.factors, key)
