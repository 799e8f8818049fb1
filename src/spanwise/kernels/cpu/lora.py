"""LoRA weights for csrc/lora.cpp, and the slots that point to them.

Both matrices are cut into strips of one vector of outputs, each stored input by input. In a fused matmul, a part's
outputs depend on that part's ranks alone, so a strip of the second matrix keeps only its band of inputs.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from spanwise.kernels.buffer import Buffer
from spanwise.kernels.cpu.library import Library
from spanwise.kernels.cpu.program import Schema, Words
from spanwise.kernels.dtypes import Array, DType
from spanwise.kernels.interface import LowRank
from spanwise.kernels.lora import fuse


class SlotTable:
    """`LoRASlots` as an array of pointers, so that an adapter of any rank is assigned with no copy."""

    def __init__(self, schema: Schema, count: int, apply: Callable[[Buffer, Words, Buffer | int], Buffer]) -> None:
        self._empty, self._apply = schema.struct("LoraSlot"), apply
        self._table = Words(count * len(self._empty.words))

    def fits(self, update: Words) -> bool:
        return True

    def assign(self, slot: int, update: Words | None) -> None:
        self._table.write(slot * len(self._empty.words), update or self._empty)

    def __call__(self, x: Buffer, slot_ids: Buffer | int) -> Buffer:
        return self._apply(x, self._table, slot_ids)


def pack(parts: Sequence[LowRank], library: Library, dtype: DType) -> Words:
    """Packs one adapter's updates to a fused matmul as a `LoraSlot` of csrc/declarations.h."""
    (down, down_scale), (up, up_scale) = (_strips(matrix, library.lanes) for matrix in fuse(parts))
    used = np.count_nonzero(up, axis=2)
    kept = (used.cumsum(1) > 0) & (used[:, ::-1].cumsum(1)[:, ::-1] > 0)
    weights = np.concatenate([down.reshape(-1, library.lanes), up[kept]]).astype(dtype)
    bands = np.stack([kept.argmax(1), kept.sum(1)], 1).astype(np.int64)
    return library.schema.struct(
        "LoraSlot", weights=weights, bands=bands, strips=len(down), scale=down_scale * up_scale
    )


def _strips(matrix: Array, lanes: int) -> tuple[Array, float]:
    """`[strips, inputs, lanes]`, divided by a power of two that brings any adapter into float16's precise range."""
    scale = 2.0 ** math.frexp(np.abs(matrix).max())[1]
    padded = np.pad(matrix / np.float32(scale), [(0, -len(matrix) % lanes), (0, 0)])
    return padded.reshape(-1, lanes, matrix.shape[1]).transpose(0, 2, 1), scale
