"""The forms in which a matrix is kept in memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from spanwise.kernels.dtypes import BFLOAT16, FLOAT32, name_of
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight
from spanwise.kernels.interface import Kernels


class Widening(NamedTuple):
    """A quantised part that is kept in wider numbers than it was saved in."""

    type_name: str
    saved_size: int
    size: int


class Format(ABC):
    """How one back end keeps the parts of a fused `[outputs, inputs]` matrix."""

    arithmetic: str
    """The type that its matmul computes in: a floating-point type's name, "int8" or "int4"."""
    size: int
    """The packed matrix's size in bytes."""
    widenings: Sequence[Widening] = ()

    @abstractmethod
    def encode(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> list[LazyTensor] | QuantisedWeight:
        """The parts, in the form that `Kernels.pack` takes."""


def size_of(parts: list[LazyTensor], *bits: float) -> int:
    """The size of some parts in bytes, given the bits per weight of all of them or of each."""
    each = bits * len(parts) if len(bits) == 1 else bits
    return int(sum(math.prod(part.shape) * own for part, own in zip(parts, each, strict=True)) / 8)


def widenings_of(parts: list[LazyTensor], bits: float) -> list[Widening]:
    """A `Widening` to `bits` per weight for each of the parts that was saved quantised."""

    def widening(part: LazyTensor) -> Widening:
        if part.blocks:
            name, saved = part.blocks.type.name, part.blocks.type.bits_per_weight
        else:
            name, saved = (f"int{part.bits}", part.bits) if part.bits else ("FP8", 8)
        return Widening(name, size_of([part], saved), size_of([part], bits))

    return [widening(part) for part in parts if part.is_packable or part.integers]


class FloatFormat(Format):
    """Floating-point weights, at the precision that they were saved in. Others among them are widened to float32."""

    def __init__(self, parts: list[LazyTensor]) -> None:
        dtypes = {part.dtype for part in parts}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else FLOAT32  # which alone holds any two exactly
        self.arithmetic, self.size = name_of(self._dtype), size_of(parts, 8 * self._dtype.itemsize)
        self.widenings = widenings_of(parts, 32)

    def encode(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> list[LazyTensor]:
        return [replace(part, blocks=None, fp8=None) if part.dtype == self._dtype else part.widened() for part in parts]


class NativeFormat(Format):
    """The saved values unchanged, as the native kernels keep them: blocks and FP8 packed, bfloat16 in 12 bits."""

    def __init__(self, parts: list[LazyTensor]) -> None:
        largest = max(parts, key=lambda part: part.shape[0])
        if largest.blocks:
            self.arithmetic = largest.blocks.type.layout.arithmetic
        else:
            self.arithmetic = name_of(BFLOAT16 if largest.fp8 else largest.dtype)
        bits = [self._bits(part) for part in parts]
        self.size = size_of(parts, *bits)
        self.widenings = [
            widening
            for part, own in zip(parts, bits, strict=True)
            if self._is_widened(part)
            for widening in widenings_of([part], own)
        ]

    def encode(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> list[LazyTensor]:
        return [part.widened() if part.fp8 and self._is_widened(part) else part for part in parts]

    @staticmethod
    def _is_widened(part: LazyTensor) -> bool:
        if part.blocks:
            return part.blocks.type.bits_per_weight < part.blocks.type.layout.bits
        if part.fp8:
            return part.fp8.group_size is None
        return part.integers is not None  # they come here only if they are fused with floats

    @staticmethod
    def _bits(part: LazyTensor) -> float:
        if part.blocks:
            return part.blocks.type.layout.bits_per_weight
        if part.fp8 and part.fp8.group_size:
            return 8 + 32 / part.fp8.group_size
        return 12 if part.dtype == BFLOAT16 else 8 * part.dtype.itemsize
