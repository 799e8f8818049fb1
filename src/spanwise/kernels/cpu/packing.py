"""The layout of a weight matrix for csrc/product.h.

A panel is two vectors of adjacent outputs, stored depth by depth, so a product reads it as one
stream. In a gated matrix the first vector is the gate and the second is up. A lane's 32 bits hold
one float, two bfloat16 of adjacent depths, or four bytes of adjacent depths, as the dot product
instructions take them. A byte of int4 holds depths k and k + 16 of a block.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from spanwise.kernels.cpu.program import DTYPE_CODES, INTEGER_CODES, Words
from spanwise.kernels.formats.lazy_tensor import BLOCK, LazyTensor, QuantisedWeight
from spanwise.kernels.interface import ACTIVATIONS

CHUNK = 16
STAGED_BLOCK = BLOCK + 4  # floats: room for a block of inputs in any form, with its scale and sums

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


@dataclass(frozen=True)
class PackedMatrix:
    fields: Words
    """Those of `Matrix` in csrc/kernels.h."""
    width: int
    depth: int
    staged_depth: int
    code: int
    """Of its weights' type."""
    outputs: int
    bytes: int


class _Panels:
    """Puts each output's data in its panel and column."""

    def __init__(self, outputs: int, gated: bool, lanes: int, allocate: Allocate) -> None:
        self.width, self._columns, self._allocate = outputs // 2 if gated else outputs, 2 * lanes, allocate
        self._places, self.bytes = torch.arange(self.width), 0
        if gated:
            gate = self._places // lanes * 2 * lanes + self._places % lanes
            self._places = torch.cat([gate, gate + lanes])
        self.count = 2 * math.ceil((int(self._places[-1]) + 1) / (2 * self._columns))

    def empty(self, depth: int, dtype: torch.dtype) -> Tensor:
        self.bytes += self.count * depth * self._columns * dtype.itemsize
        return self._allocate((self.count, depth, self._columns), dtype)

    def put(self, panels: Tensor, rows: Tensor, first: int = 0) -> Tensor:
        places = self._places[first : first + len(rows)]
        panels[places // self._columns, :, places % self._columns] = rows
        return panels

    def of(self, rows: Tensor | None) -> Tensor | None:
        return None if rows is None else self.put(self.empty(rows.shape[1], rows.dtype), rows)


def pack(
    weights: list[LazyTensor] | QuantisedWeight,
    bias: Tensor | None,
    activation: str,
    gated: bool,
    lanes: int,
    allocate: Allocate,
) -> PackedMatrix:
    if isinstance(weights, QuantisedWeight):
        layout, depth = _Panels(len(weights.values), gated, lanes, allocate), weights.inputs
        values, blocks = weights.values, weights.values.shape[1]
        if weights.bits == 4:
            values = values[:, :, : BLOCK // 2] | values[:, :, BLOCK // 2 :] << 4
        panels, code = layout.of(values.flatten(1).view(torch.int32)), INTEGER_CODES[weights.bits]
        integer = blocks, layout.of(weights.scales), weights.scales.dtype, layout.of(weights.zeros), weights.order
        staged = blocks * STAGED_BLOCK
    else:
        layout = _Panels(sum(part.shape[0] for part in weights), gated, lanes, allocate)
        depth, code, integer = weights[0].shape[1], DTYPE_CODES[weights[0].dtype], (0, None, torch.float32, None, None)
        panels, staged = _float_panels(weights, layout), depth + -depth % CHUNK
    ending = layout.of(None if bias is None else bias[:, None]), ACTIVATIONS.index(activation), gated
    fields = Words(panels, code, layout.count, depth, layout.width, *ending, *integer)
    return PackedMatrix(fields, layout.width, depth, staged, code, layout.width * (1 + gated), layout.bytes)


def _float_panels(parts: list[LazyTensor], layout: _Panels) -> Tensor:
    dtype, depth = parts[0].dtype, parts[0].shape[1]
    element, padding = torch.int32 if dtype == torch.bfloat16 else dtype, -depth % CHUNK
    panels, first = layout.empty((depth + padding) * dtype.itemsize // element.itemsize, element), 0
    for part in parts:
        weights = functional.pad(part.read(), (0, padding)) if padding else part.read()
        layout.put(panels, weights.contiguous().view(element), first)
        first += len(weights)
        del weights  # before the next part is read
    return panels
