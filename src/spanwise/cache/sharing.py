"""Sizes the KV caches of models that share one machine, from what each would take alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from spanwise.cache.capacity import GPU_WORKING_BYTES
from spanwise.core.errors import InvalidInputError
from spanwise.options import EngineArgs
from spanwise.utils.declarations import options_of

GPU_SHARE: float = options_of(EngineArgs)["gpu_memory_utilization"].default
_REMEDY = "serve fewer models, quantise them, or give them smaller KV caches with kv_cache_memory_bytes"


@dataclass(frozen=True)
class Footprint:
    """The bytes that a loaded model takes of the device that it runs on."""

    weights: int
    cache: int
    context: int
    """How much of the cache one sequence of `max_model_len` takes."""
    gpu_total: int = 0
    """The size of its GPU, or 0 on a CPU."""

    @property
    def on_host(self) -> int:
        """What it takes of the machine's own memory, once its cache is full."""
        return 0 if self.gpu_total else self.weights + self.cache


@dataclass(frozen=True)
class Tenant:
    """A model, as it was when it was loaded with `args`."""

    args: EngineArgs
    footprint: Footprint
    on_demand: bool = False

    @property
    def is_flexible(self) -> bool:
        """Whether it has a KV cache whose size was left to the defaults."""
        args, footprint = self.args, self.footprint
        has_share = footprint.gpu_total and args.gpu_memory_utilization != GPU_SHARE
        return bool(footprint.cache) and not (args.kv_cache_memory_bytes or args.num_gpu_blocks_override or has_share)


def share_memory(tenants: Sequence[Tenant], memory: int) -> list[EngineArgs]:
    """Each model's options, with a size for its KV cache. `memory` is what was available before any was loaded."""
    on_gpu = _share_gpu([tenant for tenant in tenants if tenant.footprint.gpu_total])
    on_host = _share_host([tenant for tenant in tenants if not tenant.footprint.gpu_total], memory)
    return [(on_gpu if tenant.footprint.gpu_total else on_host).pop(0) for tenant in tenants]


def _share_host(tenants: list[Tenant], memory: int) -> list[EngineArgs]:
    """The caches divide what one would get. Each still holds a context, within 3/4 of what the weights leave.

    Models that load on demand can make room for each other, so only the largest of them has to fit beside the rest.
    """
    count = sum(tenant.is_flexible for tenant in tenants)

    def wanted(tenant: Tenant) -> int:
        return max(tenant.footprint.cache // count, tenant.footprint.context) if tenant.is_flexible else 0

    def fixed(tenant: Tenant) -> int:
        return tenant.footprint.weights if tenant.is_flexible else tenant.footprint.on_host

    resident, visiting = [each for each in tenants if not each.on_demand], [each for each in tenants if each.on_demand]
    if (needed := sum(map(fixed, resident)) + max(map(fixed, visiting), default=0)) > memory:
        message = f"The models need {needed >> 20} MiB together, and {memory >> 20} MiB is available: {_REMEDY}."
        raise InvalidInputError(message, "model")
    most = _level([*map(wanted, resident), max(map(wanted, visiting), default=0)], (memory - needed) * 3 // 4)
    return [
        replace(each.args, kv_cache_memory_bytes=max(1, min(wanted(each), most))) if each.is_flexible else each.args
        for each in tenants
    ]


def _level(sizes: list[int], room: int) -> int:
    """The highest cap under which these sizes fit in `room` together."""
    for left, size in zip(range(len(sizes), 0, -1), sorted(sizes), strict=True):
        if size * left > room:
            return room // left
        room -= size
    return max(sizes)


def _share_gpu(tenants: list[Tenant]) -> list[EngineArgs]:
    """The caches get equal parts of what all the weights leave of the default `gpu_memory_utilization`."""

    def fixed(tenant: Tenant) -> float:
        own = tenant.footprint
        return (own.weights + GPU_WORKING_BYTES + (0 if tenant.is_flexible else own.cache)) / own.gpu_total

    count, needed = sum(tenant.is_flexible for tenant in tenants), sum(map(fixed, tenants))
    if count and needed >= GPU_SHARE:
        message = f"The models need {needed:.0%} of the GPU together, which leaves none for a KV cache: {_REMEDY}."
        raise InvalidInputError(message, "model")
    return [
        replace(each.args, gpu_memory_utilization=fixed(each) + (GPU_SHARE - needed) / count)
        if each.is_flexible
        else each.args
        for each in tenants
    ]
