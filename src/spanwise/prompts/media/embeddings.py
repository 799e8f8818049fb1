"""Validates the embeddings in a prompt, which may be NumPy arrays or tensors, and copies them as float32."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from spanwise.core.errors import InvalidInputError
from spanwise.core.span import DeviceVectors, Vectors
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
        raise InvalidInputError(f"{field} must be a dense tensor with data, not a sparse, nested or meta one.", field)
    tensor: torch.Tensor = value.detach()
    return tensor


def shaped_rows(field: str, value: Any, width: int) -> Floats:
    """Checks that `value` is `[tokens, width]` or `[1, tokens, width]`, and returns it as `[tokens, width]`."""
    rows = as_tensor(field, value)
    if rows.ndim < 2 or rows.shape[:-2] not in ((), (1,)) or rows.shape[-1] != width or not rows.shape[-2]:
        expected = f"of shape [tokens, {width}] or [1, tokens, {width}], with at least one token"
        if rows.ndim == 3 and rows.shape[0] > 1:
            expected += " (send each item of a batch as a prompt of its own)"
        raise checks.invalid(field, expected, list(rows.shape))
    return rows if rows.ndim == 2 else rows[0]


def is_broadcast(rows: Floats) -> bool:
    """Whether `rows` is an expanded tensor, whose copy would be larger than its storage."""
    return is_tensor(rows) and rows.nbytes > rows.untyped_storage().nbytes()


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


def vectors(field: str, rows: Floats) -> Vectors:
    """A span that owns a copy of `rows`. Rows that are on a GPU stay there."""
    if isinstance(rows, np.ndarray) or not rows.is_cuda:
        return Vectors(finite_copy(field, rows))
    own = rows.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return DeviceVectors(own, host=finite_copy(field, own))  # reading it back also waits for the caller's stream
