"""Qwen3.5, 3.6 and 3.8, dense and MoE, and Qwen3-Next: gated delta-net in most layers, gated attention in the rest."""

import functools
from typing import Any, ClassVar

import numpy as np

from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import MAX_CONV_SIZE, DeltaNetSpec
from spanwise.layers.context import ForwardContext
from spanwise.layers.delta_net import GatedDeltaNet, state_spec
from spanwise.layers.linear import ACTIVATION_NAMES
from spanwise.layers.weights import Weights
from spanwise.models.renaming import Cut, renamed
from spanwise.models.text.llama import DecoderLayer, Llama, LlamaConfig
from spanwise.models.text.moe import MoeConfig, sparse_layers
from spanwise.models.vision.qwen_vl import QwenVisionConfig, add_qwen_tower
from spanwise.utils import checks
from spanwise.utils.config_fields import layer_types, require, text_config

DEFAULTS = {
    **{"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32},
    **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "partial_rotary_factor": 0.25},
}
MOE_DEFAULTS = DEFAULTS | {
    **{"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256},
    **{"num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
}
NEXT_DEFAULTS = MOE_DEFAULTS | {
    **{"vocab_size": 151936, "intermediate_size": 5632, "num_hidden_layers": 48, "num_experts": 512},
    **{"num_experts_per_tok": 10, "norm_topk_prob": True},
}
SILU = [name for name, activation in ACTIVATION_NAMES.items() if activation == "silu"]


class HybridConfig(LlamaConfig):
    """A decoder whose `recurrent` layers have a gated delta-net in place of attention."""

    head_norms, gated_attention, norm_offset = True, True, 1
    mrope_section = (11, 11, 10)
    vision: QwenVisionConfig | None = None

    def __init__(self, config: dict[str, Any]) -> None:
        require(config, {"attn_output_gate": True}, "use a checkpoint whose attention is gated")
        for name in ("hidden_act", "output_gate_type"):
            checks.choice(name, config.get(name) or "silu", SILU)
        super().__init__(config, partial_rotary=True)
        size = functools.partial(checks.size, config)
        keys, values = size("linear_num_key_heads"), size("linear_num_value_heads")
        if values % keys:
            raise checks.invalid("linear_num_key_heads", f"a divisor of linear_num_value_heads ({values})", keys)
        conv_size = checks.integer("linear_conv_kernel_dim", config["linear_conv_kernel_dim"], 2, MAX_CONV_SIZE)
        dims = size("linear_key_head_dim"), size("linear_value_head_dim")
        self.delta_net = DeltaNetSpec(keys, values, *dims, conv_size, self.epsilon)
        period = size("full_attention_interval", 4)
        is_linear = layer_types(config, len(self.windows), "linear_attention", lambda index: (index + 1) % period != 0)
        self.recurrent = {index: state_spec(self.delta_net) for index, own in enumerate(is_linear) if own}


class DeltaNetLayer:
    def __init__(self, config: HybridConfig, weights: Weights, index: int) -> None:
        self._index = index
        self.input_norm = config.norm(weights, "input_layernorm")
        self.delta_net = GatedDeltaNet(weights.under("linear_attn"), config.width, config.delta_net)
        self.mlp_norm = config.norm(weights, "post_attention_layernorm")
        self.mlp = config.mlp(weights, index)

    def __call__(self, x: Buffer, angles: Buffer, context: ForwardContext) -> Buffer:
        x = self.delta_net(self.input_norm(x), context.recurrent_state(self._index), residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


class Qwen35(Llama):
    # Some releases of Transformers 5 saved fine-tunes under the last of these prefixes.
    bodies = ("model", "", "model.language_model", "language_model", "model" + ".language_model" * 3)
    defaults: ClassVar[dict[str, Any]] = DEFAULTS
    config: HybridConfig

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        super().__init__(config, weights)
        if self.config.vision:
            add_qwen_tower(self, config, weights, self.config.vision)

    @classmethod
    def settings(cls, config: dict[str, Any]) -> HybridConfig:
        hybrid = HybridConfig(text := cls.defaults | text_config(config))
        hybrid.moe = cls.experts(text, range(len(hybrid.windows)))
        if config.get("vision_config"):
            hybrid.vision, hybrid.position_axes = QwenVisionConfig(config, hybrid.width, has_deepstack=False), 3
        return hybrid

    @classmethod
    def experts(cls, config: dict[str, Any], layers: range) -> MoeConfig | None:
        return None

    def as_llama(self, config: dict[str, Any], llama: LlamaConfig, weights: Weights) -> Weights:
        heads = llama.heads
        rows = np.arange(2 * heads.num_heads * heads.head_dim).reshape(-1, 2, heads.head_dim)  # a head's queries, gates
        names: dict[str, str | Cut] = {
            f"self_attn.{name}": Cut("self_attn.q_proj", rows.size, rows[:, at].ravel())
            for at, name in enumerate(("q_proj", "gate_proj"))
        }
        for name, stored in self.delta_net_inputs(self.config.delta_net).items():
            names[f"linear_attn.{name}_proj"] = stored
        weights.registry.unused.append("mtp")
        return renamed(weights, names)

    def delta_net_inputs(self, spec: DeltaNetSpec) -> dict[str, str | Cut]:
        """Where the checkpoint has each of the projections that `GatedDeltaNet` asks for."""
        keys, total = spec.num_key_heads * spec.key_dim, spec.num_key_heads * spec.head_channels
        parts = {"q": slice(keys), "k": slice(keys, 2 * keys), "v": slice(2 * keys, total)}
        cuts = {name: Cut("linear_attn.in_proj_qkv", total, rows) for name, rows in parts.items()}
        return {**cuts, **{name: f"linear_attn.in_proj_{name}" for name in "zba"}}

    def make_layer(self, weights: Weights, index: int) -> DecoderLayer:
        if index in self.config.recurrent:
            return DeltaNetLayer(self.config, weights, index)
        return super().make_layer(weights, index)


class Qwen35Moe(Qwen35):
    defaults = MOE_DEFAULTS

    @classmethod
    def experts(cls, config: dict[str, Any], layers: range) -> MoeConfig:
        require(config, {"norm_topk_prob": True, "mlp_only_layers": []}, "use a checkpoint without it")
        return _with_shared_expert(config, list(layers), normalise=True)


class Qwen3Next(Qwen35):
    defaults = NEXT_DEFAULTS

    @classmethod
    def experts(cls, config: dict[str, Any], layers: range) -> MoeConfig | None:
        if not config["num_experts"]:
            return None
        return _with_shared_expert(config, sparse_layers(config, len(layers)), bool(config["norm_topk_prob"]))

    def delta_net_inputs(self, spec: DeltaNetSpec) -> dict[str, str | Cut]:
        """Qwen3-Next fuses them into `in_proj_qkvz` and `in_proj_ba`, with each key head's rows together."""
        values, cuts = spec.group * spec.value_dim, dict[str, str | Cut]()
        for names, widths in (("qkvz", [spec.key_dim, spec.key_dim, values, values]), ("ba", [spec.group] * 2)):
            rows = np.arange(spec.num_key_heads * sum(widths)).reshape(spec.num_key_heads, -1)
            for name, own in zip(names, np.split(rows, np.cumsum(widths[:-1]), axis=1), strict=True):
                cuts[name] = Cut(f"linear_attn.in_proj_{names}", rows.size, own.ravel())
        return cuts


def _with_shared_expert(config: dict[str, Any], layers: list[int], normalise: bool) -> MoeConfig:
    inner, shared = (checks.size(config, f"{name}_intermediate_size") for name in ("moe", "shared_expert"))
    return MoeConfig(config, layers, inner, normalise, shared)
