"""BERT and its kin, which differ in their names, their first position and their classification heads."""

from typing import Any, ClassVar, NamedTuple

from spanwise.config import ModelShape
from spanwise.core.errors import unsupported
from spanwise.core.span import Span
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import AttentionSpec, PagedKV
from spanwise.layers.attention import Attention, cache_spec
from spanwise.layers.context import ForwardContext
from spanwise.layers.linear import Embedding, Linear, activation_of
from spanwise.layers.mlp import FeedForward, Mlp
from spanwise.layers.norm import LayerNorm
from spanwise.layers.rotary import Rotary
from spanwise.layers.weights import Weights
from spanwise.models.model import Classifier, Model, head_of, labels_of
from spanwise.utils import checks

TABLE = "embeddings.word_embeddings.weight"


class Names(NamedTuple):
    """A checkpoint's names for the modules in its body. Those from `attention` on are under a layer."""

    embedding_norm: str = "embeddings.LayerNorm"
    layers: str = "encoder.layer"
    attention: str = "attention"
    projections: tuple[str, ...] = ("self.query", "self.key", "self.value", "output.dense")
    attention_norm: str = "attention.output.LayerNorm"
    mlp: tuple[str, ...] = ("intermediate.dense", "output.dense")
    mlp_norm: str = "output.LayerNorm"


class BertLayer(NamedTuple):
    """A post-norm encoder layer."""

    attention: Attention
    attention_norm: LayerNorm
    mlp: FeedForward
    mlp_norm: LayerNorm

    def __call__(self, x: Buffer, angles: Buffer | None, kv: PagedKV) -> Buffer:
        x = self.attention_norm(self.attention(x, angles, kv, residual=x))
        return self.mlp_norm(self.mlp(x, residual=x))


