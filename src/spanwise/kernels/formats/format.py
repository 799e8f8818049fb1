"""The forms in which a matrix is kept in memory."""

from abc import ABC, abstractmethod
from typing import Any

from spanwise.kernels.dtypes import FLOAT32, DType, name_of
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight
from spanwise.kernels.interface import Kernels


class Format(ABC):
    """How a matrix is kept. The native kernels read each format through one C++ tile, which its name selects."""

    name: str
    """A member of `Dtype` in csrc/declarations.h, in lower case."""

    @abstractmethod
    def size(self, count: int) -> int:
        """The bytes that this many weights take."""

    @abstractmethod
    def encode(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> list[LazyTensor] | QuantisedWeight:
        """The parts of a fused `[outputs, inputs]` matrix, in the form that `Kernels.pack` takes."""


class FloatFormat(Format):
    """Floating-point weights, at the precision that they were saved in."""

    def __init__(self, parts: list[LazyTensor]) -> None:
        dtypes = {part.dtype for part in parts}
        self._dtype: DType = dtypes.pop() if len(dtypes) == 1 else FLOAT32  # which alone holds any two exactly
        self.name = name_of(self._dtype)

    def size(self, count: int) -> int:
        return count * self._dtype.itemsize

    def encode(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> list[LazyTensor]:
        return [part if part.dtype == self._dtype else part.widened() for part in parts]
