"""The Llama family: Llama 1 to 3, SmolLM, TinyLlama and others saved as LlamaForCausalLM."""

import functools
from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor

from spanwise.core import checks
from spanwise.core.config import ModelShape
from spanwise.kernels.interface import Batch, Heads
from spanwise.layers.attention import Attention
from spanwise.layers.linear import Embedding, Linear, OutputLayer, activation_of
from spanwise.layers.mlp import Mlp
from spanwise.layers.norm import RmsNorm
from spanwise.layers.rotary import Rotary, RotaryConfig
from spanwise.layers.weights import Weights
from spanwise.models.model import Classifier, Model, head_of, labels_of

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
GATED = ("gate_proj", "up_proj", "down_proj")


class LlamaConfig:
    def __init__(self, config: dict[str, Any]) -> None:
        size = functools.partial(checks.size, config)
        self.width, self.inner_width = size("hidden_size"), size("intermediate_size")
        queries = size("num_attention_heads")
        keys, dim = size("num_key_value_heads", queries), size("head_dim", self.width // queries)
        if queries % keys:
            raise checks.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({queries})", keys)
        if dim % 2:
            raise checks.invalid("head_dim", "even", dim)

        self.activation = activation_of(config, "hidden_act", "silu")
        self.heads = Heads(queries, keys, dim, scale=dim**-0.5)
        self.rotary = RotaryConfig.read(config, dim)
        self.epsilon = checks.number("rms_norm_eps", config.get("rms_norm_eps", 1e-6), 0, 1)
        self.attention_bias, self.mlp_bias = bool(config.get("attention_bias")), bool(config.get("mlp_bias"))
        self.tied = bool(config.get("tie_word_embeddings"))
        positions = int(size("max_position_embeddings", 2048) * self.rotary.stretch)
        self.shape = ModelShape(
            size("vocab_size"), self.width, size("num_hidden_layers"), keys, dim, positions, query_heads=queries
        )


class LlamaLayer:
    def __init__(self, config: LlamaConfig, weights: Weights) -> None:
        width, inner = config.width, config.inner_width
        self.attention_norm = RmsNorm(weights.under("input_layernorm"), width, config.epsilon)
        self.attention = Attention(weights.under("self_attn"), PROJECTIONS, width, config.heads, config.attention_bias)
        self.mlp_norm = RmsNorm(weights.under("post_attention_layernorm"), width, config.epsilon)
        self.mlp = Mlp(weights.under("mlp"), GATED, width, inner, config.activation, config.mlp_bias)

    def __call__(self, x: Tensor, angles: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        x = self.attention(self.attention_norm(x), angles, cache, batch, residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


class Llama(Model):
    bodies: ClassVar[tuple[str, ...]] = ("model", "")
    """Where its tensors may lie."""

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        llama, body = self.settings(config), weights.holding("embed_tokens.weight", *self.bodies)
        vocab_size, width = llama.shape.vocab_size, llama.width
        # The largest tensors come first, while there is most room for their unpacked copies.
        self.embedding = Embedding(body, "embed_tokens", vocab_size, width, llama.tied)
        if head_of(config) in ("sequence", "token"):
            labels = labels_of(config)
            score = Linear(weights, width, {"score": len(labels)}, bias=weights.has("score.bias"))
            self.classifier = Classifier([score], labels, "lasttoken" if head_of(config) == "sequence" else None, True)
        elif head_of(config) != "none":
            self.head = self.embedding if llama.tied else OutputLayer(weights, "lm_head", vocab_size, width)
        self.rotary = Rotary(weights.kernels, llama.rotary)
        self.layers = [LlamaLayer(llama, body.under(f"layers.{index}")) for index in range(llama.shape.layers)]
        self.norm = RmsNorm(body.under("norm"), width, llama.epsilon)

    @classmethod
    def shape(cls, config: dict[str, Any]) -> ModelShape:
        return cls.settings(config).shape

    @classmethod
    def settings(cls, config: dict[str, Any]) -> LlamaConfig:
        return LlamaConfig(config)

    def states(self, x: Tensor, batch: Batch, caches: list[Tensor]) -> Iterator[Tensor]:
        angles = self.rotary(batch.positions)
        for layer, cache in zip(self.layers, caches, strict=True):
            yield x
            x = layer(x, angles, cache, batch)
        yield self.norm(x)
