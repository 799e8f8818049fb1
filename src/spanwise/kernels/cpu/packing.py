"""The layout of a weight matrix for csrc/matmul.h.

A panel is two vectors of adjacent outputs, stored input by input, so a matmul reads it as one stream. In a gated
matrix the first vector is the gate and the second is up. A lane's 32 bits hold one float, two bfloat16 of adjacent
inputs, or four bytes of adjacent inputs, as the dot product instructions take them. A byte of int4 holds inputs k and
k + 16 of a group.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from spanwise.kernels.cpu.library import Library
from spanwise.kernels.cpu.program import Words
from spanwise.kernels.dtypes import BFLOAT16, Array, DType, name_of
from spanwise.kernels.formats.lazy_tensor import GROUP, LazyTensor, QuantisedWeight

CHUNK = 16
STAGED_GROUP = GROUP + 4  # floats: room for a group of inputs in any form, with its scale and sums
WORD = np.dtype(np.int32)

Allocate = Callable[[tuple[int, ...], DType], Array]


@dataclass(frozen=True)
class PackedMatrix:
    fields: Words
    """A `Matrix` of csrc/declarations.h."""
    format: str
    in_features: int
    out_features: int
    """The width of its result, which in a gated matrix is half its rows."""
    rows: int
    staged_features: int
    """The floats of room that the kernel needs for each row of input."""
    bytes: int


class Packer:
    """Puts each row of one matrix in its panel and column."""

    def __init__(self, rows: int, gated: bool, library: Library, threads: int, allocate: Allocate) -> None:
        self._library, self._threads, self._allocate, lanes = library, threads, allocate, library.lanes
        self._rows, self._gated, self._out_features = rows, gated, rows // 2 if gated else rows
        self._columns, self._bytes = np.arange(self._out_features, dtype=np.int32), 0
        if gated:
            gate = self._columns + self._columns // lanes * lanes
            self._columns = np.concatenate([gate, gate + lanes])
        self._panels = 2 * math.ceil((int(self._columns[-1]) + 1) / (4 * lanes))

    def pack(self, weights: list[LazyTensor] | QuantisedWeight, bias: Array | None, activation: str) -> PackedMatrix:
        fields, staged = self._integers(weights) if isinstance(weights, QuantisedWeight) else self._floats(weights)
        fields |= {"panels": self._panels, "out_features": self._out_features, "gated": self._gated}
        bias = None if bias is None else self._packed(bias[:, None])
        words = self._library.schema.struct("Matrix", **fields, bias=bias, activation=activation)
        sizes = fields["in_features"], self._out_features, self._rows, staged, self._bytes
        return PackedMatrix(words, fields["dtype"], *sizes)

    def _floats(self, parts: list[LazyTensor]) -> tuple[dict[str, Any], int]:
        dtype, in_features = parts[0].dtype, parts[0].shape[1]
        element, padded = WORD if dtype == BFLOAT16 else dtype, in_features + -in_features % CHUNK
        panels, first = self._empty(padded * dtype.itemsize // element.itemsize, element), 0
        for part in parts:
            rows = np.pad(part.read(), [(0, 0), (0, 1)]) if in_features % 2 else _dense_rows(part.read())
            self._put(rows.view(element), first, into=panels)
            first += len(rows)
            del rows  # before the next part is read
        return {"weights": panels, "dtype": name_of(dtype), "in_features": in_features}, padded

    def _integers(self, weights: QuantisedWeight) -> tuple[dict[str, Any], int]:
        values, groups = np.ascontiguousarray(weights.values), weights.values.shape[1]
        if weights.bits == 4:
            halves = values.view(np.uint64).reshape(-1, 4)  # NumPy is slow over short rows, so it is given columns
            values = np.empty((len(halves), 2), np.uint64)
            for at in range(2):
                values[:, at] = halves[:, at] | halves[:, 2 + at] << np.uint64(4)
        fields = {
            "weights": self._packed(values.reshape(self._rows, -1).view(WORD)),
            "dtype": f"int{weights.bits}",
            "in_features": weights.in_features,
            "groups": groups,
            "scales": self._packed(weights.scales),
            "scale_dtype": weights.scales.dtype.name,
            "zeros": None if weights.zeros is None else self._packed(weights.zeros),
            "order": weights.order,
        }
        return fields, groups * STAGED_GROUP

    def _empty(self, length: int, dtype: DType) -> Array:
        panels = self._allocate((self._panels, length, 2 * self._library.lanes), dtype)
        self._bytes += panels.nbytes
        return panels

    def _packed(self, rows: Array) -> Array:
        self._put(_dense_rows(rows), 0, into=(panels := self._empty(rows.shape[1], rows.dtype)))
        return panels

    def _put(self, rows: Array, first: int, into: Array) -> None:
        source = {"input": rows, "input_stride": rows.strides[0], "length": rows.shape[1]}
        target = {"columns": self._columns[first:], "panels": into, "padded_length": into.shape[1]}
        self._library.call("Pack", self._threads, rows=len(rows), element_bytes=rows.itemsize, **source, **target)


def _dense_rows(rows: Array) -> Array:
    return rows if rows.strides[1] == rows.itemsize else np.ascontiguousarray(rows)
