"""Validates the embeddings in a prompt, which may be NumPy arrays or tensors, and copies them as float32."""

from typing import Any

import numpy as np

from spanwise.core.span import DeviceVectors, Vectors
from spanwise.utils import checks
from spanwise.utils.float_arrays import Floats, as_tensor, finite_copy
from spanwise.utils.lazy_imports import is_tensor, torch


def shaped_rows(field: str, value: Any, width: int) -> Floats:
    """Checks that `value` is `[tokens, width]` or `[1, tokens, width]`, and returns it as `[tokens, width]`."""
    rows = as_tensor(field, value)
    if rows.ndim < 2 or rows.shape[:-2] not in ((), (1,)) or rows.shape[-1] != width or not rows.shape[-2]:
        remedy = f"send [tokens, {width}] or [1, tokens, {width}], with at least one token"
        if rows.ndim == 3 and rows.shape[0] > 1:
            remedy += ", and each item of a batch as a prompt of its own"
        raise checks.refusal(field, f"{field} has the wrong shape, {list(rows.shape)}", remedy)
    return rows if rows.ndim == 2 else rows[0]


def is_broadcast(rows: Floats) -> bool:
    """Whether `rows` is an expanded tensor, whose copy would be larger than its storage."""
    return is_tensor(rows) and rows.nbytes > rows.untyped_storage().nbytes()


def vectors(field: str, rows: Floats) -> Vectors:
    """A span that owns a copy of `rows`. Rows that are on a GPU stay there."""
    if isinstance(rows, np.ndarray) or not rows.is_cuda:
        return Vectors(finite_copy(field, rows))
    own = rows.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return DeviceVectors(own, host=finite_copy(field, own))  # reading it back also waits for the caller's stream
