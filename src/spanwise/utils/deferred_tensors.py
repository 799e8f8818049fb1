"""Dataclass fields that hold a NumPy array until a caller reads them, and a `torch.Tensor` from then on.

Results are computed in NumPy and promised to callers as tensors. Converting on first access means that PyTorch is
imported only by the programs that ask for a tensor.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from spanwise.utils.lazy_imports import torch

T = TypeVar("T")


class _DeferredTensor(NDArray[np.float32]):
    """Marks the arrays to convert, so that any other value assigned to the field is returned as it was given."""


class _TensorField:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return None
        if isinstance(value := vars(instance)[self._name], _DeferredTensor):
            value = vars(instance)[self._name] = torch.from_numpy(np.asarray(value))
        return value

    def __set__(self, instance: object, value: Any) -> None:
        vars(instance)[self._name] = value


def tensor_field(name: str) -> Callable[[type[T]], type[T]]:
    """Decorates a dataclass so that its field `name` accepts a `deferred_tensor`."""

    def install(cls: type[T]) -> type[T]:
        setattr(cls, name, _TensorField(name))
        return cls

    return install


def deferred_tensor(values: Any) -> "torch.Tensor":
    """A value for a `tensor_field`, which reads back as a tensor that shares the memory of the array `values`."""
    return cast("torch.Tensor", np.asarray(values).view(_DeferredTensor))


def field_array(instance: object, name: str) -> NDArray[np.float32] | None:
    """Reads a `tensor_field` as a NumPy array, without converting it."""
    return None if (value := vars(instance)[name]) is None else np.asarray(value)
