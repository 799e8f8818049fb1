"""Weights on the host, before a back end packs them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spanwise.kernels.dtypes import BFLOAT16, FLOAT32, Array, DType
from spanwise.kernels.formats.blocks import BlockTensor, BlockType
from spanwise.kernels.formats.fp8 import Fp8Tensor
from spanwise.kernels.formats.integer_layout import IntegerLayout
from spanwise.kernels.formats.places import Index as Index
from spanwise.utils.narrow_floats import to_bfloat16, to_float32


@dataclass(frozen=True)
class IntegerTensor:
    """`[outputs, inputs]` weights as a quantised checkpoint has them: `(values - zeros) * scales`, by group."""

    values: Array
    """uint8, below `2 ** bits`."""
    scales: Array
    zeros: Array
    """Both are float32 `[outputs, groups]`."""
    groups: Array
    """Each input's group."""
    bits: int

    def floats(self) -> Array:
        weights: Array = (self.values - self.zeros[:, self.groups]) * self.scales[:, self.groups]
        return weights

    def rows(self, index: Index) -> "IntegerTensor":
        return replace(self, values=self.values[index], scales=self.scales[index], zeros=self.zeros[index])

    def columns(self, index: Index) -> "IntegerTensor":
        return replace(self, values=self.values[:, index], groups=self.groups[index])


class QuantisedWeight(NamedTuple):
    """Integer weights as kernels take them: `(values - zeros) * scales`, with the last two for each group."""

    values: Array
    """uint8 `[outputs, groups, GROUP]`, below `2 ** bits`."""
    scales: Array
    """`[outputs, groups]`, in float16 if that is exact, and otherwise in float32."""
    zeros: Array | None
    """float16 `[outputs, groups]`. None if all are `2 ** (bits - 1)`."""
    order: Array | None
    """int32: the input that each place in the groups meets, or -1 for none. None if they lie in order."""
    in_features: int
    bits: int
    is_float: bool = False
    """If so, the values are codes for the numbers in `float_codes(bits)`, with no zeros. Not for the native kernels."""
    minimums: Array | None = None
    """Subtracted last, and shaped as the scales are. Here a group may have two of each. Not for the native kernels."""
    zero_point: int | None = None
    """With no `zeros`, what they all are, if not `2 ** (bits - 1)`. Not for the native kernels."""

    @property
    def centre(self) -> int:
        """The zero point of every value, if there are no `zeros`."""
        return 1 << self.bits - 1 if self.zero_point is None else self.zero_point


@dataclass(frozen=True, eq=False)
class Rounding:
    """How the native kernels are to round floating-point weights."""

    layout: IntegerLayout
    input_scales: Array | None = None
    """float32 `[inputs]`. With them, each input is multiplied by its own, and then each group of inputs is rotated.
    The weights get the inverse before they are rounded."""


class Origin(NamedTuple):
    """The checkpoint's matrix that some weights come from, and the cuts that were made in it."""

    name: str
    shape: tuple[int, ...]
    """As `[outputs, inputs]`, even if the checkpoint stores it transposed."""
    rows: tuple[Index, ...] = ()
    columns: tuple[Index, ...] = ()
    expert: int | None = None
    """The expert's index along the first axis, if the checkpoint stacks it with others."""


