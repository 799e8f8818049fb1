"""One tensor-parallel rank, in a process or a Ray actor."""

import os
import socket
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch
from cachetools import LRUCache
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from spanwise.cache.capacity import GpuRoom, kv_dtype
from spanwise.config import Capacity
from spanwise.core.edits import PositionEdits
from spanwise.core.step import Tap
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import FLOAT32, KV_TYPES, Array
from spanwise.kernels.selection import uses_gpu
from spanwise.layers.shard import Shard
from spanwise.loading.live_weights import LiveWeights
from spanwise.loading.loader import load_model
from spanwise.lora.adapter import LayerChanges
from spanwise.options import EngineArgs
from spanwise.runner.cache_tensors import CacheTensors
from spanwise.runner.distributed import exchange
from spanwise.runner.inputs import BatchInputs
from spanwise.runner.variants import VariantForwards, Variants

SENT_ADAPTERS = 32  # that a worker keeps. Its caller keeps the same list, and names those by their digests

Rows = Array | tuple[int, ...]
"""Rows on the host, or the shape of those in `SharedRows`."""


class WorkerInput(NamedTuple):
    """One forward pass. Every rank gets the same."""

    embeddings: Rows
    columns: dict[str, Array]
    page_table: Array
    adapters: list[LayerChanges | bytes]
    copies: list[tuple[int, int]]
    taps: tuple[Tap, ...]
    edits: tuple[PositionEdits, ...]


class Worker:
    """Holds one rank's shard of the layers and of the KV cache. `WorkerGroup` calls its methods on every rank."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._adapters: LRUCache[bytes, LayerChanges] = LRUCache(SENT_ADAPTERS)
        self._shared: exchange.SharedRows | None = None

    def listen(self, host: str) -> tuple[str, int]:
        """Binds Gloo and NCCL to the interface of `host`. Rank 0 opens the rendezvous, and returns its address."""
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

    def load(self, args: EngineArgs, rendezvous: tuple[str, int]) -> GpuRoom | None:
        """Joins the process group and loads the shard. Returns the room on its GPU, if it has one."""
        gpu = None
        if uses_gpu(args.device):
            gpu = torch.device("cuda", self._rank % torch.cuda.device_count())  # under Ray it sees only its own
            torch.cuda.set_device(gpu)
        else:  # Gloo's threads share the rank's cores, and an exchange takes twice as long if they preempt each other
            with suppress(AttributeError, OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        store = TCPStore(*rendezvous, self._size) if self._rank else self._store
        # Told its device, NCCL starts at once, and not after the cache has taken the memory.
        distributed.init_process_group(
            "nccl" if gpu else "gloo", store=store, rank=self._rank, world_size=self._size, device_id=gpu
        )
        shard = Shard(self._rank, self._size, self._all_reduce)
        self._args, self._loaded = args, load_model(args, shard)
        self._weights = LiveWeights(self._loaded, args.exact)
        self._variants = Variants(self._loaded, args.bits, shard)
        kernels = self._loaded.kernels
        return GpuRoom.of(args, *kernels.gpu_bytes(), self._loaded.gpu_bytes) if kernels.on_gpu else None

    def allocate(self, capacity: Capacity) -> int:
        """Makes its KV cache, and gives the bytes that it takes."""
        loaded, dtype = self._loaded, KV_TYPES[kv_dtype(self._args, self._loaded.shape)]
        self._cache = CacheTensors(capacity.layout.for_rank(self._size), capacity.blocks, dtype, loaded.kernels)
        self._forward = VariantForwards(
            self._variants, self._cache.layers, None if self._args.enforce_eager else capacity.max_rows
        )
        return self._cache.bytes

    def share(self, handle: exchange.Handle) -> bool:
        """The first rank maps the caller's `SharedRows`. False if the driver does not allow it, as under WSL."""
        try:
            self._shared = None if self._rank else exchange.SharedRows.open(handle)
        except RuntimeError:
            return False
        return True

    def load_weights(self, tensors: dict[str, Array]) -> None:
        self._weights.write({name: values for name, values in tensors.items() if self._weights.uses(name)})

    def settle(self) -> None:
        self._weights.settle()
        self._variants.forget()

    def free_cache(self) -> None:
        """Frees the KV cache and the recorded passes, until `allocate`."""
        del self._cache, self._forward
        self._loaded.kernels.trim_memory()

    def drop_weights(self, forgets: bool) -> None:
        if forgets or self._loaded.kernels.on_gpu:
            self._weights.drop(forgets)
            self._variants.forget()
            self._loaded.kernels.trim_memory()

    def run(self, work: WorkerInput) -> list[Rows]:
        """Gives the tapped activations and the final hidden states. All ranks have the same, so only the first does."""
        kernels = self._loaded.kernels
        adapters = tuple(self._adapters[own] if isinstance(own, bytes) else own for own in work.adapters)
        self._adapters.update({adapter.digest: adapter for adapter in adapters})
        with kernels.stepping():
            self._cache.copy(tuple(work.copies))
            inputs = BatchInputs(work.columns, work.page_table, adapters, work.edits)
            *tapped, final = self._forward(self._receive(work.embeddings), inputs, work.taps)
        if self._rank:
            return []
        if self._shared is not None and isinstance(work.embeddings, tuple):
            return [*map(kernels.download, tapped), self._shared.write(kernels.as_tensor(final))]
        return [*map(kernels.download, (*tapped, final))]

    def attention(self, variant: bytes | None, layer: int, rows: range, length: int) -> Array:
        """As `VariantForwards.attention`, for this rank's heads."""
        with self._loaded.kernels.stepping():
            return self._forward.attention(variant, layer, rows, length)

    def _receive(self, rows: Rows) -> Buffer:
        kernels = self._loaded.kernels
        if not isinstance(rows, tuple):
            return kernels.upload(rows)
        own = kernels.as_tensor(received := kernels.zeros(rows, FLOAT32))
        if self._shared is not None:
            own.copy_(self._shared.read(rows))
        exchange.broadcast(own)
        return received

    def _all_reduce(self, partial_sums: Buffer) -> None:
        exchange.all_reduce(self._loaded.kernels.as_tensor(partial_sums), self._size)
