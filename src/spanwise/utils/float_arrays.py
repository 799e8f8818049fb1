"""Validates the floats that callers pass, which may be NumPy arrays or tensors."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from spanwise.core.errors import InvalidInputError
from spanwise.utils import checks, narrow_floats, preparation
from spanwise.utils.lazy_imports import is_tensor, torch

Floats: TypeAlias = "NDArray[Any] | torch.Tensor"


def holds_floats(value: Any) -> bool:
    """Whether `value` is an array or a tensor of floats."""
    if isinstance(value, np.ndarray):
        return bool(value.dtype.kind == "f" or value.dtype in narrow_floats.MANTISSA_BITS)
    return is_tensor(value) and value.is_floating_point()


def as_tensor(field: str, value: Any) -> Floats:
    """Checks that `value` is a dense array or tensor of floats, and returns it without copying."""
    if not holds_floats(value):
        raise checks.invalid(field, "a tensor of floats", getattr(value, "dtype", type(value)))
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if value.layout != torch.strided or value.is_nested or value.is_meta:
        raise checks.refusal(field, f"{field} is a sparse, nested or meta tensor", "pass a dense tensor with data")
    tensor: torch.Tensor = value.detach()
    return tensor


def finite_copy(field: str, tensor: Floats) -> NDArray[np.float32]:
    """A contiguous float32 copy in host memory. Raises if any value is NaN or infinite."""
    preparation.hold(4 * math.prod(tensor.shape), field)
    if isinstance(tensor, np.ndarray):
        values = narrow_floats.to_float32(tensor)
    else:
        values = torch.empty(tensor.shape, dtype=torch.float32).copy_(tensor).numpy()
    if not np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
        raise InvalidInputError(f"{field} holds NaN, or a value too large for float32: send finite numbers.", field)
    return values
