"""Reads the tensors of a safetensors file, one at a time."""

import functools
import json
import math
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from spanwise.core.errors import CheckpointError
from spanwise.kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from spanwise.kernels.formats.lazy_tensor import LazyTensor

DTYPES: dict[str, DType] = {"BF16": BFLOAT16, "F16": FLOAT16, "F32": FLOAT32, "F64": np.dtype(np.float64)}
DTYPES |= {"I8": np.dtype(np.int8), "I32": np.dtype(np.int32), "I64": np.dtype(np.int64)}


def open_safetensors(path: Path) -> dict[str, LazyTensor]:
    """The library checks the file. It cannot give bfloat16 to NumPy, so the tensors are mapped here."""
    try:
        with safe_open(path, framework="np", backend="pread"):
            file = _File(path)
    except (SafetensorError, OSError) as error:
        raise damaged(path, error) from error
    tensors = {}
    for name, entry in file.header.items():
        if name != "__metadata__":
            shape, dtype = tuple(entry["shape"]), DTYPES.get(entry["dtype"]) or unreadable(entry["dtype"])
            tensors[name] = LazyTensor(
                shape, dtype, functools.partial(file.map, entry["data_offsets"][0], shape, dtype)
            )
    return tensors


def unreadable(name: str) -> DType:
    """Stands for a type that no layer takes, so that an error can name it."""
    return np.dtype([(name, np.uint8)])


def damaged(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(f"The checkpoint file {path} is cut off or damaged ({error}): download it again.")


class _File:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._data, self._descriptor = file.tell(), os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def map(self, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """Each tensor has a mapping of its own, so its pages leave the process once it is packed."""
        if not (count := math.prod(shape)):
            return np.empty(shape, dtype)
        start = self._data + offset
        skipped = start % mmap.ALLOCATIONGRANULARITY
        size = skipped + count * dtype.itemsize
        memory = mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ, offset=start - skipped)
        return np.frombuffer(memory, dtype, count, skipped).reshape(shape)
