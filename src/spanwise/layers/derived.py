"""Values that layers compute from small tensors, and that are computed again when those are replaced."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.interface import Kernels

T = TypeVar("T")


class DerivedBuffer(Buffer):
    """A buffer that is computed from weights. It is rewritten in place, so recorded passes stay valid."""

    __slots__ = ("_compute", "_kernels")

    def __init__(self, kernels: Kernels[Any], compute: Callable[[], Array]) -> None:
        super().__init__(kernels.upload(compute()).array)
        self._kernels, self._compute = kernels, compute

    def refresh(self) -> bool:
        """Computes the values again. As a `Refresh`, it returns False: no recorded pass has become invalid."""
        self._kernels.copy(self._kernels.upload(self._compute()), self)
        return False


class Derived(Generic[T]):
    """A number, or any value that only code outside a recorded pass reads."""

    def __init__(self, compute: Callable[[], T]) -> None:
        self.value, self._compute = compute(), compute

    def refresh(self) -> bool:
        """Computes the value again, and returns whether recorded passes have become invalid."""
        old, self.value = self.value, self._compute()
        return isinstance(old, float) and old != self.value  # a recorded pass holds the number itself
