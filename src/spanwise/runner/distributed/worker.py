"""What a rank does, in a process or a Ray actor. All that it takes and gives is CPU data."""

import os
import socket
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor, distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from spanwise.config import Capacity
from spanwise.kernels.selection import select_device
from spanwise.layers.shard import Shard
from spanwise.loading.capacity import GpuRoom, cache_dtype, gpu_room
from spanwise.loading.loader import load_model
from spanwise.loading.sharding import rank_shape
from spanwise.lora.adapter import Adapter
from spanwise.options import EngineArgs
from spanwise.runner.cache_tensors import Cache
from spanwise.runner.forward_cache import ForwardCache


class Order(NamedTuple):
    """One pass. Every rank gets the same."""

    rows: np.ndarray
    columns: list[list[int]]
    """Those of a `Batch`."""
    copies: list[tuple[int, int]]
    layers: tuple[int, ...]
    adapters: list[Adapter | bytes]
    """One that the last order with adapters had is named by its digest."""


class Worker:
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._adapters: dict[bytes, Adapter] = {}

    def listen(self, host: str) -> tuple[str, int]:
        """Keeps its traffic to the interface of its own address. Gives where the first rank can be met."""
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == host for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
        if self._rank:
            return host, 0
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = TCPStore(host, port, self._size, True, wait_for_workers=False, master_listen_fd=listener.detach())
        return host, port

    def load(self, args: EngineArgs, meeting: tuple[str, int]) -> GpuRoom | None:
        """Gives the room on its GPU, if it has one."""
        gpu = None
        if select_device(args.device).type == "cuda":
            gpu = torch.device("cuda", self._rank % torch.cuda.device_count())  # under Ray it sees only its own
            torch.cuda.set_device(gpu)
        else:  # Gloo's threads share the rank's cores, and an exchange takes twice as long if they preempt each other
            with suppress(AttributeError, OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        store = TCPStore(*meeting, self._size) if self._rank else self._store
        # Told its device, NCCL starts at once, and not after the cache has taken the memory.
        distributed.init_process_group(
            "nccl" if gpu else "gloo", store=store, rank=self._rank, world_size=self._size, device_id=gpu
        )
        self._args, self._loaded = args, load_model(args, Shard(self._rank, self._size, self._add_up))
        self._shape = rank_shape(self._loaded.shape, self._size)
        return gpu_room(args, self._loaded.kernels.device, self._loaded.gpu_bytes)

    def allocate(self, capacity: Capacity) -> int:
        """Gives the bytes of its cache."""
        loaded, dtype = self._loaded, cache_dtype(self._args, self._shape)
        self._cache = Cache(replace(self._shape, hidden_size=1), dtype, capacity, loaded.kernels)
        size = None if self._args.enforce_eager else (capacity.max_rows, self._shape.hidden_size)
        self._passes = ForwardCache(loaded.model, loaded.kernels, loaded.lora, self._cache.layers, size)
        return self._cache.bytes

    def run(self, order: Order) -> list[np.ndarray[Any, Any]]:
        """Every rank ends with the same states, so only the first gives them."""
        kernels = self._loaded.kernels
        adapters = tuple(self._adapters[own] if isinstance(own, bytes) else own for own in order.adapters)
        self._adapters = {adapter.digest: adapter for adapter in adapters} or self._adapters
        with kernels.stepping():
            self._cache.copy(tuple(order.copies))
            rows = torch.tensor(order.rows, device=kernels.device)
            states = self._passes(rows, order.columns, order.layers, adapters)
        return [] if self._rank else [layer.cpu().numpy() for layer in states]

    def _add_up(self, sums: Tensor) -> None:
        """In rank order. An all-reduce's order depends on the tensor's size, and so on the batch."""
        parts = list(sums.new_empty(self._size, *sums.shape))
        distributed.all_gather(parts, sums)
        torch.add(parts[0], parts[1], out=sums)
        for part in parts[2:]:
            sums += part
