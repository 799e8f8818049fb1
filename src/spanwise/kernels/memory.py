"""Large buffers. On the CPU they take memory only where they are written, and give it back when dropped."""

import contextlib
import gc
import math
import mmap
import threading

import torch
from torch import Tensor

from spanwise.kernels.interface import page_shape

SLAB_BYTES = 256 << 20
ALIGNMENT = 128
CPU = torch.device("cpu")
CAPTURING = threading.Lock()
"""Held while a CUDA graph is captured, and by work on a whole GPU, which would spoil another thread's capture."""


def release_gpu_memory() -> None:
    """Gives the driver what PyTorch keeps for reuse, which would otherwise count as taken."""
    if torch.cuda.is_initialized():
        gc.collect()  # an engine that was dropped may still hold its cache
        with CAPTURING:
            torch.cuda.empty_cache()


def gpu_bytes_held(device: torch.device) -> int:
    """By this process."""
    if device == CPU:
        return 0
    release_gpu_memory()
    return torch.cuda.memory_reserved(device)


def gpu_bytes(device: torch.device) -> tuple[int, int]:
    """Those that are free, and all."""
    release_gpu_memory()
    return torch.cuda.mem_get_info(device)


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if device != CPU or not hasattr(mmap, "MAP_PRIVATE"):
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # streaming through small pages stalls on address translation
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def page_bytes(layers: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> int:
    """With room for an odd number of heads: at a stride of a power of two, one head's pages evict each other."""
    return (layers * kv_heads | 1) * math.prod(page_shape(1, head_dim)) * dtype.itemsize


def lazy_pages(
    count: int, layers: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """`[count, layers, *page_shape]`."""
    shape = layers, *page_shape(kv_heads, head_dim)
    padded = lazy_zeros((count, page_bytes(layers, kv_heads, head_dim, dtype) // dtype.itemsize), dtype, device)
    return padded[:, : math.prod(shape)].view(count, *shape)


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
