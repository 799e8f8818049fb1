"""Allocates large arrays on the host, which take memory only where they are written and free it when dropped."""

import contextlib
import math
import mmap
import sys
from collections.abc import Iterable

import numpy as np

from spanwise.kernels.dtypes import BYTE, Array, DType

SLAB_BYTES = 256 << 20
ALIGNMENT = 128


def release_gpu_memory() -> None:
    """Gives the driver what PyTorch keeps for reuse, if a GPU was ever used."""
    if (backend := sys.modules.get("spanwise.kernels.torch_backend")) is not None:
        backend.empty_cache()


def lazy_zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """Zeros in an anonymous mapping, on huge pages where the system allows."""
    size = math.prod(shape) * dtype.itemsize
    if not size or not hasattr(mmap, "MAP_PRIVATE"):
        return np.zeros(shape, dtype)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # streaming through small pages stalls on address translation
    return np.frombuffer(memory, np.uint8).view(dtype).reshape(shape)


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """As `np.empty`, but aligned to a cache line."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


class SlabAllocator:
    """A bump allocator over large mappings, so that small arrays get huge pages too."""

    def __init__(self) -> None:
        self._rest: Array = np.empty(0, np.uint8)
        self._before = self._rest

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = lazy_zeros((max(size, SLAB_BYTES),), BYTE)
        self._before = self._rest
        taken, self._rest = self._rest[:size], self._rest[size + -size % ALIGNMENT :]
        return taken.view(dtype).reshape(shape)

    def free_last(self, last: Array) -> None:
        """Lets the next array have the memory of the last one."""
        last.fill(0)
        self._rest = self._before


class MatrixAllocator:
    """Allocates one packed matrix's arrays. Repacking reuses its `earlier` ones where shape and dtype match."""

    def __init__(self, slabs: SlabAllocator, earlier: Iterable[Array] = ()) -> None:
        self.arrays: list[Array] = []
        self._slabs, self._earlier, self._last_is_new = slabs, list(earlier), False

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """An array that the caller writes whole."""
        fitting = (at for at, array in enumerate(self._earlier) if (array.shape, array.dtype) == (shape, dtype))
        self._last_is_new = (at := next(fitting, None)) is None
        self.arrays.append(self._slabs.zeros(shape, dtype) if at is None else self._earlier.pop(at))
        return self.arrays[-1]

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        array = self.empty(shape, dtype)
        if not self._last_is_new:
            array.view(np.uint8).fill(0)
        return array

    def free_last(self) -> None:
        """Drops the last array."""
        last = self.arrays.pop()
        if self._last_is_new:
            self._slabs.free_last(last)
