"""Nomic BERT: BERT with rotary positions and gated MLPs or, in nomic-embed-text-v2-moe, experts."""

from dataclasses import replace
from typing import Any

import numpy as np

from spanwise.config import ModelShape
from spanwise.core.errors import unsupported
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.layers.linear import activation_of
from spanwise.layers.mlp import Experts, FeedForward, Mlp, router
from spanwise.layers.rotary import Rotary, RotaryConfig, scaling_of
from spanwise.layers.weights import Weights
from spanwise.models.encoders.bert import Bert, Names, encoder_shape, heads_of
from spanwise.models.renaming import transposed
from spanwise.utils import checks
from spanwise.utils.config_fields import require

PUBLISHED_NAMES = Names(
    "emb_ln", "encoder.layers", "attn", ("Wqkv", "out_proj"), "norm1", ("fc12", "fc11", "fc2"), "norm2"
)
TRANSFORMERS_NAMES = Names(
    layers="layers",
    attention="self_attn",
    projections=("q_proj", "k_proj", "v_proj", "o_proj"),
    attention_norm="post_attention_layernorm",
    mlp=("gate_proj", "up_proj", "down_proj"),
    mlp_norm="post_mlp_layernorm",
)

# Published checkpoints have the config of Nomic's own code, alone or beside Transformers' fields.
RENAMED = {
    **{"n_embd": "hidden_size", "n_inner": "intermediate_size", "n_layer": "num_hidden_layers"},
    **{"n_head": "num_attention_heads", "layer_norm_epsilon": "layer_norm_eps", "rotary_emb_base": "rope_theta"},
    **{"rotary_emb_fraction": "partial_rotary_factor", "max_trained_positions": "max_position_embeddings"},
}
DEFAULTS = {"layer_norm_eps": 1e-12, "type_vocab_size": 2, "max_position_embeddings": 2048, "rope_theta": 1000}
GATED_ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu", "glu": "sigmoid"}
REQUIRED = {
    **dict.fromkeys(("prenorm", "parallel_block", "causal", "use_rms_norm", "norm_mlp"), False),
    **dict.fromkeys(("rotary_emb_interleaved", "rotary_emb_scale_base", "rotary_head_dim"), False),
    **{"expert_choice_router": False, "num_shared_experts": 0, "ffn_div": 1},
}
REMEDY = "use a checkpoint that is built like nomic-embed-text"


