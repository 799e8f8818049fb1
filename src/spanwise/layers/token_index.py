"""Finds the tokens whose embeddings some rows are."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from spanwise.kernels.dtypes import Array
from spanwise.layers.gathered_table import GatheredTable
from spanwise.layers.linear import Embedding
from spanwise.utils.narrow_floats import to_bfloat16, to_float32

HASHED_COLUMNS = 32
ROWS_AT_ONCE = 1024


class TokenIndex:
    """Matches rows exactly, in each form in which a caller may have come by a token's embedding.

    The forms are the model's own rows, which may be quantised, and the checkpoint's, scaled as Transformers does. Each
    may be in float32, bfloat16 or float16. Of tokens with equal rows, the earliest form's lowest id is found.
    """

    def __init__(self, embedding: Embedding, stored: GatheredTable) -> None:
        self._embedding, self._stored, self._count = embedding, stored, embedding.part_shapes[0][0]

    def find(self, rows: Array, default: int) -> Array:
        """The id of each of the float32 `[rows, hidden size]`, or `default`."""
        (hashes, entries), wanted = self._index, _hashes(rows)
        places, ends = np.searchsorted(hashes, wanted, "left"), np.searchsorted(hashes, wanted, "right")
        found = np.full(len(rows), default)
        while len(open_rows := np.flatnonzero(places < ends)[:ROWS_AT_ONCE]):
            forms, ids = np.divmod(entries[places[open_rows]], self._count)
            candidates = self._forms(ids, rows.shape[1])[forms, np.arange(len(ids))]
            is_equal = (candidates == rows[open_rows]).all(axis=1)
            found[open_rows[is_equal]] = ids[is_equal]
            places[open_rows] = np.where(is_equal, ends[open_rows], places[open_rows] + 1)
        return found

    @cached_property
    def _index(self) -> tuple[Array, Array]:
        """The sorted hashes of all the forms of all the tokens, and for each its `form * count + id`."""
        pieces = np.split(np.arange(self._count), range(ROWS_AT_ONCE, self._count, ROWS_AT_ONCE))
        hashes = np.concatenate([_hashes(self._forms(ids, HASHED_COLUMNS)) for ids in pieces], axis=1).ravel()
        order = np.argsort(hashes, kind="stable")
        return hashes[order], order.astype(np.int32)

    def _forms(self, ids: Array, columns: int) -> Array:
        """`[forms, len(ids), columns]`: the first columns of these tokens' rows."""
        embedding = self._embedding
        own = embedding.kernels.download(embedding.lookup(ids.tolist()))[:, :columns]
        stored, scale = self._stored.rows(ids, columns), np.full((1, 1), embedding.scale, np.float32)
        scaled = [rounded(rounded(stored) * rounded(scale)) for rounded in ROUNDINGS]
        return np.stack([*(rounded(own) for rounded in ROUNDINGS), *scaled])


ROUNDINGS: tuple[Callable[[Array], Array], ...] = (
    lambda rows: rows,
    lambda rows: to_float32(to_bfloat16(rows)),
    lambda rows: to_float32(rows.astype(np.float16)),
)


def _hashes(rows: Array) -> Array:
    """uint64: a hash of the first columns of each row, along the last axis."""
    bits = (rows[..., :HASHED_COLUMNS] + np.float32(0)).view(np.uint32)  # the sum turns -0 into 0
    factors = np.random.default_rng(0).integers(1 << 63, size=bits.shape[-1], dtype=np.uint64) * 2 + 1
    hashes: Array = bits @ factors
    return hashes