def heads_of(config: dict[str, Any]) -> AttentionSpec:
    """An encoder's attention: plain multi-head, with as many KV heads as query heads."""
    width, count = checks.size(config, "hidden_size"), checks.size(config, "num_attention_heads")
    if width % count:
        raise checks.invalid("num_attention_heads", f"a divisor of hidden_size ({width})", count)
    dim = checks.size(config, "head_dim", width // count)
    return AttentionSpec(count, count, dim, dim**-0.5)


def encoder_shape(config: dict[str, Any], max_positions: int, default_positions: int | None = None) -> ModelShape:
    keys = ("vocab_size", "hidden_size", "num_hidden_layers", "intermediate_size")
    vocab_size, width, layers, _ = (checks.size(config, key) for key in keys)
    specs = (cache_spec(heads_of(config)),) * layers
    return ModelShape(vocab_size, width, specs, max_positions, causal=False, default_positions=default_positions)


class Bert(Model):
    """A post-norm encoder. A subclass sets `bodies` and `names`, and overrides the methods for what else differs."""

    bodies: ClassVar[tuple[str, ...]] = ("bert", "")
    """The prefixes under which the base model's tensors may be saved, like Transformers' `base_model_prefix`."""
    names = Names()

    # Position encodings, which `add_positions` sets.
    positions: Buffer | None = None
    position_bias: Buffer | None = None
    rotary: Rotary | None = None

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        shape, config = self.shape(config), self.settings(config)
        body, width, types = weights.holding(TABLE, *self.bodies), shape.hidden_size, config["type_vocab_size"]
        self._kernels, self.names = weights.kernels, self.names_in(body)
        self.embedding = Embedding(body.under("embeddings"), "word_embeddings", shape.vocab_size, width)
        self.add_positions(config, body, shape)
        self.token_types = body.buffer("embeddings.token_type_embeddings.weight", types, width) if types else None
        self.norm = LayerNorm(body.under(self.names.embedding_norm), width, config["layer_norm_eps"])
        layers = body.under(self.names.layers)
        self.layers = [self._make_layer(config, layers.under(str(at)), at) for at in range(shape.num_layers)]

        if (kind := head_of(config)) in ("sequence", "token"):
            self.classifier = self.make_classifier(weights, kind, labels_of(config), width)
        if kind != "sequence":
            weights.registry.unused.append("pooler")

    @classmethod
    def settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The config, under BERT's names and with its defaults."""
        defaults = {"layer_norm_eps": 1e-12, "type_vocab_size": 2, "max_position_embeddings": 512}
        return defaults | config | {"skipped_positions": 0, "attention_bias": True, "head_dim": None}

    @classmethod
    def shape(cls, config: dict[str, Any]) -> ModelShape:
        config = cls.settings(config)
        checks.choice("position_embedding_type", config.get("position_embedding_type", "absolute"), ["absolute"])
        if config.get("is_decoder"):
            raise unsupported("is_decoder", "use the checkpoint of an encoder")
        activation_of(config, "hidden_act", "gelu")
        checks.number("layer_norm_eps", config["layer_norm_eps"], 0, 1)
        return encoder_shape(config, checks.size(config, "max_position_embeddings") - config["skipped_positions"])

    def names_in(self, body: Weights) -> Names:
        """The module names that this checkpoint uses, for a family that is saved in more than one way."""
        return self.names

    def add_positions(self, config: dict[str, Any], body: Weights, shape: ModelShape) -> None:
        """Loads the position embeddings, without the rows before the first position."""
        size = config["max_position_embeddings"], shape.hidden_size
        name = "embeddings.position_embeddings.weight"
        self.positions = body.derived_buffer(lambda: body.floats(name, *size)[-shape.max_positions :])

    def make_mlp(self, config: dict[str, Any], layer: Weights, index: int) -> FeedForward:
        sizes = config["hidden_size"], config["intermediate_size"]
        return Mlp(layer, self.names.mlp, *sizes, activation_of(config, "hidden_act", "gelu"), bias=True)

    def _make_layer(self, config: dict[str, Any], layer: Weights, index: int) -> BertLayer:
        names, width, epsilon = self.names, config["hidden_size"], config["layer_norm_eps"]
        own, heads, bias = layer.under(names.attention), heads_of(config), config["attention_bias"]
        return BertLayer(
            Attention(own, names.projections, width, heads, bias, position_bias=self.position_bias),
            LayerNorm(layer.under(names.attention_norm), width, epsilon),
            self.make_mlp(config, layer, index),
            LayerNorm(layer.under(names.mlp_norm), width, epsilon),
        )

    def make_classifier(self, weights: Weights, kind: str, labels: list[str], width: int) -> Classifier:
        if kind == "token":
            return Classifier([Linear(weights, width, {"classifier": len(labels)}, True)], labels, None, True)
        body = weights.holding(TABLE, *self.bodies)
        return Classifier(self.sequence_head(weights, body, width, len(labels)), labels, "cls", False)

    def sequence_head(self, weights: Weights, body: Weights, width: int, labels: int) -> list[Linear]:
        """The layers that take the first token's hidden state to `labels` scores."""
        return [
            Linear(body, width, {"pooler.dense": width}, True, "tanh"),
            Linear(weights, width, {"classifier": labels}, True),
        ]

    def check_span(self, span: Span) -> None:
        if self.token_types is not None and span.token_type >= len(self.token_types):
            raise checks.refusal(
                "model",
                "The tokenizer marks a pair's texts with more types than the model has",
                "use the model's own tokenizer",
            )

    def forward(self, context: ForwardContext) -> Buffer:
        x, positions = context.embeddings, context.inputs["positions"]
        if self.token_types is not None:
            x = self._kernels.add_rows(x, self.token_types, context.inputs["token_type_ids"])
        if self.positions is not None:
            x = self._kernels.add_rows(x, self.positions, positions)
        x, angles = self.norm(x), self.rotary(positions) if self.rotary else None
        for index, layer in enumerate(self.layers):
            x = layer(context.tap("residual", index, x), angles, context.kv(index))
        return context.before_norm(x)


class Roberta(Bert):
    """RoBERTa and XLM-RoBERTa, whose positions start after the padding id."""

    bodies = ("roberta", "")

    @classmethod
    def settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        return super().settings(config) | {
            "skipped_positions": checks.integer("pad_token_id", config.get("pad_token_id", 1), 0) + 1
        }

    def sequence_head(self, weights: Weights, body: Weights, width: int, labels: int) -> list[Linear]:
        head = weights.under("classifier")
        return [Linear(head, width, {"dense": width}, True, "tanh"), Linear(head, width, {"out_proj": labels}, True)]


class DistilBert(Bert):
    bodies = ("distilbert", "")
    names = Names(
        layers="transformer.layer",
        projections=("q_lin", "k_lin", "v_lin", "out_lin"),
        attention_norm="sa_layer_norm",
        mlp=("ffn.lin1", "ffn.lin2"),
        mlp_norm="output_layer_norm",
    )
    renamed: ClassVar[dict[str, str]] = {
        "dim": "hidden_size", "hidden_dim": "intermediate_size", "activation": "hidden_act",
        "n_layers": "num_hidden_layers", "n_heads": "num_attention_heads",
    }  # fmt: skip

    @classmethod
    def settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        return super().settings({cls.renamed.get(key, key): value for key, value in config.items()}) | {
            "type_vocab_size": 0
        }

    def sequence_head(self, weights: Weights, body: Weights, width: int, labels: int) -> list[Linear]:
        return [
            Linear(weights, width, {"pre_classifier": width}, True, "relu"),
            Linear(weights, width, {"classifier": labels}, True),
        ]
