"""What the back ends that compute on PyTorch tensors have in common: memory and LoRA slots."""

import gc
import math
import threading
from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spanwise.kernels import memory, openmp
from spanwise.kernels.buffer import Buffer, values_of
from spanwise.kernels.dtypes import Array, DType
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.kernels.interface import Kernels, LoRASlots, LowRank, Matrix
from spanwise.kernels.lora import fuse
from spanwise.kernels.torch_arrays import to_array, to_tensor, torch_dtype

RANK_UNIT = 64  # slots are made for a multiple of this, so that few adapters outgrow them
ALIGNMENT = 16

CAPTURING = threading.Lock()
"""Held while a CUDA graph is captured, and by work on a whole GPU, which would spoil another thread's capture."""


def empty_cache() -> None:
    """Gives the driver what PyTorch keeps for reuse, which would otherwise count as taken."""
    if torch.cuda.is_initialized():
        gc.collect()  # an engine that was dropped may still hold its cache
        with CAPTURING:
            torch.cuda.empty_cache()


def tensor_of(buffer: Buffer | None) -> Any:
    """The tensor of an optional operand."""
    return None if buffer is None else buffer.array


class TorchKernels(Kernels[Matrix]):
    """The base of the reference and Triton back ends, whose buffers hold tensors."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device, self.threads, self.on_gpu = device, threads, device.type == "cuda"
        openmp.limit_torch_threads(threads)

    @abstractmethod
    def pack_into(self, weights: Array, into: Matrix) -> None:
        """Overwrites a float32 matrix with weights of its shape. Its memory stays where it is."""

    def upload(self, values: Array | Tensor) -> Buffer:
        if isinstance(values, Tensor):
            return Buffer(values.to(self.device).contiguous())
        return Buffer(to_device(np.ascontiguousarray(values), self.device))

    def download(self, buffer: Buffer) -> Array:
        return to_array(values_of(buffer))

    def as_tensor(self, buffer: Buffer) -> Tensor:
        tensor: Tensor = values_of(buffer)
        return tensor

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Buffer:
        if self.on_gpu:
            return Buffer(torch.zeros(shape, dtype=torch_dtype(dtype), device=self.device))
        return Buffer(to_tensor(memory.lazy_zeros(shape, dtype)))

    def view(self, memory: Buffer, stride: int, offset: int, shape: tuple[int, ...], dtype: DType) -> Buffer:
        part = memory.array.view(-1, stride)[:, offset : offset + math.prod(shape) * dtype.itemsize]
        return Buffer(part.view(torch_dtype(dtype)).unflatten(1, shape))

    def copy(self, source: Buffer, destination: Buffer) -> None:
        destination.array.copy_(source.array)

    def concat(self, parts: Sequence[Buffer], axis: int = 0) -> Buffer:
        return Buffer(torch.cat([part.array for part in parts], axis))

    def take_rows(self, table: Buffer, rows: Sequence[int] | Array) -> Buffer:
        return Buffer(table.array[self._row_index(table, rows)])

    def put_rows(self, table: Buffer, rows: Sequence[int] | Array, values: Buffer) -> None:
        table.array[self._row_index(table, rows)] = values.array

    def gpu_bytes(self) -> tuple[int, int]:
        empty_cache()
        return torch.cuda.mem_get_info(self.device) if self.on_gpu else (0, 0)

    def gpu_bytes_held(self) -> int:
        empty_cache()
        return torch.cuda.memory_reserved(self.device) if self.on_gpu else 0

    def trim_memory(self) -> None:
        empty_cache()

    def pack_lora(self, parts: Sequence[LowRank]) -> Sequence[LowRank]:
        return parts  # they stay on the host, and are copied into a slot when they are needed

    def lora_slots(self, count: int, in_features: int, out_features: int, updates: Sequence[Any]) -> LoRASlots:
        rank = max(map(_rank, updates))
        return _MatrixSlots(self, count, in_features, out_features, rank + -rank % RANK_UNIT)

    def take_columns(self, x: Buffer, start: int, stop: int) -> Buffer:
        return Buffer(x.array[:, start:stop].clone(memory_format=torch.contiguous_format))

    def add_rows(self, x: Buffer, table: Buffer, indices: Buffer) -> Buffer:
        return Buffer(x.array + table.array.index_select(0, indices.array))

    def _indices(self, values: Sequence[int] | Array) -> Tensor:
        return to_device(np.array(values, np.int64), self.device)

    def _row_index(self, table: Buffer, rows: Sequence[int] | Array) -> Any:
        if table.array.dim() == 2:
            return self._indices(rows)
        return tuple(self._indices(np.stack(np.divmod(rows, table.array.shape[1]))))


class _MatrixSlots:
    """`LoRASlots` as two matrices a slot, padded to one rank. The grouped matmul gives zeros for a choice of -1."""

    def __init__(self, kernels: TorchKernels[Any], count: int, in_features: int, out_features: int, rank: int) -> None:
        self._kernels, self._shapes = kernels, ((rank, in_features), (out_features, rank))
        with torch.inference_mode(False):  # or they could never be written outside that mode
            self._downs, self._ups = (
                [kernels.pack([LazyTensor.of(np.zeros(shape, np.float32))]) for _ in range(count)]
                for shape in self._shapes
            )

    def fits(self, update: Sequence[LowRank]) -> bool:
        return _rank(update) <= self._shapes[0][0]

    def assign(self, slot: int, update: Sequence[LowRank] | None) -> None:
        padded = [np.zeros(shape, np.float32) for shape in self._shapes]
        for whole, own in zip(padded, fuse(update) if update else (), strict=False):
            whole[: own.shape[0], : own.shape[1]] = own
        for weights, matrices in zip(padded, (self._downs, self._ups), strict=True):
            self._kernels.pack_into(weights, matrices[slot])

    def __call__(self, x: Buffer, slot_ids: Buffer | int) -> Buffer:
        kernels, (out_features, rank) = self._kernels, self._shapes[1]
        if isinstance(slot_ids, int):
            return kernels.linear(kernels.linear(x, self._downs[slot_ids]), self._ups[slot_ids])
        narrow = kernels.grouped_matmul(x, self._downs, slot_ids, rank)
        return kernels.grouped_matmul(narrow, self._ups, slot_ids, out_features)


def to_device(values: Array, device: torch.device) -> Tensor:
    """Uploads an array through pinned memory, since any other copy waits for all the work that is queued."""
    tensor = to_tensor(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def to_device_together(arrays: Sequence[Array], device: torch.device) -> list[Tensor]:
    """As `to_device`, in one copy. Each is aligned as an allocation of its own would be."""
    starts = list(accumulate((own.nbytes + -own.nbytes % ALIGNMENT for own in arrays), initial=0))
    joined = np.empty(starts[-1], np.uint8)
    for own, start in zip(arrays, starts, strict=False):
        joined[start : start + own.nbytes] = own.reshape(-1).view(np.uint8)
    there = to_device(joined, device)
    return [
        there[start : start + own.nbytes].view(torch_dtype(own.dtype)).view(own.shape)
        for own, start in zip(arrays, starts, strict=False)
    ]


def _rank(update: Sequence[LowRank]) -> int:
    return sum(len(part.down) for part in update)
