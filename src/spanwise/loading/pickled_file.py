"""Reads the tensors of a file that PyTorch saved, as data only."""

import functools
import pickle
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from spanwise.core.errors import CheckpointError
from spanwise.kernels.dtypes import BFLOAT16, DType
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.kernels.torch_arrays import to_array
from spanwise.loading.safetensors_file import damaged, unreadable


def open_pickled(path: Path) -> dict[str, LazyTensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        message = f"{path} is damaged or holds more than tensors, and was not loaded: use safetensors weights."
        raise CheckpointError(message) from error
    except Exception as error:  # a cut-off pickle can fail in any way
        raise damaged(path, error) from error
    if not isinstance(tensors, dict):
        raise CheckpointError(f"{path} holds no named tensors: save the model's state_dict.")
    return {
        name.replace("_timm_module.", ""): LazyTensor(
            tuple(each.shape), _dtype(each), functools.partial(to_array, each)
        )
        for name, each in tensors.get("state_dict", tensors).items()
        if isinstance(each, Tensor) and each.layout == torch.strided
    }


def _dtype(tensor: Tensor) -> DType:
    name = str(tensor.dtype).removeprefix("torch.")
    return BFLOAT16 if name == "bfloat16" else np.dtype(name) if name in np.sctypeDict else unreadable(name)
