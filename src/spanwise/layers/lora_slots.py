"""Applies adapters' updates to one matmul, each row with its own: LoRA, DoRA and tuned biases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.interface import Kernels, LowRank
from spanwise.kernels.writable import writable_tensors
from spanwise.lora.adapter import Update

if TYPE_CHECKING:
    from spanwise.layers.linear import Linear

LEAST_SCALE = 1e-20  # a bias is divided by its row's scale, and then multiplied by it


class SlotChoice(NamedTuple):
    """Which slot each row of a batch takes."""

    slots: Buffer | int
    """int32 `[rows]`, with -1 for none, or one slot for every row."""
    table_rows: Buffer | None = None
    """Each of those plus one. It is left out when no adapter in the batch scales or shifts."""


class PackedUpdate(NamedTuple):
    """One adapter's updates to the parts of a fused matmul, as `MatmulSlots` takes them."""

    low_rank: Any
    factors: Array | None
    """`[outputs]`: DoRA's scale of each output, less 1 if the matmul ends in an activation."""
    terms: Array | None
    """`[outputs]`: what is added to each output, for a tuned bias or to keep the bias out of DoRA's scale."""


def pack_update(matmul: Linear, parts: Sequence[Update]) -> PackedUpdate:
    """Packs one adapter's updates, of which there is one for each part of the fused matmul."""
    low_ranks, factors, terms = [LowRank(part.down, part.up) for part in parts], None, None
    if matmul.adds_bias and any(part.shift is not None for part in parts):
        terms = np.concatenate([_filled(part.shift, len(part.up), 0) for part in parts])
    if any(part.scale is not None for part in parts):
        scales = [_filled(part.scale, len(part.up), 1) for part in parts]
        factors = np.concatenate(scales)
        if matmul.activates:
            low_ranks = [
                LowRank(down, up * scale[:, None]) for (down, up), scale in zip(low_ranks, scales, strict=True)
            ]
            factors -= 1
        else:
            factors[np.abs(factors) < LEAST_SCALE] = LEAST_SCALE
            bias = _filled(matmul.bias, len(factors), 0)
            terms = (bias + _filled(terms, len(factors), 0)) / factors - bias
    return PackedUpdate(matmul.kernels.pack_lora(low_ranks), factors, terms if terms is None or terms.any() else None)


class MatmulSlots:
    """The adapter slots of one matmul. A row with no adapter gives the same bits as in a batch without any.

    DoRA's scale multiplies the result. Where the kernel ends in an activation, that would be too late: the product is
    then also taken with `Linear.bare_matrix`, and `scale - 1` times it is added before the activation.
    """

    def __init__(self, matmul: Linear, count: int, updates: Sequence[PackedUpdate]) -> None:
        kernels, rows = matmul.kernels, sum(shape[0] for shape in matmul.part_shapes)
        self._low_rank = kernels.lora_slots(count, matmul.part_shapes[0][1], rows, [own.low_rank for own in updates])
        self._terms = self._factors = None
        if any(own.terms is not None for own in updates):
            self._terms = _VectorSlots(kernels, count, rows, 0)
        if any(own.factors is not None for own in updates):
            self._factors = _VectorSlots(kernels, count, rows, 0 if matmul.activates else 1)
            self._zeros = kernels.upload(np.zeros(rows, np.float32))
            if matmul.activates:
                matmul.pack_bare()

    def fits(self, update: PackedUpdate) -> bool:
        pairs = (update.terms, self._terms), (update.factors, self._factors)
        return self._low_rank.fits(update.low_rank) and all(own is None or slots for own, slots in pairs)

    def assign(self, slot: int, update: PackedUpdate | None) -> None:
        low_rank, factors, terms = update or (None, None, None)
        self._low_rank.assign(slot, low_rank)
        for own, slots in (terms, self._terms), (factors, self._factors):
            if slots:
                slots.assign(slot, own)

    def apply(
        self, matmul: Linear, x: Buffer, choice: SlotChoice, residual: Buffer | None = None, out: Buffer | None = None
    ) -> Buffer:
        kernels, added, rows = matmul.kernels, self._low_rank(x, choice.slots), choice.table_rows
        if isinstance(choice.slots, int) and (self._terms or self._factors):
            rows = kernels.upload(np.full(len(x), choice.slots + 1, np.int32))
        if rows is not None and self._terms:
            added = kernels.add_rows(added, self._terms.table, rows)
        if rows is None or not self._factors:
            return kernels.linear(x, matmul.matrix, residual, out, added)
        zeros = kernels.norm(added, self._zeros, None, 1)  # of the batch's own shape, in a recorded pass too
        factors = kernels.add_rows(zeros, self._factors.table, rows)
        if matmul.activates:
            added = kernels.elementwise(kernels.linear(x, matmul.bare_matrix), times=factors, plus=added)
            return kernels.linear(x, matmul.matrix, residual, out, added)
        scaled = kernels.elementwise(kernels.linear(x, matmul.matrix, added=added), times=factors, plus=residual)
        if out is not None:
            kernels.copy(scaled, out)
        return scaled if out is None else out


class _VectorSlots:
    """A table with a row for no adapter, and then one for each slot."""

    def __init__(self, kernels: Kernels[Any], count: int, width: int, neutral: float) -> None:
        self._kernels, self._neutral = kernels, neutral
        with writable_tensors():
            self.table = kernels.upload(np.full((count + 1, width), neutral, np.float32))

    def assign(self, slot: int, values: Array | None) -> None:
        row = _filled(values, self.table.width, self._neutral)
        self._kernels.put_rows(self.table, [slot + 1], self._kernels.upload(row[None]))


def _filled(values: Array | None, length: int, default: float) -> Array:
    return np.full(length, default, np.float32) if values is None else values