class NomicBert(Bert):
    bodies = ("nomic_bert", "bert", "")

    @classmethod
    def settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The config under Transformers' names, which win where it also has Nomic's name for a field."""
        older = {name: config[own] for own, name in RENAMED.items() if config.get(own) is not None}
        config = DEFAULTS | older | config
        require(config, REQUIRED | {"num_heads_kv": config.get("num_attention_heads")}, REMEDY)
        if config.get("rotary_emb_fraction") == 0:
            raise unsupported("rotary_emb_fraction=0", REMEDY)
        if (bias := bool(config.get("mlp_fc1_bias"))) != bool(config.get("mlp_fc2_bias")):
            raise unsupported("An mlp_fc1_bias that differs from mlp_fc2_bias", REMEDY)
        vocab_size, multiple = checks.size(config, "vocab_size"), checks.size(config, "pad_vocab_size_multiple", 1)
        biases = {"attention_bias": bool(config.get("qkv_proj_bias")), "mlp_bias": bias}
        return config | biases | _activation(config) | {"vocab_size": vocab_size + -vocab_size % multiple}

    @classmethod
    def shape(cls, config: dict[str, Any]) -> ModelShape:
        config = cls.settings(config)
        checks.number("layer_norm_eps", config["layer_norm_eps"], 0, 1)
        if _expert_layers(config):
            checks.integer("moe_top_k", config.get("moe_top_k"), 1, checks.size(config, "num_experts"))
            if config["is_gated"]:
                raise unsupported("moe_every_n_layers with a gated activation_function", REMEDY)
        rotary = _rotary(config)
        positions = max(rotary.positions, checks.size(config, "n_positions", 1))
        return encoder_shape(config, positions, rotary.default_positions)

    def names_in(self, body: Weights) -> Names:
        return TRANSFORMERS_NAMES if body.has("layers.0.self_attn.q_proj.weight") else PUBLISHED_NAMES

    def add_positions(self, config: dict[str, Any], body: Weights, shape: ModelShape) -> None:
        self.rotary = Rotary(body.kernels, _rotary(config))

    def make_mlp(self, config: dict[str, Any], layer: Weights, index: int) -> FeedForward:
        if index in _expert_layers(config):
            return NomicExperts(config, layer.under("mlp"))
        names, sizes = self.names.mlp if config["is_gated"] else ("fc1", "fc2"), _mlp_sizes(config)
        return Mlp(layer.under("mlp"), names, *sizes, config["hidden_act"], config["mlp_bias"])


def _activation(config: dict[str, Any]) -> dict[str, Any]:
    """Nomic's `activation_function` also says whether the MLPs are gated. Transformers' always are."""
    if (name := config.get("activation_function")) is None:
        return {"hidden_act": activation_of(config, "hidden_act", "silu"), "is_gated": True}
    checks.choice("activation_function", name, (*GATED_ACTIVATIONS, "gelu"))
    return {"hidden_act": GATED_ACTIVATIONS.get(name, name), "is_gated": name in GATED_ACTIVATIONS}


def _rotary(config: dict[str, Any]) -> RotaryConfig:
    """Nomic's `rotary_scaling_factor` means dynamic NTK scaling, from `max_trained_positions` on."""
    if config.get("rotary_scaling_factor") and scaling_of(config)["rope_type"] == "default":
        factor = checks.number("rotary_scaling_factor", config["rotary_scaling_factor"], 1, 1e6)
        trained = checks.size(config, "max_trained_positions", 2048)
        scaling = {"rope_type": "dynamic", "factor": factor}
        config = config | {"rope_scaling": scaling, "max_position_embeddings": trained}
    return RotaryConfig.read(config, heads_of(config).head_dim, may_be_partial=True)


def _mlp_sizes(config: dict[str, Any]) -> tuple[int, int]:
    return config["hidden_size"], config["intermediate_size"]


def _expert_layers(config: dict[str, Any]) -> range:
    period = checks.optional_integer("moe_every_n_layers", config.get("moe_every_n_layers"), 0)
    if period == 1:
        raise unsupported("moe_every_n_layers=1", REMEDY)
    return range(1, checks.size(config, "num_hidden_layers"), period) if period else range(0)


class NomicExperts:
    """Experts with no gate and no biases of their own. One bias is added to their sum."""

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        (width, inner), count, top_k = _mlp_sizes(config), config["num_experts"], config["moe_top_k"]
        joined = weights.seen_through(_JoinedExperts(weights.under("experts.mlp"), count, width, inner))
        experts = [replace(joined.under(str(index)), use=top_k / count) for index in range(count)]
        routing = router(weights, "router.layer", width, count)
        normalise = bool(config.get("moe_normalize_expert_weights"))
        self._experts = Experts(routing, experts, ("w1", "w2"), width, inner, config["hidden_act"], top_k, normalise)
        self._kernels, self._bias = weights.kernels, weights.buffer("experts.bias", width)
        self._zeros = weights.kernels.upload(np.zeros(width, np.float32))

    def __call__(self, x: Buffer, residual: Buffer | None = None) -> Buffer:
        x = self._experts(x, residual)
        return self._kernels.norm(x, self._zeros, self._bias, 1, residual=x)  # with no scale, a norm is its bias


class _JoinedExperts:
    """Gives each expert's matrices under its number, from `w1` and `w2`, which are `[experts × inner, width]`."""

    def __init__(self, weights: Weights, count: int, width: int, inner: int) -> None:
        self._inner, self._ups = inner, weights.get("w1", count * inner, width)
        self._downs = transposed(weights).get("w2", width, count * inner)

    def __contains__(self, name: str) -> bool:
        return name.endswith(".weight")

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        expert, matrix, _ = name.split(".")
        own = slice(int(expert) * self._inner, (int(expert) + 1) * self._inner)
        return self._ups.rows(own) if matrix == "w1" else self._downs.columns(own)
