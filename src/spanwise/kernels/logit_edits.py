"""Lays a step's draws and its edits to logits end to end, so that one kernel call serves every row."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from spanwise.core.readout import Draw, LogitEdit
from spanwise.kernels.dtypes import Array

_NO_IDS, _NO_VALUES = np.empty(0, np.int32), np.empty(0, np.float32)


def draw_table(draws: list[Draw]) -> Array:
    """float64 `[draws, 5]`: the fields of each `Draw`."""
    return np.fromiter(chain.from_iterable(draws), np.float64).reshape(len(draws), len(Draw._fields))


class LogitEdits(NamedTuple):
    """A step's `LogitEdit`s as flat arrays, in the order of the edits."""

    rows: Array
    """int64 `[edits, 4]`: the row of logits, its mask or -1, and where its biases and its seen ids end."""
    masks: Array
    """uint8 `[masks, bytes]`."""
    bias_ids: Array
    biases: Array
    seen_ids: Array
    seen_counts: Array
    penalties: Array
    """float32 `[edits, 3]`."""

    @classmethod
    def of(cls, edits: Sequence[LogitEdit]) -> "LogitEdits":
        rows, masks, biases, seen = [], list[Array](), [(_NO_IDS, _NO_VALUES)], [(_NO_IDS, _NO_VALUES)]
        biases_end = seen_end = 0
        for edit in edits:
            if edit.mask is not None:
                masks.append(edit.mask)
            for ids, values in edit.biases:
                biases.append((ids, values))
                biases_end += len(ids)
            if edit.seen is not None:
                seen.append(edit.seen)
                seen_end += len(edit.seen[0])
            rows.append((edit.row, -1 if edit.mask is None else len(masks) - 1, biases_end, seen_end))
        bias_ids, bias_values, seen_ids, seen_counts = (
            np.concatenate(column) for pairs in (biases, seen) for column in zip(*pairs, strict=True)
        )
        return cls(
            np.array(rows, np.int64),
            np.array(masks) if masks else np.empty((0, 0), np.uint8),
            bias_ids,
            bias_values,
            seen_ids,
            seen_counts,
            np.array([edit.penalties for edit in edits], np.float32),
        )
