"""Lays weights out on the device."""

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.integer_layout import GROUP
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight
from spanwise.kernels.torch_arrays import to_tensor

BLOCK_K = 2 * GROUP
OUTPUT_UNIT = 16
"""Inputs and outputs are padded to multiples of these, so that loads are whole and aligned."""


class Coding(NamedTuple):
    """What a matrix's codes stand for: `(code - centre - offset) * scale`, unless a flag says otherwise."""

    bits: int = 0
    """0 if the weights are plain floats."""
    centre: int = 0
    runs: int = 1
    """The scales in a group."""
    is_float: bool = False
    """`float_codes(bits)[code] * scale`."""
    has_minimums: bool = False
    """`(code - centre) * scale - offset`."""


@dataclass(frozen=True, eq=False)
class DeviceMatrix:
    """A fused matrix, as the Triton matmuls read it.

    A gated matrix's outputs alternate between gate and up, so that a tile holds both.
    """

    values: Tensor
    """Floats are `[outputs, size_k]`, and 8 bits `[groups, outputs, GROUP]`. At 4 bits, two groups share bytes."""
    scales: Tensor | None
    offsets: Tensor | None
    """Both are `[groups * runs, outputs]`."""
    order: Tensor | None
    bias: Tensor | None
    outputs: int
    inputs: int
    size_k: int
    """`inputs`, padded to whole blocks."""
    coding: Coding
    activation: str
    gated: bool
    serial: int = field(default_factory=itertools.count().__next__)
    """A key for caches. Unlike an address, it is never reused by another matrix."""

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        return self.values, self.scales, self.offsets, self.order

    @functools.cached_property
    def kind(self) -> tuple[Any, ...]:
        """What selects a kernel's variant. Matrices of one kind can share a launch."""
        dtypes = (None if tensor is None else str(tensor.dtype) for tensor in (*self.tensors, self.bias))
        return self.coding, self.activation, self.gated, *dtypes

    @property
    def width(self) -> int:
        return self.outputs // 2 if self.gated else self.outputs

    @property
    def pitch(self) -> int:
        """The outputs, with their padding."""
        return self.outputs + -self.outputs % OUTPUT_UNIT


def pack(
    weights: list[LazyTensor] | QuantisedWeight, bias: Array | None, activation: str, gated: bool, device: torch.device
) -> DeviceMatrix:
    def arranged(values: Array | Tensor, length: int = 0) -> Tensor:
        """A copy with its outputs in order and padded, and its second dimension padded to `length`."""
        tensor = (values if isinstance(values, Tensor) else to_tensor(values)).to(device)
        if gated:
            tensor = tensor.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)
        margins = [0, 0] * (tensor.dim() - 2) + ([0, length - tensor.shape[1]] if length else [])
        return functional.pad(tensor, [*margins, 0, -len(tensor) % OUTPUT_UNIT]).contiguous()

    biases = None if bias is None else arranged(bias)
    if not isinstance(weights, QuantisedWeight):
        outputs, inputs = sum(part.shape[0] for part in weights), weights[0].shape[1]
        size_k = inputs + -inputs % BLOCK_K
        values = arranged(torch.cat([to_tensor(part.read()).to(device) for part in weights]), size_k)
        return DeviceMatrix(values, None, None, None, biases, outputs, inputs, size_k, Coding(), activation, gated)

    outputs, groups, _ = weights.values.shape
    runs, groups = weights.scales.shape[1] // groups, groups + groups % 2
    centre, has_minimums = weights.centre if weights.zeros is None else 0, weights.minimums is not None
    coding = Coding(weights.bits, centre, runs, weights.is_float, has_minimums)
    size_k, values = groups * GROUP, arranged(weights.values, groups)
    if weights.bits == 4:
        values = values[:, ::2] | values[:, 1::2] << 4
    scales, offsets = (
        None if part is None else arranged(part, groups * runs).T.contiguous()
        for part in (weights.scales, weights.minimums if has_minimums else weights.zeros)
    )
    order = None if weights.order is None else to_tensor(weights.order).to(device)
    order = None if order is None else functional.pad(order, (0, size_k - len(order)), value=-1)
    values = values.transpose(0, 1).contiguous()
    return DeviceMatrix(
        values, scales, offsets, order, biases, outputs, weights.in_features, size_k, coding, activation, gated
    )


def overwrite(old: DeviceMatrix, new: DeviceMatrix) -> bool:
    """Copies the values of `new` into `old`. False if they are not laid out alike."""
    if (old.kind, old.values.shape) != (new.kind, new.values.shape):
        return False
    for kept, made in zip((*old.tensors, old.bias), (*new.tensors, new.bias), strict=True):
        if kept is not None and made is not None:
            kept.copy_(made)
    return True
