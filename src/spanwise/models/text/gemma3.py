"""Gemma 3: norms on both sides of each branch, and local layers that have their own RoPE base."""

import functools
from dataclasses import replace
from typing import Any, ClassVar

from spanwise.config import ModelShape
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import HeadNorms
from spanwise.layers.attention import Attention
from spanwise.layers.context import ForwardContext
from spanwise.layers.linear import activation_of
from spanwise.layers.norm import head_norms
from spanwise.layers.rotary import RotaryConfig
from spanwise.layers.weights import Weights
from spanwise.models.model import ComputeLogits
from spanwise.models.renaming import renamed
from spanwise.models.text.llama import PROJECTIONS, DecoderLayer, Llama, LlamaConfig
from spanwise.models.vision.gemma3 import GEMMA3_VISION, GemmaVision
from spanwise.utils import checks
from spanwise.utils.config_fields import section, text_config

DEFAULTS = {
    **{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072},
    **{"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window": 4096, "tie_word_embeddings": True},
}


class GemmaConfig(LlamaConfig):
    """What Gemma 3 and 4 have in common. Each sets its windows, its RoPE and the scale of its scores."""

    kv_dtype = "bfloat16"
    value_norms = False

    def __init__(self, text: dict[str, Any]) -> None:
        full = section(text, "rope_parameters").get("full_attention")
        super().__init__(text | {"rope_parameters": full, "hidden_act": "silu"})
        self.activation = activation_of(text, "hidden_activation", "gelu_pytorch_tanh")
        self.heads = replace(self.heads, softcap=_softcap(text, "attn_logit_softcapping"))
        self.logit_softcap, self.embedding_scale = _softcap(text, "final_logit_softcapping"), self.width**0.5
        self.max_positions = checks.size(text, "max_position_embeddings")  # it already counts any scaling

    def self_attention(self, weights: Weights, layer: int, shares_kv: bool = False) -> Attention:
        heads, names = self.attention(layer), ("q_proj", "o_proj") if shares_kv else PROJECTIONS
        scales = head_norms(weights, "qq" if shares_kv else "qk", heads.head_dim, self.norm_offset)
        norms = HeadNorms(scales, self.epsilon, self.value_norms)
        return Attention(weights, names, self.width, heads, self.attention_bias, norms=norms, shares_kv=shares_kv)


class GemmaLayer:
    def __init__(self, config: GemmaConfig, weights: Weights, index: int) -> None:
        self._index = index
        self.before_attention = config.norm(weights, "input_layernorm")
        self.attention = config.self_attention(weights.under("self_attn"), index)
        self.after_attention = config.norm(weights, "post_attention_layernorm")
        self.before_mlp = config.norm(weights, "pre_feedforward_layernorm")
        self.mlp = config.mlp(weights, index)
        self.after_mlp = config.norm(weights, "post_feedforward_layernorm")

    def __call__(self, x: Buffer, angles: Buffer, context: ForwardContext) -> Buffer:
        x = self.after_attention(self.attention(self.before_attention(x), angles, context.kv(self._index)), residual=x)
        return self.after_mlp(self.feed_forward(x), residual=x)

    def feed_forward(self, x: Buffer) -> Buffer:
        return self.mlp(self.before_mlp(x))


class Gemma(Llama):
    """The base of Gemma 3 and 4, which define `settings` and `vision`."""

    bodies = ("model", "", "language_model.model", "model.language_model", "language_model")
    vision: ClassVar[GemmaVision]
    config: GemmaConfig

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        super().__init__(config, weights)
        if self.lm_head is not None and (cap := self.config.logit_softcap):
            self.lm_head = _capped(self.lm_head, cap, weights)
        markers = [root + name for root in ("", "model.") for name in self.vision.markers]
        if not config.get("vision_config"):
            weights.registry.unused += self.vision.modules
        elif self.finds_tower(weights, markers, *self.vision.modules):
            self.images = self.vision.images(config)
            tower = functools.partial(self.vision.tower, config, self.config.width)
            self.add_tower(config, weights, tower, *self.vision.modules)

    @classmethod
    def shape(cls, config: dict[str, Any]) -> ModelShape:
        if config.get("vision_config"):
            cls.vision.images(config)  # checks it
        return super().shape(config)

    def as_llama(self, config: dict[str, Any], llama: LlamaConfig, weights: Weights) -> Weights:
        is_nested = weights.has("language_model.lm_head.weight")
        return renamed(weights, {"lm_head": "language_model.lm_head"}) if is_nested else weights

    def make_layer(self, weights: Weights, index: int) -> DecoderLayer:
        return GemmaLayer(self.config, weights, index)


class Gemma3(Gemma):
    vision = GEMMA3_VISION

    @classmethod
    def settings(cls, config: dict[str, Any]) -> GemmaConfig:
        gemma = GemmaConfig(text := DEFAULTS | text_config(config))
        period = checks.size(text, "sliding_window_pattern", 6)
        gemma.slide(text, lambda index: (index + 1) % period != 0)
        sliding = section(text, "rope_parameters").get("sliding_attention")
        local = {"rope_theta": text["rope_local_base_freq"], "rope_parameters": sliding, "rope_scaling": None}
        local_rope = RotaryConfig.read(text | local, gemma.heads.head_dim)
        layers = zip(gemma.windows, gemma.rotaries, strict=True)
        gemma.rotaries = [local_rope if window else global_rope for window, global_rope in layers]
        gemma.heads = replace(gemma.heads, scale=checks.size(text, "query_pre_attn_scalar", 256) ** -0.5)
        gemma.norm_offset = 1
        return gemma


def _softcap(config: dict[str, Any], name: str) -> float:
    """The soft cap in the field `name`, or 0 for none."""
    return checks.number(name, config.get(name) or 0, 0, 1e30)


def _capped(head: ComputeLogits, cap: float, weights: Weights) -> ComputeLogits:
    """The LM head with soft-capped logits: `cap * tanh(logits / cap)`."""
    kernels = weights.kernels

    def capped(x: Buffer, *, out: Buffer | None = None) -> Buffer:
        logits = head(x, out=out)
        return kernels.elementwise(logits, "tanh", scale=1 / cap, factor=cap, out=logits)

    return capped
