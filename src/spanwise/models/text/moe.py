"""A mixture of experts, as a config describes it and as checkpoints store it."""

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.layers.linear import Linear
from spanwise.layers.mlp import Experts
from spanwise.layers.weights import Weights
from spanwise.utils import checks

GATED = ("gate_proj", "up_proj", "down_proj")


class MoeConfig:
    def __init__(self, config: dict[str, Any], layers: Collection[int], inner: int, normalise: bool) -> None:
        self.layers, self._inner, self._normalise = layers, inner, normalise
        self._count = checks.size(config, "num_experts" if "num_experts" in config else "num_local_experts")
        self._top_k = checks.integer("num_experts_per_tok", config.get("num_experts_per_tok"), 1, self._count)

    def experts(self, layer: Weights, width: int, activation: str) -> Experts:
        is_mixtral = layer.has("block_sparse_moe.gate.weight")
        block, names = layer.under("block_sparse_moe" if is_mixtral else "mlp"), GATED
        experts = replace(block.under("experts"), use=self._top_k / self._count)
        if experts.has("gate_up_proj"):
            experts = experts.seen_through(_Stacked(experts, self._count, width, self._inner))
        elif is_mixtral:
            names = ("w1", "w3", "w2")
        router = Linear(
            block, width, {"gate": self._count}, rows=[slice(None)] if layer.shard else None
        )  # on every rank
        each = [experts.under(str(n)) for n in range(self._count)]
        return Experts(router, each, names, width, self._inner, activation, self._top_k, self._normalise)


class _Stacked:
    """A layer's experts in two tensors, seen one by one. Each is read once, and kept until all are packed."""

    def __init__(self, weights: Weights, count: int, width: int, inner: int) -> None:
        stacks = weights.get("gate_up_proj", count, 2 * inner, width), weights.get("down_proj", count, width, inner)
        ups, downs = (replace(stack, read=functools.cache(stack.read)) for stack in stacks)
        self._parts = dict(zip(GATED, [(ups, 0), (ups, inner), (downs, 0)], strict=True))

    def __contains__(self, name: str) -> bool:
        return name.endswith(".weight")

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        expert, part, _ = name.split(".")
        stack, first = self._parts[part]
        return LazyTensor(shape, stack.dtype, lambda: stack.read()[int(expert), first : first + shape[0]])
