"""The layout of a weight matrix for csrc/linear.cpp.

A panel is two vectors of adjacent outputs, stored depth by depth, so a product reads it as one
stream. In a gated matrix the first vector is the gate and the second is up. bfloat16 stores depths
k and k + 1 side by side, which suits both the bfloat16 dot product and widening by shift and mask.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from spanwise.kernels.interface import ACTIVATIONS, Stored
from spanwise.kernels.memory import Slabs

CHUNK = 16


@dataclass(frozen=True)
class PackedMatrix:
    panels: Tensor
    """`[panel, depth, column]`, where an element is one weight or a pair of bfloat16."""
    dtype: torch.dtype
    bias: Tensor | None
    activation: int
    gated: bool
    width: int
    depth: int

    @property
    def padded_depth(self) -> int:
        return self.depth + -self.depth % CHUNK


def pack(
    parts: list[Stored], bias: Tensor | None, activation: str, gated: bool, lanes: int, slabs: Slabs
) -> PackedMatrix:
    dtype, depth = parts[0].dtype, parts[0].shape[1]
    element = torch.int32 if dtype == torch.bfloat16 else dtype
    counts = [part.shape[0] for part in parts]
    if gated:
        width, outputs = counts[0], torch.arange(counts[0])
        gate = outputs // lanes * 2 * lanes + outputs % lanes
        places = torch.cat([gate, gate + lanes])
    else:
        width, places = sum(counts), torch.arange(sum(counts))

    columns, padding = 2 * lanes, -depth % CHUNK
    count = 2 * math.ceil((int(places[-1]) + 1) / (2 * columns))
    panels = slabs.zeros((count, (depth + padding) * dtype.itemsize // element.itemsize, columns), element)
    for part, place in zip(parts, places.split(counts), strict=True):
        weights = functional.pad(part.read(), (0, padding)) if padding else part.read()
        panels[place // columns, :, place % columns] = weights.contiguous().view(element)
        del weights  # before the next part is read
    if bias is not None:
        bias = torch.zeros(count * columns, dtype=torch.float32).index_copy_(0, places, bias)
    return PackedMatrix(panels, dtype, bias, ACTIVATIONS.index(activation), gated, width, depth)
