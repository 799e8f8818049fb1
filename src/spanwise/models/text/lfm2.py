"""DEFAULTS and DEFAULTS.5: a Llama in which most layers have a gated short convolution in place of attention."""

from typing import Any

from spanwise.cache.specs import Recurrent
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.formats.lazy_tensor import Index
from spanwise.layers.context import ForwardContext
from spanwise.layers.convolution import CausalConv1d
from spanwise.layers.linear import Projection, RowParallelLinear
from spanwise.layers.weights import Weights
from spanwise.models.renaming import Cut, renamed
from spanwise.models.text.llama import DecoderLayer, Llama, LlamaConfig
from spanwise.utils import checks
from spanwise.utils.config_fields import layer_types

DEFAULTS = {
    **{"vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_hidden_layers": 32},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 128000, "rope_theta": 1e6},
    **{"norm_eps": 1e-5, "tie_word_embeddings": True, "block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1},
}
OLDER_NAMES = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}
RENAMED = {
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "self_attn.out_proj",
    "self_attn.q_norm": "self_attn.q_layernorm",
    "self_attn.k_norm": "self_attn.k_layernorm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}


class ShortConvLayer:
    """`out_proj(C * conv(B * x))`, where `in_proj` gives B, C and x; then the MLP."""

    def __init__(self, config: LlamaConfig, weights: Weights, index: int, size: int, bias: bool) -> None:
        own, width = weights.under("conv"), config.width
        share = weights.shard.share(width) if weights.shard else None
        rows: list[Index] = [share] if share else []
        self._index, self._kernels = index, weights.kernels
        self.input_norm = config.norm(weights, "input_layernorm")
        # With no activation, a gated matmul is the product of its two halves.
        self.gated_input = Projection(
            own, width, {"b_proj": width, "x_proj": width}, bias, gated=True, rows=rows * 2 or None
        )
        self.output_gate = Projection(own, width, {"c_proj": width}, bias, rows=rows or None)
        self.conv = CausalConv1d(own.under("conv"), width, size, bias)
        self.out_proj = RowParallelLinear(own, "out_proj", width, width, bias, share)
        self.mlp_norm = config.norm(weights, "post_attention_layernorm")
        self.mlp = config.mlp(weights, index)

    def __call__(self, x: Buffer, angles: Buffer, context: ForwardContext) -> Buffer:
        normed = self.input_norm(x)
        mixed = self.conv(self.gated_input(normed), context.recurrent_state(self._index))
        x = self.out_proj(self._kernels.elementwise(mixed, times=self.output_gate(normed)), residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


class Lfm2(Llama):
    final_norm = "embedding_norm"

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        self._conv_bias = bool(config.get("conv_bias"))
        super().__init__(config, weights)

    @classmethod
    def settings(cls, config: dict[str, Any]) -> LlamaConfig:
        config = DEFAULTS | config | {name: config[older] for older, name in OLDER_NAMES.items() if older in config}
        fixed = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
        llama = LlamaConfig(
            config | fixed | {"rms_norm_eps": config["norm_eps"], "intermediate_size": _mlp_width(config)}
        )
        llama.head_norms = True
        state = Recurrent((checks.integer("conv_L_cache", config.get("conv_L_cache", 3), 2, 64) - 1, llama.width))
        count, named = len(llama.windows), config.get("full_attn_idxs")
        attending = range(count) if named is None else checks.items("full_attn_idxs", named, "layer numbers")
        is_conv = layer_types(config, count, "conv", lambda index: index not in attending)
        llama.recurrent = {index: state for index, own in enumerate(is_conv) if own}
        return llama

    def as_llama(self, config: dict[str, Any], llama: LlamaConfig, weights: Weights) -> Weights:
        width = llama.width
        thirds = {name: slice(at * width, (at + 1) * width) for at, name in enumerate("bcx")}
        cuts = {f"conv.{name}_proj": Cut("conv.in_proj", 3 * width, rows) for name, rows in thirds.items()}
        return renamed(weights, {**RENAMED, **cuts})

    def make_layer(self, weights: Weights, index: int) -> DecoderLayer:
        if (state := self.config.recurrent.get(index)) is None:
            return super().make_layer(weights, index)
        return ShortConvLayer(self.config, weights, index, state.shape[0] + 1, self._conv_bias)


def _mlp_width(config: dict[str, Any]) -> int:
    """The MLP's inner width. With `block_auto_adjust_ff_dim`, it is derived from `intermediate_size`."""
    width = checks.size(config, "intermediate_size")
    if not config["block_auto_adjust_ff_dim"]:
        return width
    if (multiplier := config["block_ffn_dim_multiplier"]) is None:
        return 2 * width // 3
    width = int(checks.number("block_ffn_dim_multiplier", multiplier, 0, 1e6, above_low=True) * (2 * width // 3))
    return width + -width % checks.size(config, "block_multiple_of", 256)
