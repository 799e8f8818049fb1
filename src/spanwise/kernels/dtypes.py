"""The types of weights and of the KV cache, as NumPy dtypes."""

from typing import Any

import numpy as np

from spanwise.utils.narrow_floats import BFLOAT16 as BFLOAT16  # raw bits, since NumPy has no such type

Array = np.ndarray[Any, Any]
DType = np.dtype[Any]

FLOAT32, FLOAT16 = np.dtype(np.float32), np.dtype(np.float16)
BYTE, INT32 = np.dtype(np.uint8), np.dtype(np.int32)
FLOAT_TYPES: dict[str, DType] = {"bfloat16": BFLOAT16, "float16": FLOAT16, "float32": FLOAT32}
KV_TYPES: dict[str, DType] = FLOAT_TYPES | {"int8": np.dtype(np.int8)}


def name_of(dtype: DType) -> str:
    """A dtype's name. One that NumPy lacks, such as bfloat16, is named by its only field."""
    return dtype.names[0] if dtype.names else dtype.name
