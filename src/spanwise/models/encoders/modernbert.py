"""ModernBERT: a pre-norm encoder with gated MLPs, whose local and global layers each have their own RoPE base."""

from dataclasses import replace
from typing import Any

from spanwise.config import ModelShape
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import PagedKV
from spanwise.layers.attention import Attention
from spanwise.layers.context import ForwardContext
from spanwise.layers.linear import Embedding, Linear, activation_of
from spanwise.layers.mlp import Mlp
from spanwise.layers.norm import LayerNorm
from spanwise.layers.rotary import Rotary, RotaryConfig
from spanwise.layers.weights import Weights
from spanwise.models.encoders.bert import encoder_shape, heads_of
from spanwise.models.model import Classifier, Model, head_of, labels_of
from spanwise.models.renaming import gate_and_up, renamed
from spanwise.utils import checks
from spanwise.utils.config_fields import layer_types, require, section

DEFAULTS: dict[str, Any] = {
    **{"max_position_embeddings": 8192, "global_rope_theta": 160_000, "local_rope_theta": 10_000},
    **{"norm_eps": 1e-5, "classifier_pooling": "cls"},
}


class ModernBertConfig:
    def __init__(self, config: dict[str, Any]) -> None:
        config = DEFAULTS | config | {"head_dim": None}
        require(config, {"is_causal": False, "causal_mask": False}, "use the checkpoint of an encoder")
        heads, period = heads_of(config), checks.size(config, "global_attn_every_n_layers", 3)
        count = checks.size(config, "num_hidden_layers")
        is_local = layer_types(config, count, "sliding_attention", lambda index: index % period != 0)
        radius = checks.size(config, "sliding_window", checks.size(config, "local_attention", 128) // 2)
        self.heads = [replace(heads, window=radius + 1, lookahead=radius) if own else heads for own in is_local]

        global_rope = _rotary(config, "full_attention", config["global_rope_theta"])
        local_rope = _rotary(config, "sliding_attention", config["local_rope_theta"] or config["global_rope_theta"])
        self.rotaries = [local_rope if own else global_rope for own in is_local]
        default_positions = global_rope.default_positions or local_rope.default_positions
        self.shape = encoder_shape(config, global_rope.positions, default_positions)

        self.width, self.inner_width = config["hidden_size"], config["intermediate_size"]
        self.activation = activation_of(config, "hidden_activation", "gelu")
        self.epsilon = checks.number("norm_eps", config["norm_eps"], 0, 1)
        self.attention_bias, self.mlp_bias = bool(config.get("attention_bias")), bool(config.get("mlp_bias"))
        self.norm_bias, self.head_bias = bool(config.get("norm_bias")), bool(config.get("classifier_bias"))
        self.head_activation = activation_of(config, "classifier_activation", "gelu")
        self.pooling = checks.choice("classifier_pooling", config["classifier_pooling"], ("cls", "mean"))

    def norm(self, weights: Weights, name: str) -> LayerNorm:
        return LayerNorm(weights.under(name), self.width, self.epsilon, self.norm_bias)


def _rotary(config: dict[str, Any], layer_type: str, base: float) -> RotaryConfig:
    parameters = section(section(config, "rope_parameters"), layer_type)
    return RotaryConfig.read(config | {"rope_theta": base, "rope_parameters": parameters}, heads_of(config).head_dim)


class ModernBertLayer:
    def __init__(self, config: ModernBertConfig, weights: Weights, index: int) -> None:
        width, inner, heads = config.width, config.inner_width, config.heads[index]
        self.attention_norm = config.norm(weights, "attn_norm") if index else None  # the embeddings have just had one
        self.attention = Attention(weights.under("attn"), ("Wqkv", "Wo"), width, heads, config.attention_bias)
        self.mlp_norm = config.norm(weights, "mlp_norm")
        mlp = renamed(weights.under("mlp"), gate_and_up("Wi", inner))
        self.mlp = Mlp(mlp, ("gate_proj", "up_proj", "Wo"), width, inner, config.activation, config.mlp_bias)

    def __call__(self, x: Buffer, angles: Buffer, kv: PagedKV) -> Buffer:
        x = self.attention(self.attention_norm(x) if self.attention_norm else x, angles, kv, residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


class PredictionHead(Linear):
    """The dense layer before a classifier, with its activation and then its norm."""

    def __init__(self, config: ModernBertConfig, weights: Weights) -> None:
        super().__init__(weights, config.width, {"dense": config.width}, config.head_bias, config.head_activation)
        self._norm = config.norm(weights, "norm")

    def __call__(self, x: Buffer, residual: Buffer | None = None, out: Buffer | None = None) -> Buffer:
        return self._norm(super().__call__(x, None, out), residual)


class ModernBert(Model):
    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        self._config = modern = ModernBertConfig(config)
        body = weights.holding("final_norm.weight", "model", "")
        self.embedding = Embedding(body.under("embeddings"), "tok_embeddings", modern.shape.vocab_size, modern.width)
        self.embedding_norm = modern.norm(body, "embeddings.norm")
        self.rotaries = {rotary: Rotary(weights.kernels, rotary) for rotary in set(modern.rotaries)}
        self.layers = [
            (ModernBertLayer(modern, body.under(f"layers.{index}"), index), rotary)
            for index, rotary in enumerate(modern.rotaries)
        ]
        self.norm = modern.norm(body, "final_norm")
        if (kind := head_of(config)) in ("sequence", "token"):
            self.classifier = self.make_classifier(weights, kind, labels_of(config), modern.width)
        else:
            weights.registry.unused += ["head", "decoder"]

    @classmethod
    def shape(cls, config: dict[str, Any]) -> ModelShape:
        return ModernBertConfig(config).shape

    def make_classifier(self, weights: Weights, kind: str, labels: list[str], width: int) -> Classifier:
        head = PredictionHead(self._config, weights.under("head"))
        layers = [head, Linear(weights, width, {"classifier": len(labels)}, bias=True)]
        return Classifier(layers, labels, self._config.pooling if kind == "sequence" else None, kind == "token")

    def forward(self, context: ForwardContext) -> Buffer:
        x = self.embedding_norm(context.embeddings)
        angles = {config: rotary(context.inputs["positions"]) for config, rotary in self.rotaries.items()}
        for index, (layer, rotary) in enumerate(self.layers):
            x = layer(context.tap("residual", index, x), angles[rotary], context.kv(index))
        return self.norm(context.before_norm(x))
