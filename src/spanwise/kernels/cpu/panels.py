"""The layout of weights of one format, for csrc/matmul.h.

A panel is two vectors of adjacent outputs, stored input by input, so a matmul reads it as one stream. In a gated
matrix the first vector is the gate and the second is up. A lane's 32 bits hold one float, two bfloat16 of adjacent
inputs, or four bytes of adjacent inputs, as the dot product instructions take them. csrc/bfloat12.h, csrc/fp8.h and
csrc/codes.h describe the formats that are packed more tightly.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from spanwise.kernels.cpu.library import Library
from spanwise.kernels.cpu.program import Words
from spanwise.kernels.dtypes import BFLOAT16, BYTE, FLOAT16, INT32, Array, DType, name_of
from spanwise.kernels.formats.blocks import BlockTensor
from spanwise.kernels.formats.fp8 import Fp8Tensor
from spanwise.kernels.formats.integer_layout import GROUP, SCALE_BITS, SUPER_GROUP, IntegerLayout
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight, Rounding
from spanwise.kernels.formats.rounding import unroundable
from spanwise.kernels.memory import MatrixAllocator

STAGED_GROUP = GROUP + 4  # floats: room for a group of inputs in any form, with its scale and sums

HEADER_BYTES = 64  # of a panel in 12 bits
MAX_PANEL_WEIGHTS = 1 << 23  # an exception has 24 bits for its place
WEIGHTS_PER_EXCEPTION = 64  # with fewer, 12 bits would be slower than 16

Fields = dict[str, Any]


class Panels:
    """Packs weights of one format into panels, where each row of the matrix becomes a column."""

    def __init__(self, rows: int, gated: bool, library: Library, threads: int, memory: MatrixAllocator) -> None:
        self._library, self._threads, self._memory = library, threads, memory
        self._rows, self._width = _rows_by_column(rows, gated, library.lanes), 2 * library.lanes
        self._count = len(self._rows) // self._width
        self._shape = {"panels": self._count, "out_features": rows // 2 if gated else rows, "gated": gated}
        self.bytes = self.staged_features = 0

    def pack(self, weights: list[LazyTensor] | QuantisedWeight) -> Fields:
        """Packs the weights, and returns the fields of a `Matrix` of csrc/declarations.h."""
        if isinstance(weights, QuantisedWeight):
            return self._shape | self._integers(weights)
        if rounding := weights[0].rounding:
            fields = self._rounded(weights, rounding)
        elif weights[0].blocks:
            fields = self._blocks([part.blocks for part in weights if part.blocks])
        elif (fp8 := weights[0].fp8) and fp8.group_size:
            fields = self._fp8([part.fp8 for part in weights if part.fp8], fp8.group_size)
        else:
            fields = self._floats([part.read() for part in weights])
        return self._shape | fields | {"in_features": weights[0].shape[1]}

    def copy(self, parts: Sequence[Array], length: int = 0, element: DType | None = None) -> Array:
        """`[panels, length, columns]`: the parts' rows, as elements of 2 or 4 bytes."""
        panels = self._memory.empty((self._count, length or parts[0].shape[1], self._width), element or parts[0].dtype)
        self.bytes += panels.nbytes
        self._call("Pack", parts, panels=panels, padded_length=panels.shape[1], element_bytes=panels.itemsize)
        return panels

    def _floats(self, parts: list[Array]) -> Fields:
        dtype, in_features = parts[0].dtype, parts[0].shape[1]
        self.staged_features = padded = in_features + -in_features % GROUP
        if dtype != BFLOAT16:
            return {"weights": self.copy(parts, padded), "dtype": name_of(dtype)}
        return self._compressed(parts) or {"weights": self.copy(parts, padded // 2, INT32), "dtype": "bfloat16"}

    def _compressed(self, parts: list[Array]) -> Fields | None:
        """Packs bfloat16 losslessly in 12 bits. None if the exponents are too spread, or a panel too large."""
        if (each := self.staged_features * self._width) > MAX_PANEL_WEIGHTS:
            return None
        weights = self._memory.empty((self._count, HEADER_BYTES + each * 3 // 2), BYTE)
        room, count = np.empty(self._count * (1 + each // WEIGHTS_PER_EXCEPTION), np.uint32), np.zeros(1, np.int64)
        fields = {"weights": weights, "dtype": "bfloat12", "in_features": parts[0].shape[1]}
        matrix = self._library.schema.struct("Matrix", **fields, exceptions=room)
        self._call("Compress", parts, matrix=matrix, exception_count=count, max_exceptions=len(room))
        if count[0] > len(room):
            self._memory.free_last()
            return None
        self.bytes += weights.nbytes + room[: count[0]].nbytes
        # A power of two, so that new values of the matrix seldom outgrow it.
        return fields | {"exceptions": room[: 1 << int(count[0] * 1.1).bit_length()].copy()}

    def _fp8(self, parts: list[Fp8Tensor], group_size: int) -> Fields:
        in_features = len(parts[0].inputs)
        self.staged_features = padded = in_features + -in_features % GROUP
        weights = self.copy([part.values() for part in parts], padded // 2, np.dtype(np.uint16))
        scales = self.copy([part.scales().take(part.groups()[::group_size], axis=1) for part in parts])
        sizes = {"groups": scales.shape[1], "group_features": group_size}
        return {"weights": weights, "dtype": "fp8", "scales": scales, **sizes}

    def _blocks(self, parts: list[BlockTensor]) -> Fields:
        kind, (blocks, orders) = parts[0].type, zip(*(part.in_use() for part in parts), strict=True)
        fields = self._empty_integers(kind.layout, blocks[0].shape[1] // kind.bytes * kind.weights // GROUP)
        block = {"type": kind.name.lower(), "block_bytes": kind.bytes, "block_groups": kind.weights // GROUP}
        matrix = self._library.schema.struct("Matrix", **fields)
        self._call("PackBlocks", blocks, matrix=matrix, grid=kind.grid(), **block)
        return fields | {"order": orders[0]}

    def _rounded(self, parts: list[LazyTensor], rounding: Rounding) -> Fields:
        in_features, faults = parts[0].shape[1], np.zeros(len(self._rows), np.int32)
        fields = self._empty_integers(rounding.layout, math.ceil(in_features / GROUP))
        if rounding.input_scales is not None:  # the rotation's normalisation goes with them
            fields["input_scales"] = np.pad(rounding.input_scales, (0, -in_features % GROUP), constant_values=1) / GROUP
        matrix = self._library.schema.struct("Matrix", **fields, in_features=in_features)
        dtype = name_of(parts[0].dtype)
        self._call("Quantise", [part.read() for part in parts], matrix=matrix, dtype=dtype, faults=faults)
        if faults.any():
            ends = np.cumsum([part.shape[0] for part in parts])
            raise unroundable(parts[np.searchsorted(ends, self._rows[np.flatnonzero(faults)[0]], "right")])
        return fields

    def _integers(self, weights: QuantisedWeight) -> Fields:
        values, scales, (rows, groups) = np.ascontiguousarray(weights.values), weights.scales, weights.scales.shape
        if weights.bits == 4:
            halves = values.view(np.uint64).reshape(-1, 4)  # NumPy is slow over short rows, so it is given columns
            values = np.empty((len(halves), 2), np.uint64)
            for at in range(2):
                values[:, at] = halves[:, at] | halves[:, 2 + at] << np.uint64(4)
        if weights.zeros is not None:
            scales = np.stack([scales, weights.zeros], axis=2, dtype=scales.dtype).reshape(rows, -1)
        self.staged_features = groups * STAGED_GROUP
        return {
            "weights": self.copy([values.reshape(rows, -1).view(INT32)]),
            "dtype": f"int{weights.bits}",
            "in_features": weights.in_features,
            "groups": groups,
            "scales": self.copy([scales]),
            "scale_dtype": scales.dtype.name,
            "offset": "symmetric" if weights.zeros is None else "zero_point",
            "order": weights.order,
        }

    def _empty_integers(self, layout: IntegerLayout, groups: int) -> Fields:
        """Allocates an integer layout's arrays for a kernel to fill, and returns their `Matrix` fields."""
        self.staged_features = groups * STAGED_GROUP
        supers = math.ceil(groups / SUPER_GROUP) * layout.fields if layout.scale_dtype == "int8" else 0
        return {
            "weights": self._empty(groups * layout.bits, INT32),
            "dtype": layout.dtype,
            "groups": groups,
            "scales": self._empty(groups * layout.scales_per_group * SCALE_BITS[layout.scale_dtype] // 8, BYTE),
            "scale_dtype": layout.scale_dtype,
            "offset": layout.offset,
            "super_scales": self._empty(supers, FLOAT16) if supers else None,
            "scale_unit": layout.scale_unit,
            "table": np.array([value + 128 for value in layout.table], np.uint8) if layout.table else None,
        }

    def _empty(self, length: int, dtype: DType) -> Array:
        panels = self._memory.zeros((self._count, length, self._width), dtype)
        self.bytes += panels.nbytes
        return panels

    def _call(self, kernel: str, parts: Sequence[Array], **fields: Any) -> None:
        """Runs a packing kernel over every panel, with these parts' rows as its source."""
        schema = self._library.schema
        listed = Words(len(parts) * schema.sizes["Part"])
        for index, part in enumerate(parts):
            rows = part if part.strides[1] == part.itemsize else np.ascontiguousarray(part)
            own = {"data": rows, "rows": len(rows), "stride": rows.strides[0]}
            schema.fill(listed, index * schema.sizes["Part"], "Part", own)
        source = schema.struct("Source", parts=listed, row_bytes=parts[0][0].nbytes, rows=self._rows)
        self._library.call(kernel, self._threads, rows=self._count, source=source, **fields)


@functools.lru_cache(16)  # a model's layers have few shapes
def _rows_by_column(rows: int, gated: bool, lanes: int) -> Array:
    """For each column of an even number of panels, its row of the matrix, or -1."""
    columns = np.arange(rows // 2 if gated else rows)
    if gated:
        gate = columns + columns // lanes * lanes
        columns = np.concatenate([gate, gate + lanes])
    placed = np.full(4 * lanes * math.ceil((int(columns[-1]) + 1) / (4 * lanes)), -1, np.int32)
    placed[columns] = np.arange(rows)
    return placed
