"""The forms in which a matrix is kept in memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from spanwise.kernels.dtypes import BFLOAT16, FLOAT32, name_of
from spanwise.kernels.formats.blocks import BlockType
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight
from spanwise.kernels.interface import Kernels


class Widening(NamedTuple):
    """A part whose blocks are kept with wider codes than they were saved in."""

    type_name: str
    saved_size: int
    size: int


class Format(ABC):
    """How one back end keeps the parts of a fused `[outputs, inputs]` matrix."""

    arithmetic: str
    """The weights whose instructions multiply it: a floating-point type, "int8" or "int4"."""
    size: int
    """The bytes that it takes."""
    widenings: Sequence[Widening] = ()

    @abstractmethod
    def encode(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> list[LazyTensor] | QuantisedWeight:
        """The parts, in the form that `Kernels.pack` takes."""


def size_of(parts: list[LazyTensor], *bits: float) -> int:
    """The bytes of some parts, given the bits a weight of all or of each."""
    each = bits * len(parts) if len(bits) == 1 else bits
    return int(sum(math.prod(part.shape) * own for part, own in zip(parts, each, strict=True)) / 8)


def _widening(part: LazyTensor, kind: BlockType, bits: float) -> Widening:
    return Widening(kind.name, size_of([part], kind.bits_per_weight), size_of([part], bits))


class FloatFormat(Format):
    """Floating-point weights, at the precision that they were saved in. Blocks are widened to float32."""

    def __init__(self, parts: list[LazyTensor]) -> None:
        dtypes = {part.dtype for part in parts}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else FLOAT32  # which alone holds any two exactly
        self.arithmetic, self.size = name_of(self._dtype), size_of(parts, 8 * self._dtype.itemsize)
        self.widenings = [_widening(part, part.blocks.type, 32) for part in parts if part.blocks]

    def encode(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> list[LazyTensor]:
        return [replace(part, blocks=None) if part.dtype == self._dtype else part.widened() for part in parts]


class NativeFormat(Format):
    """Each part with its saved values, as the native kernels keep it: blocks packed, and bfloat16 in 12 bits."""

    def __init__(self, parts: list[LazyTensor]) -> None:
        largest = max(parts, key=lambda part: part.shape[0])
        self.arithmetic = largest.blocks.type.layout.arithmetic if largest.blocks else name_of(largest.dtype)
        self.size = size_of(parts, *map(self._bits, parts))
        self.widenings = [
            _widening(part, kind, self._bits(part))
            for part in parts
            if part.blocks and (kind := part.blocks.type).bits_per_weight < kind.layout.bits
        ]

    def encode(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> list[LazyTensor]:
        return parts

    @staticmethod
    def _bits(part: LazyTensor) -> float:
        if part.blocks:
            return part.blocks.type.layout.bits_per_weight
        return 12 if part.dtype == BFLOAT16 else 8 * part.dtype.itemsize