@dataclass(frozen=True)
class LazyTensor:
    """A checkpoint's tensor, read only when it is needed. Cut it with these methods, never inside `read`."""

    shape: tuple[int, ...]
    dtype: DType
    read: Callable[[], Array]
    """Returns its values. The array may be mapped from a file, so copy what must last."""
    origin: Origin | None = None
    integers: Callable[[], IntegerTensor] | None = None
    """For GPTQ, AWQ and the like: reads the stored integers. `read` then gives them dequantised."""
    bits: int | None = None
    """The width of those integers."""
    blocks: BlockTensor | None = None
    """The stored form of a matrix that is in ggml's blocks."""
    fp8: Fp8Tensor | None = None
    """The stored form of a matrix that is in FP8."""
    rounding: Rounding | None = None
    """Set by a `Format`, after the last cut."""
    experts: "Callable[[int], LazyTensor] | None" = None
    """For a stack of quantised matrices: gives one of them, as it is stored."""
    transpose: "LazyTensor | None" = None
    """For a quantised matrix that is presented transposed: the matrix as it is stored."""

    @classmethod
    def of(cls, array: Array) -> "LazyTensor":
        return cls(array.shape, array.dtype, lambda: array)

    @classmethod
    def of_blocks(cls, kind: BlockType, shape: tuple[int, int], read: Callable[[], Array]) -> "LazyTensor":
        """`read` gives uint8 `[outputs, bytes]`."""
        blocks = BlockTensor(kind, read, range(shape[1]))
        return cls(shape, FLOAT32, blocks.floats, blocks=blocks)

    @classmethod
    def of_fp8(cls, fp8: Fp8Tensor) -> "LazyTensor":
        return cls((len(fp8.outputs), len(fp8.inputs)), FLOAT32, fp8.floats, fp8=fp8)

    @classmethod
    def of_stack(cls, shape: tuple[int, ...], expert: "Callable[[int], LazyTensor]") -> "LazyTensor":
        def read() -> Array:
            return np.stack([to_float32(expert(index).read()) for index in range(shape[0])])

        return cls(shape, FLOAT32, read, experts=expert)

    @classmethod
    def of_transpose(cls, stored: "LazyTensor") -> "LazyTensor":
        """The transpose of `stored`, for a family that calls `transposed` on it and so regains the stored format."""
        return cls(stored.shape[::-1], stored.dtype, lambda: stored.read().T, transpose=stored)

    @property
    def is_packable(self) -> bool:
        """Whether it is quantised in a way that the native kernels pack for themselves."""
        return bool(self.blocks or self.fp8)

    def rows(self, index: Index) -> "LazyTensor":
        integers = self.integers
        return LazyTensor(
            (_length(index, self.shape[0]), *self.shape[1:]),
            self.dtype,
            lambda: self.read()[index],
            self.origin and self.origin._replace(rows=(*self.origin.rows, index)),
            integers and (lambda: integers().rows(index)),
            self.bits,
            self.blocks and self.blocks.rows(index),
            self.fp8 and self.fp8.rows(index),
        )

    def columns(self, index: Index) -> "LazyTensor":
        integers = self.integers
        return LazyTensor(
            (self.shape[0], _length(index, self.shape[1])),
            self.dtype,
            lambda: self.read()[:, index],
            self.origin and self.origin._replace(columns=(*self.origin.columns, index)),
            integers and (lambda: integers().columns(index)),
            self.bits,
            self.blocks and self.blocks.columns(index),
            self.fp8 and self.fp8.columns(index),
        )

    def transposed(self) -> "LazyTensor":
        """The transpose, for a checkpoint that stores `[inputs, outputs]`. Call it before any cut."""
        shape, fp8 = self.shape[::-1], self.fp8 and self.fp8.transposed()
        turned = self.transpose or LazyTensor(shape, self.dtype, lambda: self.read().T, fp8=fp8)
        return replace(turned, origin=self.origin and self.origin._replace(shape=shape))

    def expert(self, index: int) -> "LazyTensor":
        """One expert of a stacked tensor. Call it before any cut."""
        origin = self.origin and Origin(self.origin.name, self.shape[1:], expert=index)
        if self.experts:
            return replace(self.experts(index), origin=origin)
        return LazyTensor(self.shape[1:], self.dtype, lambda: self.read()[index], origin)

    def widened(self) -> "LazyTensor":
        """As plain float32 values."""
        return LazyTensor(self.shape, FLOAT32, lambda: to_float32(self.read()), self.origin)

    def narrowed(self) -> "LazyTensor":
        """Rounded to bfloat16, unless it is already narrower."""
        if self.is_packable:
            return self
        return LazyTensor(self.shape, BFLOAT16, lambda: to_bfloat16(self.read()), self.origin)


def _length(index: Index, whole: int) -> int:
    return len(range(whole)[index] if isinstance(index, slice) else index)
