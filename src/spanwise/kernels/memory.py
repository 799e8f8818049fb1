"""Large buffers that take memory only where they are written, and give it back when dropped."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

SLAB_BYTES = 256 << 20
ALIGNMENT = 128


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if not hasattr(mmap, "MAP_PRIVATE"):
        return torch.zeros(shape, dtype=dtype)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # streaming through small pages stalls on address translation
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class Slabs:
    """Lays tensors end to end, so that small ones get huge pages too."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = lazy_zeros((max(size, SLAB_BYTES),), torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % ALIGNMENT :]
        return taken.view(dtype).view(shape)
