"""Puts weights into the blocks that the integer kernels take: rounded to them, or with their integers unchanged."""

import torch
from torch import Tensor
from torch.nn import functional

from spanwise.core.errors import CheckpointError
from spanwise.kernels.formats.lazy_tensor import BLOCK, Integers, LazyTensor, QuantisedWeight

ROUNDED_AT_ONCE = 1 << 18  # weights, which then stay in the CPU's caches
INT4_REACHES = (7.0, 7.6, 8.0, 8.4, 9.0)  # the levels tried for a block's largest weight; past 8 it is clipped


def rounded(parts: list[LazyTensor], bits: int) -> QuantisedWeight:
    """Reads one part at a time, so the whole is never held in floating point."""
    outputs, inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
    count, done = -(-inputs // BLOCK), 0
    values, scales = (
        torch.empty(outputs, count, BLOCK, dtype=torch.uint8),
        torch.empty(outputs, count, dtype=torch.half),
    )
    for part in parts:
        for rows in part.read().split(max(1, ROUNDED_AT_ONCE // inputs)):
            blocks = functional.pad(rows.float(), (0, -inputs % BLOCK)).reshape(len(rows), count, BLOCK)
            own = (blocks.abs().amax(2, keepdim=True) / 127 if bits == 8 else _int4_scales(blocks)).half()
            if not own.isfinite().all():
                name = part.origin.name if part.origin else "A matrix"
                raise CheckpointError(f"{name} holds NaN or huge values, and cannot be quantised: check the file.")
            values[done : done + len(rows)] = _levels(blocks, own.float(), bits).add_(2 ** (bits - 1))
            scales[done : done + len(rows)] = own[:, :, 0]
            done += len(rows)
    return QuantisedWeight(values, scales, None, None, inputs, bits)


def _levels(blocks: Tensor, scales: Tensor, bits: int) -> Tensor:
    return (blocks * torch.where(scales == 0, 0, 1 / scales)).round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _int4_scales(blocks: Tensor) -> Tensor:
    """The scale of least squared error among a few. Its sign gives the odd level, -8, to the larger side."""
    low, high = blocks.amin(2, keepdim=True), blocks.amax(2, keepdim=True)
    extreme = torch.where(high > -low, high, low)
    best, most = extreme / -8, torch.zeros_like(extreme)
    for reach in INT4_REACHES:
        levels = _levels(blocks, extreme / -reach, 4)
        overlap = (levels * blocks).sum(2, keepdim=True)
        scales = overlap / levels.square_().sum(2, keepdim=True).clamp_(min=1)
        best, most = torch.where(scales * overlap > most, scales, best), torch.fmax(most, scales * overlap)
    return best


def unchanged(parts: list[Integers]) -> QuantisedWeight:
    """Inputs are reordered and padded until each block lies within one group of every part."""
    inputs, bits = len(parts[0].groups), max(part.bits for part in parts)
    groups = torch.stack([part.groups for part in parts]).unique(dim=1, return_inverse=True)[1]
    members = groups.argsort(stable=True).split(groups.bincount().tolist())
    order = torch.cat([functional.pad(own, (0, -len(own) % BLOCK), value=-1) for own in members])
    in_order = torch.equal(order[:inputs], torch.arange(inputs))
    values = torch.cat([part.values for part in parts])
    values = functional.pad(values, (0, -inputs % BLOCK)) if in_order else values[:, order]  # padding meets zeros
    scales = torch.cat([part.scales[:, part.groups[order[::BLOCK]]] for part in parts])
    zeros = torch.cat([part.zeros[:, part.groups[order[::BLOCK]]] for part in parts])
    return QuantisedWeight(
        values.unflatten(1, (-1, BLOCK)),
        scales.half() if torch.equal(scales.half().float(), scales) else scales,
        None if (zeros == 2 ** (bits - 1)).all() else zeros.half(),
        None if in_order else order.int(),
        inputs,
        bits,
    )
