"""Rounds weights to int8 or int4 in PyTorch, on the host."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.integer_layout import GROUP
from spanwise.kernels.torch_arrays import to_tensor

ROUNDED_AT_ONCE = 1 << 18  # weights, which then stay in the CPU's caches
INT4_REACHES = (7.0, 7.6, 8.0, 8.4, 9.0)  # the levels tried for a group's largest weight; past 8 it is clipped


def quantise(weights: Array, bits: int) -> tuple[Array, Array]:
    """Rounds `[outputs, inputs]` weights, and gives the `values` and `scales` of a `QuantisedWeight`."""
    (count, inputs), at_once = weights.shape, max(1, ROUNDED_AT_ONCE // weights.shape[1])
    groups = math.ceil(inputs / GROUP)
    values, scales = np.empty((count, groups, GROUP), np.uint8), np.empty((count, groups), np.float16)
    for rows in (slice(start, start + at_once) for start in range(0, count, at_once)):
        grouped = functional.pad(to_tensor(weights[rows]).float(), (0, -inputs % GROUP)).unflatten(1, (-1, GROUP))
        own = (grouped.abs().amax(2, keepdim=True) / 127 if bits == 8 else _int4_scales(grouped)).half()
        values[rows] = _levels(grouped, own.float(), bits).add_(2 ** (bits - 1)).to(torch.uint8).numpy()
        scales[rows] = own[:, :, 0].numpy()
    return values, scales


def _levels(groups: Tensor, scales: Tensor, bits: int) -> Tensor:
    return (groups * torch.where(scales == 0, 0, 1 / scales)).round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _int4_scales(groups: Tensor) -> Tensor:
    """The scale of least squared error among a few. Its sign gives the odd level, -8, to the larger side."""
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    extreme = torch.where(high > -low, high, low)
    best, most = extreme / -8, torch.zeros_like(extreme)
    for reach in INT4_REACHES:
        levels = _levels(groups, extreme / -reach, 4)
        overlap = (levels * groups).sum(2, keepdim=True)
        scales = overlap / levels.square_().sum(2, keepdim=True).clamp_(min=1)
        best, most = torch.where(scales * overlap > most, scales, best), torch.fmax(most, scales * overlap)
    return best
