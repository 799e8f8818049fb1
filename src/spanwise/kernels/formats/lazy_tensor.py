"""Weights as a checkpoint holds them, before a kernel set packs them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 32
"""Inputs that share a scale, in the integer kernels."""

Index = slice | Tensor


@dataclass(frozen=True)
class Integers:
    """`[outputs, inputs]` weights that are `(values - zeros[:, groups]) * scales[:, groups]`."""

    values: Tensor
    """uint8, below `2 ** bits`."""
    scales: Tensor
    zeros: Tensor
    """Both are float32 `[outputs, groups]`."""
    groups: Tensor
    """Each input's group."""
    bits: int

    def floats(self) -> Tensor:
        return (self.values - self.zeros[:, self.groups]) * self.scales[:, self.groups]

    def rows(self, index: Index) -> "Integers":
        return replace(self, values=self.values[index], scales=self.scales[index], zeros=self.zeros[index])

    def columns(self, index: Index) -> "Integers":
        return replace(self, values=self.values[:, index], groups=self.groups[index])


class QuantisedWeight(NamedTuple):
    """Integer weights as kernels take them: `(values - zeros) * scales`, with the last two for each block."""

    values: Tensor
    """uint8 `[outputs, blocks, BLOCK]`, below `2 ** bits`."""
    scales: Tensor
    """`[outputs, blocks]`, in float16 if that is exact, and otherwise in float32."""
    zeros: Tensor | None
    """float16 `[outputs, blocks]`. None if all are `2 ** (bits - 1)`."""
    order: Tensor | None
    """int32: the input that each place in the blocks meets, or -1 for none. None if they lie in order."""
    inputs: int
    bits: int

    def floats(self, rows: Index) -> Tensor:
        zeros = 2.0 ** (self.bits - 1) if self.zeros is None else self.zeros[rows, :, None]
        flat = ((self.values[rows].float() - zeros) * self.scales[rows, :, None]).flatten(1)
        return flat[:, : self.inputs] if self.order is None else flat[:, self.order.argsort()[-self.inputs :]]


class Origin(NamedTuple):
    """The checkpoint's matrix that some weights were cut from, so that an adapter's can be cut alike."""

    name: str
    shape: tuple[int, ...]
    rows: tuple[Index, ...] = ()
    columns: tuple[Index, ...] = ()


@dataclass(frozen=True)
class LazyTensor:
    """A checkpoint's tensor, read only when it is needed. Cut it with these methods, never inside `read`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    origin: Origin | None = None
    integers: Callable[[], Integers] | None = None
    """If it is stored quantised. `read` then gives what they stand for."""
    bits: int | None = None
    """Of those integers."""

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.contiguous)

    def rows(self, index: Index) -> "LazyTensor":
        integers = self.integers
        return LazyTensor(
            (_length(index, self.shape[0]), *self.shape[1:]),
            self.dtype,
            lambda: self.read()[index],
            self.origin and self.origin._replace(rows=(*self.origin.rows, index)),
            integers and (lambda: integers().rows(index)),
            self.bits,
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
        )

    def transposed(self) -> "LazyTensor":
        """For a checkpoint that stores `[inputs, outputs]`. It comes before any cut."""
        shape = self.shape[::-1]
        return LazyTensor(shape, self.dtype, lambda: self.read().T, self.origin and Origin(self.origin.name, shape))


def _length(index: Index, whole: int) -> int:
    return len(range(whole)[index] if isinstance(index, slice) else index)
