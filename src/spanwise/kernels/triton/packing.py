"""Lays weights out on the device."""

import itertools
from dataclasses import dataclass, field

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


@dataclass(frozen=True, eq=False)
class DeviceMatrix:
    """A gated matrix's outputs alternate between gate and up, so that a tile holds both."""

    values: Tensor
    """Floats are `[outputs, size_k]`, and 8 bits `[groups, outputs, GROUP]`. At 4 bits, two groups share bytes.
    The bytes are signed if they hold codes for floats, which is how a kernel tells those from integers."""
    scales: Tensor | None
    zeros: Tensor | None
    """Both are `[groups, outputs]`."""
    order: Tensor | None
    bias: Tensor | None
    outputs: int
    inputs: int
    size_k: int
    """`inputs`, padded to whole blocks."""
    bits: int
    """0 for floats."""
    activation: str
    gated: bool
    serial: int = field(default_factory=itertools.count().__next__)
    """Unlike its address, never another matrix's."""

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        return self.values, self.scales, self.zeros, self.order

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
        return DeviceMatrix(values, None, None, None, biases, outputs, inputs, size_k, 0, activation, gated)

    outputs, groups = weights.scales.shape
    groups += groups % 2
    size_k, values = groups * GROUP, arranged(weights.values, groups)
    if weights.bits == 4:
        values = values[:, ::2] | values[:, 1::2] << 4
    scales, zeros = (
        None if part is None else arranged(part, groups).T.contiguous() for part in (weights.scales, weights.zeros)
    )
    order = None if weights.order is None else to_tensor(weights.order).to(device)
    order = None if order is None else functional.pad(order, (0, size_k - len(order)), value=-1)
    values = values.transpose(0, 1).contiguous().view(torch.int8 if weights.is_float else torch.uint8)
    return DeviceMatrix(
        values, scales, zeros, order, biases, outputs, weights.in_features, size_k, weights.bits, activation, gated
    )
