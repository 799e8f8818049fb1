"""GPT-2: learned positions, layer norms, and matrices stored as `[inputs, outputs]`."""

import functools
from typing import Any

from spanwise.config import ModelShape
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import AttentionSpec, PagedKV
from spanwise.layers.attention import Attention, cache_spec
from spanwise.layers.context import ForwardContext
from spanwise.layers.linear import activation_of
from spanwise.layers.mlp import Mlp
from spanwise.layers.norm import LayerNorm
from spanwise.layers.weights import Weights
from spanwise.models.model import Model
from spanwise.models.renaming import transposed
from spanwise.utils import checks
from spanwise.utils.config_fields import require

ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class Gpt2Config:
    def __init__(self, config: dict[str, Any]) -> None:
        require(config, {"add_cross_attention": False, "is_causal": True}, "use a plain GPT-2 checkpoint")
        config = config | {own: config[alias] for alias, own in ALIASES.items() if alias in config}
        size = functools.partial(checks.size, config)
        width, heads, layers = size("n_embd", 768), size("n_head", 12), size("n_layer", 12)
        if width % heads:
            raise checks.invalid("n_head", f"a divisor of n_embd ({width})", heads)
        dim = width // heads
        scale = dim**-0.5 if config.get("scale_attn_weights", True) else 1
        by_layer = config.get("scale_attn_by_inverse_layer_idx")
        self.heads = [
            AttentionSpec(heads, heads, dim, scale / (index + 1) if by_layer else scale) for index in range(layers)
        ]
        self.width, self.inner_width = width, size("n_inner", 4 * width)
        self.activation = activation_of(config, "activation_function", "gelu_new")
        self.epsilon = checks.number("layer_norm_epsilon", config.get("layer_norm_epsilon", 1e-5), 0, 1)
        self.tied = bool(config.get("tie_word_embeddings", True))
        specs = tuple(map(cache_spec, self.heads))
        self.shape = ModelShape(size("vocab_size", 50257), width, specs, size("n_positions", 1024), num_heads=heads)


class Gpt2Layer:
    def __init__(self, config: Gpt2Config, weights: Weights, heads: AttentionSpec) -> None:
        width, inner, matrices = config.width, config.inner_width, transposed(weights)
        self.attention_norm = LayerNorm(weights.under("ln_1"), width, config.epsilon)
        self.attention = Attention(matrices.under("attn"), ("c_attn", "c_proj"), width, heads, bias=True)
        self.mlp_norm = LayerNorm(weights.under("ln_2"), width, config.epsilon)
        self.mlp = Mlp(matrices.under("mlp"), ("c_fc", "c_proj"), width, inner, config.activation, bias=True)

    def __call__(self, x: Buffer, kv: PagedKV) -> Buffer:
        x = self.attention(self.attention_norm(x), None, kv, residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


class Gpt2(Model):
    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        gpt, body = Gpt2Config(config), weights.holding("wpe.weight", "transformer", "")
        self._kernels = weights.kernels
        self.add_embedding_and_head(config, weights, body, "wte", gpt.shape, gpt.tied)
        self.positions = body.buffer("wpe.weight", gpt.shape.max_positions, gpt.width)
        self.layers = [Gpt2Layer(gpt, body.under(f"h.{index}"), heads) for index, heads in enumerate(gpt.heads)]
        self.norm = LayerNorm(body.under("ln_f"), gpt.width, gpt.epsilon)

    @classmethod
    def shape(cls, config: dict[str, Any]) -> ModelShape:
        return Gpt2Config(config).shape

    def forward(self, context: ForwardContext) -> Buffer:
        x = self._kernels.add_rows(context.embeddings, self.positions, context.inputs["positions"])
        for index, layer in enumerate(self.layers):
            x = layer(context.tap("residual", index, x), context.kv(index))
        return self.norm(context.before_norm(x))

    def normalise(self, x: Buffer) -> Buffer:
        return self.norm(x)
