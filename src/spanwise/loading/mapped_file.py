"""Maps a checkpoint's tensors into memory."""

import math
import mmap
import os
import weakref
from typing import BinaryIO

import numpy as np

from spanwise.kernels.dtypes import Array, DType


class MappedFile:
    """Each tensor has a mapping of its own, so its pages leave the process once it is packed."""

    def __init__(self, file: BinaryIO) -> None:
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def map(self, start: int, shape: tuple[int, ...], dtype: DType) -> Array:
        if not (count := math.prod(shape)):
            return np.empty(shape, dtype)
        skipped = start % mmap.ALLOCATIONGRANULARITY
        size = skipped + count * dtype.itemsize
        memory = mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ, offset=start - skipped)
        return np.frombuffer(memory, dtype, count, skipped).reshape(shape)
