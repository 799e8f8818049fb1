"""Checks embedding rows and takes a copy of them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spanwise.core.errors import InvalidInputError
from spanwise.core.span import DeviceVectors, Vectors
from spanwise.utils import checks, preparation


def holds_floats(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.dtype.kind == "f")
    return isinstance(value, Tensor) and value.is_floating_point()


def as_tensor(field: str, value: Any) -> Tensor:
    if not holds_floats(value):
        raise checks.invalid(field, "a tensor of floats", getattr(value, "dtype", type(value)))
    if isinstance(value, np.ndarray):
        with np.errstate(over="ignore"):
            return torch.from_numpy(np.array(value, np.float32, order="C"))
    if value.layout != torch.strided or value.is_nested or value.is_meta:
        raise InvalidInputError(f"{field} must be a dense tensor with data, not a sparse, nested or meta one.", field)
    tensor: Tensor = value.detach()
    return tensor


def shaped_rows(field: str, value: Any, width: int) -> Tensor:
    rows = as_tensor(field, value)
    if rows.dim() < 2 or rows.shape[:-2] not in ((), (1,)) or rows.shape[-1] != width or not rows.shape[-2]:
        expected = f"of shape [tokens, {width}] or [1, tokens, {width}], with at least one token"
        raise checks.invalid(field, expected, list(rows.shape))
    return rows if rows.dim() == 2 else rows[0]


def finite_copy(field: str, tensor: Tensor) -> NDArray[np.float32]:
    preparation.hold(4 * tensor.numel(), field)
    values: NDArray[np.float32] = torch.empty(tensor.shape, dtype=torch.float32).copy_(tensor).numpy()
    if not np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
        raise InvalidInputError(f"{field} holds NaN, or a value too large for float32: send finite numbers.", field)
    return values


def vectors(field: str, rows: Tensor) -> Vectors:
    if not rows.is_cuda:
        return Vectors(finite_copy(field, rows))
    own = rows.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return DeviceVectors(own, host=finite_copy(field, own))  # reading it back also waits for the caller's stream
