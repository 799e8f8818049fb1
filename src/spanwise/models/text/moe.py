"""A mixture of experts, as a config describes it and as checkpoints store it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from spanwise.core.errors import CheckpointError
from spanwise.layers.mlp import Experts, FeedForward, Mlp, WithSharedExpert, router
from spanwise.layers.weights import Weights
from spanwise.models.renaming import Cut, gate_and_up, unstacked
from spanwise.utils import checks

GATED = ("gate_proj", "up_proj", "down_proj")


def stacked_names(inner: int) -> dict[str, str | Cut]:
    """Where an expert's matrices lie in the two stacks that Transformers saves."""
    names = gate_and_up("gate_up_proj", inner) | {"down_proj": "down_proj"}
    return {f"{name}.weight": stored for name, stored in names.items()}


def sparse_layers(config: dict[str, Any], count: int) -> list[int]:
    """The layers of a Qwen that have experts."""
    step = checks.size(config, "decoder_sparse_step", 1)
    dense = checks.items("mlp_only_layers", config.get("mlp_only_layers") or [], "layers")
    return [index for index in range(step - 1, count, step) if index not in dense]


class MoeConfig:
    def __init__(
        self,
        config: dict[str, Any],
        layers: Collection[int],
        inner: int,
        normalise: bool,
        shared_inner: int = 0,
        may_be_transposed: bool = False,
    ) -> None:
        """`layers` are those with experts. `normalise` rescales the top-k routing weights to sum to 1.

        `inner` is each expert's inner width, and `shared_inner` the shared expert's, if there is one.
        """
        self.layers, self._inner, self._normalise, self._shared_inner = layers, inner, normalise, shared_inner
        self._may_be_transposed = may_be_transposed
        self._count = checks.size(config, "num_experts" if "num_experts" in config else "num_local_experts")
        self._top_k = checks.integer("num_experts_per_tok", config.get("num_experts_per_tok"), 1, self._count)

    def experts(self, layer: Weights, width: int, activation: str) -> FeedForward:
        """One layer's router and experts, whether they are saved in stacks, apart or under Mixtral's names."""
        is_mixtral = layer.has("block_sparse_moe.gate.weight")
        block, names = layer.under("block_sparse_moe" if is_mixtral else "mlp"), GATED
        experts = replace(block.under("experts"), use=self._top_k / self._count)
        if experts.has("gate_up_proj"):
            is_transposed = layer.registry.transposes_stacks = self._is_transposed(experts, width)
            experts = unstacked(experts, self._count, stacked_names(self._inner), is_transposed)
        elif is_mixtral:
            names = ("w1", "w3", "w2")
        gate, each = router(block, "gate", width, self._count), [experts.under(str(n)) for n in range(self._count)]
        routed = Experts(gate, each, names, width, self._inner, activation, self._top_k, self._normalise)
        if not self._shared_inner:
            return routed
        shared = Mlp(block.under("shared_expert"), GATED, width, self._shared_inner, activation)
        return WithSharedExpert(routed, shared, router(block, "shared_expert_gate", width, 1, activation="sigmoid"))

    def _is_transposed(self, experts: Weights, width: int) -> bool:
        """Whether the stacks are `[experts, inputs, outputs]`. Only their shapes tell, and one is never square."""
        if not self._may_be_transposed:
            return False
        try:
            experts.source.find(f"{experts.prefix}gate_up_proj", (self._count, 2 * self._inner, width))
            experts.source.find(f"{experts.prefix}down_proj", (self._count, width, self._inner))
        except CheckpointError:
            return True
        return False
