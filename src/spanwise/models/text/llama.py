"""The Llama family (Llama 1 to 3, SmolLM, TinyLlama and others), and the decoder that most other families vary."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Protocol

from spanwise.cache.specs import Recurrent
from spanwise.config import ModelShape
from spanwise.core.step import AXES
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import AttentionSpec, HeadNorms
from spanwise.layers.attention import Attention, cache_spec
from spanwise.layers.context import ForwardContext
from spanwise.layers.linear import activation_of
from spanwise.layers.mlp import FeedForward, Mlp
from spanwise.layers.norm import RmsNorm, head_norms
from spanwise.layers.rotary import Rotary, RotaryConfig
from spanwise.layers.weights import Weights
from spanwise.models.model import Model
from spanwise.models.text.moe import GATED, MoeConfig
from spanwise.utils import checks
from spanwise.utils.config_fields import layer_types, require

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


class LlamaConfig:
    """A decoder's settings. `__init__` reads a Llama's, and another family then sets what differs."""

    output_bias: bool | None = None
    """Whether attention's output has a bias, if that differs from `attention_bias`."""
    head_norms = False
    """Whether each head's queries and keys have an RMS norm (QK norm)."""
    gated_attention = False
    sinks: str | None = None
    """The name of each layer's tensor of attention sinks, in a family that has them."""
    windows_look_ahead = False
    """For an encoder: a window reaches as far forward as back."""
    norm_offset = 0.0
    """Added to the weights of each RMS norm: 1 in a family that scales by `1 + weight`."""
    embedding_scale = 1.0
    moe: MoeConfig | None = None
    kv_dtype = "float16"
    mrope_section: tuple[int, ...] = ()
    """The default, in a family with M-RoPE."""
    position_axes = 1

    def __init__(self, config: dict[str, Any], partial_rotary: bool = False) -> None:
        require(config, {"is_causal": True, "use_bidirectional_attention": False}, "use a causal checkpoint")
        size = functools.partial(checks.size, config)
        self.width, self.inner_width = size("hidden_size"), size("intermediate_size")
        num_heads, layers = size("num_attention_heads"), size("num_hidden_layers")
        num_kv_heads, dim = size("num_key_value_heads", num_heads), size("head_dim", self.width // num_heads)
        if num_heads % num_kv_heads:
            raise checks.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({num_heads})", num_kv_heads)
        if dim % 2:
            raise checks.invalid("head_dim", "even", dim)

        self.activation = activation_of(config, "hidden_act", "silu")
        self.heads = AttentionSpec(num_heads, num_kv_heads, dim, scale=dim**-0.5)
        rotary = RotaryConfig.read(config, dim, partial_rotary, self.mrope_section)
        self.rotaries = [rotary] * layers
        self.windows = [0] * layers
        """Each layer's sliding window, or 0 for full attention."""
        self.epsilon = checks.number("rms_norm_eps", config.get("rms_norm_eps", 1e-6), 0, 1)
        self.attention_bias, self.mlp_bias = bool(config.get("attention_bias")), bool(config.get("mlp_bias"))
        self.tied = bool(config.get("tie_word_embeddings"))
        self.vocab_size, self.max_positions = size("vocab_size"), rotary.positions
        self.default_positions = rotary.default_positions
        self.recurrent: dict[int, Recurrent] = {}
        """The layers that keep a recurrent state in place of keys and values."""

    @property
    def shape(self) -> ModelShape:
        specs = (self.recurrent.get(index) or cache_spec(self.attention(index)) for index in range(len(self.windows)))
        return ModelShape(
            *(self.vocab_size, self.width, tuple(specs), self.max_positions),
            default_positions=self.default_positions,
            num_heads=self.heads.num_heads,
            kv_dtype=self.kv_dtype,
            position_axes=self.position_axes,
        )

    def attention(self, layer: int) -> AttentionSpec:
        spec = replace(self.heads, window=self.windows[layer])
        return replace(spec, lookahead=spec.window - 1) if spec.window and self.windows_look_ahead else spec

    def slide(self, config: dict[str, Any], slides: Callable[[int], bool] = lambda _: True) -> None:
        """Gives `sliding_window` to the layers that `layer_types` names, or else to those that `slides` picks."""
        window = checks.optional_integer("sliding_window", config.get("sliding_window"), 0) or 0
        self.windows = [window * own for own in layer_types(config, len(self.windows), "sliding_attention", slides)]

    def norm(self, weights: Weights, name: str) -> RmsNorm:
        return RmsNorm(weights.under(name), self.width, self.epsilon, self.norm_offset)

    def mlp(self, layer: Weights, index: int) -> FeedForward:
        if self.moe and index in self.moe.layers:
            return self.moe.experts(layer, self.width, self.activation)
        return Mlp(layer.under("mlp"), GATED, self.width, self.inner_width, self.activation, self.mlp_bias)


class DecoderLayer(Protocol):
    def __call__(self, x: Buffer, angles: Buffer, context: ForwardContext) -> Buffer: ...


class LlamaLayer:
    def __init__(self, config: LlamaConfig, weights: Weights, index: int) -> None:
        own, heads, norms = weights.under("self_attn"), config.attention(index), None
        if config.head_norms:
            norms = HeadNorms(head_norms(own, "qk", heads.head_dim, config.norm_offset), config.epsilon)
        width, bias, gate = config.width, config.attention_bias, "gate_proj" if config.gated_attention else None
        self.index = index
        self.input_norm = config.norm(weights, "input_layernorm")
        self.attention = Attention(
            own, PROJECTIONS, width, heads, bias, config.output_bias, norms, gate=gate, sinks=config.sinks
        )
        self.mlp_norm = config.norm(weights, "post_attention_layernorm")
        self.mlp = config.mlp(weights, index)

    def __call__(self, x: Buffer, angles: Buffer, context: ForwardContext) -> Buffer:
        x = self.attention(self.input_norm(x), angles, context.kv(self.index), residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


class Llama(Model):
    bodies: ClassVar[tuple[str, ...]] = ("model", "")
    """The prefixes under which the base model's tensors may be saved, like Transformers' `base_model_prefix`."""
    final_norm: ClassVar[str] = "norm"

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        self.config = llama = self.settings(config)
        weights = self.as_llama(config, llama, weights)
        body, shape = weights.holding(f"{self.final_norm}.weight", *self.bodies), llama.shape
        self.add_embedding_and_head(config, weights, body, "embed_tokens", shape, llama.tied, llama.embedding_scale)
        self.rotaries = {rotary: Rotary(weights.kernels, rotary) for rotary in set(llama.rotaries)}
        self.layers = [
            (self.make_layer(body.under(f"layers.{index}"), index), rotary)
            for index, rotary in enumerate(llama.rotaries)
        ]
        self.norm = llama.norm(body, self.final_norm)

    @classmethod
    def shape(cls, config: dict[str, Any]) -> ModelShape:
        return cls.settings(config).shape

    @classmethod
    def settings(cls, config: dict[str, Any]) -> LlamaConfig:
        """Reads config.json, with the family's defaults."""
        return LlamaConfig(config)

    def as_llama(self, config: dict[str, Any], llama: LlamaConfig, weights: Weights) -> Weights:
        """The checkpoint's tensors under Llama's names."""
        return weights

    def make_layer(self, weights: Weights, index: int) -> DecoderLayer:
        return LlamaLayer(self.config, weights, index)

    def angles(self, context: ForwardContext) -> dict[RotaryConfig, Buffer]:
        """The RoPE angles of the step's rows, computed once for all the layers that share a config."""
        positions = [context.inputs[axis] for axis in AXES if axis in context.inputs]
        return {config: rotary(*positions) for config, rotary in self.rotaries.items()}

    def forward(self, context: ForwardContext) -> Buffer:
        x, angles = context.embeddings, self.angles(context)
        for index, (layer, rotary) in enumerate(self.layers):
            x = layer(context.tap("residual", index, x), angles[rotary], context)
        return self.norm(context.before_norm(x))

    def normalise(self, x: Buffer) -> Buffer:
        return self.norm(x)
