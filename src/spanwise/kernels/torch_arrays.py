"""Converts between NumPy and PyTorch, bfloat16 included."""

import numpy as np
import torch
from torch import Tensor

from spanwise.kernels.dtypes import BFLOAT16, Array, DType, name_of


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, name_of(dtype))
    return found


def to_tensor(array: Array) -> Tensor:
    """A tensor that shares the array's memory if PyTorch can, and otherwise a copy."""
    if array.dtype == BFLOAT16:
        return to_tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.require(array, requirements=["ALIGNED", "WRITEABLE"]))


def to_array(tensor: Tensor) -> Array:
    tensor = tensor.detach().cpu()
    return tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
