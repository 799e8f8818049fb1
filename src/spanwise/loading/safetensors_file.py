"""Reads the tensors of a safetensors file, one at a time."""

import functools
import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from spanwise.core.errors import CheckpointError
from spanwise.kernels.dtypes import BFLOAT16, BYTE, FLOAT16, FLOAT32, DType
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.loading.mapped_file import MappedFile
from spanwise.utils.narrow_floats import FP8_E4M3

E8M0 = np.dtype([("fp8_e8m0", np.uint8)])
DTYPES: dict[str, DType] = {"BF16": BFLOAT16, "F16": FLOAT16, "F32": FLOAT32, "F64": np.dtype(np.float64)}
DTYPES |= {"I8": np.dtype(np.int8), "I32": np.dtype(np.int32), "I64": np.dtype(np.int64)}
DTYPES |= {"U8": BYTE, "F8_E4M3": FP8_E4M3, "F8_E8M0": E8M0}


def open_safetensors(path: Path) -> dict[str, LazyTensor]:
    """The library checks the file. It cannot give bfloat16 to NumPy, so the tensors are mapped here."""
    try:
        with safe_open(path, framework="np", backend="pread"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data, mapped = file.tell(), MappedFile(file)
    except (SafetensorError, OSError) as error:
        raise damaged(path, error) from error
    tensors = {}
    for name, entry in header.items():
        if name != "__metadata__":
            shape, dtype = tuple(entry["shape"]), DTYPES.get(entry["dtype"]) or unreadable(entry["dtype"])
            tensors[name] = LazyTensor(
                shape, dtype, functools.partial(mapped.map, data + entry["data_offsets"][0], shape, dtype)
            )
    return tensors


def unreadable(name: str) -> DType:
    """Stands for a type that no layer takes, so that an error can name it."""
    return np.dtype([(name, np.uint8)])


def damaged(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(f"The checkpoint file {path} is cut off or damaged ({error}): download it again.")
