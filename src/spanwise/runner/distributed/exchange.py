"""How tensors pass between the ranks, and between them and their caller."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.multiprocessing.reductions import reduce_tensor

SCATTER_BYTES = 1 << 18  # below this, a second exchange costs more than the bytes that it saves

Handle = tuple[Callable[..., Tensor], tuple[Any, ...]]


def all_reduce(sums: Tensor, ranks: int) -> None:
    """Replaces each rank's `sums` with their total.

    Adds in rank order. With over two ranks, the library's own order depends on the size, and so on the batch.
    """
    flat = sums.view(-1)
    if ranks == 2:
        distributed.all_reduce(flat)
    elif flat.nbytes < SCATTER_BYTES or len(flat) % ranks:
        distributed.all_gather(list(parts := flat.new_empty(ranks, len(flat))), flat)
        _add_in_order(parts, flat)
    else:  # each rank adds one slice, so that it receives two copies' worth and not one for each rank
        distributed.all_to_all_single(parts := torch.empty_like(flat), flat)
        slices = parts.view(ranks, -1)
        _add_in_order(slices, slices[0])
        distributed.all_gather(list(flat.view(ranks, -1)), slices[0])


def broadcast(rows: Tensor) -> None:
    """Overwrites every rank's `rows` with those of rank 0."""
    distributed.broadcast(rows, 0)


def _add_in_order(parts: Tensor, total: Tensor) -> None:
    torch.add(parts[0], parts[1], out=total)
    for part in parts[2:]:
        total += part


class SharedRows:
    """GPU memory that the caller and the first rank both map, so that a step's rows stay off the host."""

    def __init__(self, memory: Tensor) -> None:
        """`memory` is float32, and flat."""
        self._memory = memory

    @classmethod
    def open(cls, handle: Handle) -> "SharedRows":
        rebuild, arguments = handle
        return cls(rebuild(*arguments))

    def handle(self) -> Handle:
        handle: Handle = reduce_tensor(self._memory)
        return handle

    def fits(self, rows: Tensor) -> bool:
        return rows.numel() <= len(self._memory)

    def read(self, shape: tuple[int, ...]) -> Tensor:
        """A view, which lasts until the other side writes."""
        return self._memory[: math.prod(shape)].view(shape)

    def write(self, rows: Tensor) -> tuple[int, ...]:
        """Copies rows in, and returns their shape once the other process can read them."""
        self.read(shape := tuple(rows.shape)).copy_(rows)
        if rows.is_cuda:
            torch.cuda.current_stream(rows.device).synchronize()
        return shape
