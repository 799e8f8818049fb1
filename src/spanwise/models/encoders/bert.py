"""BERT and its kin, which differ in their names, their first position and their classification heads."""

from typing import Any, ClassVar, NamedTuple

from spanwise.cache.specs import Full
from spanwise.config import ModelShape
from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.core.span import Span
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import AttentionSpec, PagedKV
from spanwise.layers.attention import Attention
from spanwise.layers.context import ForwardContext
from spanwise.layers.linear import Embedding, Linear, activation_of
from spanwise.layers.mlp import Mlp
from spanwise.layers.norm import LayerNorm
from spanwise.layers.weights import Weights
from spanwise.models.model import Classifier, Model, head_of, labels_of
from spanwise.utils import checks


class Names(NamedTuple):
    body: str
    layers: str = "encoder.layer"
    attention: tuple[str, ...] = ("self.query", "self.key", "self.value", "output.dense")
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


class BertLayer:
    def __init__(self, config: dict[str, Any], shape: ModelShape, names: Names, weights: Weights) -> None:
        width, inner, epsilon = shape.hidden_size, config["intermediate_size"], config["layer_norm_eps"]
        count = config["num_attention_heads"]
        heads = AttentionSpec(count, count, width // count, (width // count) ** -0.5)
        self.attention = Attention(weights.under("attention"), names.attention, width, heads, bias=True)
        self.attention_norm = LayerNorm(weights.under(names.attention_norm), width, epsilon)
        self.mlp = Mlp(weights, (names.up, names.down), width, inner, activation_of(config, "hidden_act", "gelu"), True)
        self.mlp_norm = LayerNorm(weights.under(names.mlp_norm), width, epsilon)

    def __call__(self, x: Buffer, kv: PagedKV) -> Buffer:
        x = self.attention_norm(self.attention(x, None, kv, residual=x))
        return self.mlp_norm(self.mlp(x, residual=x))


class Bert(Model):
    names: ClassVar[Names] = Names("bert")

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        shape, config = self.shape(config), self.settings(config)
        body = weights.holding("embeddings.word_embeddings.weight", self.names.body, "")
        tables, width = body.under("embeddings"), shape.hidden_size
        self._kernels = weights.kernels
        self.embedding = Embedding(tables, "word_embeddings", shape.vocab_size, width)
        positions = tables.floats("position_embeddings.weight", config["max_position_embeddings"], width)
        self.positions = self._kernels.upload(positions[-shape.max_positions :])
        kinds = config["type_vocab_size"]
        self.token_types = tables.buffer("token_type_embeddings.weight", kinds, width) if kinds else None
        self.norm = LayerNorm(tables.under("LayerNorm"), width, config["layer_norm_eps"])
        layers = body.under(self.names.layers)
        self.layers = [BertLayer(config, shape, self.names, layers.under(str(at))) for at in range(shape.num_layers)]

        if (kind := head_of(config)) in ("sequence", "token"):
            self.classifier = self.make_classifier(weights, kind, labels_of(config), width)
        if kind != "sequence":
            weights.registry.unused.append("pooler")

    @classmethod
    def settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The config, under BERT's names and with its defaults."""
        return {
            "layer_norm_eps": 1e-12,
            "type_vocab_size": 2,
            "max_position_embeddings": 512,
            "skipped_positions": 0,
        } | config

    @classmethod
    def shape(cls, config: dict[str, Any]) -> ModelShape:
        config = cls.settings(config)
        checks.choice("position_embedding_type", config.get("position_embedding_type", "absolute"), ["absolute"])
        if config.get("is_decoder"):
            raise unsupported("is_decoder", "use the checkpoint of an encoder")
        activation_of(config, "hidden_act", "gelu")
        keys = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
        vocab_size, width, layers, heads, _ = (checks.size(config, key) for key in keys)
        if width % heads:
            raise checks.invalid("num_attention_heads", f"a divisor of hidden_size ({width})", heads)
        positions = checks.size(config, "max_position_embeddings") - config["skipped_positions"]
        return ModelShape(vocab_size, width, (Full(heads, width // heads),) * layers, positions, causal=False)

    def make_classifier(self, weights: Weights, kind: str, labels: list[str], width: int) -> Classifier:
        if kind == "token":
            return Classifier([Linear(weights, width, {"classifier": len(labels)}, True)], labels, None, True)
        body = weights.holding("embeddings.word_embeddings.weight", self.names.body, "")
        return Classifier(self.sequence_head(weights, body, width, len(labels)), labels, "cls", False)

    def sequence_head(self, weights: Weights, body: Weights, width: int, labels: int) -> list[Linear]:
        return [
            Linear(body, width, {"pooler.dense": width}, True, "tanh"),
            Linear(weights, width, {"classifier": labels}, True),
        ]

    def check_span(self, span: Span) -> None:
        if self.token_types is not None and span.token_type >= len(self.token_types):
            raise InvalidInputError("The tokenizer marks a pair's texts with more types than the model has.", "model")

    def forward(self, context: ForwardContext) -> Buffer:
        x = context.embeddings
        if self.token_types is not None:
            x = self._kernels.add_rows(x, self.token_types, context.inputs["token_type_ids"])
        x = self.norm(self._kernels.add_rows(x, self.positions, context.inputs["positions"]))
        for index, layer in enumerate(self.layers):
            x = layer(context.tap("residual", index, x), context.kv(index))
        return x


class Roberta(Bert):
    """RoBERTa and XLM-RoBERTa, whose positions start after the padding id."""

    names = Names("roberta")

    @classmethod
    def settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        return super().settings(config) | {
            "skipped_positions": checks.integer("pad_token_id", config.get("pad_token_id", 1), 0) + 1
        }

    def sequence_head(self, weights: Weights, body: Weights, width: int, labels: int) -> list[Linear]:
        head = weights.under("classifier")
        return [Linear(head, width, {"dense": width}, True, "tanh"), Linear(head, width, {"out_proj": labels}, True)]


class DistilBert(Bert):
    names = Names(
        "distilbert", "transformer.layer", ("q_lin", "k_lin", "v_lin", "out_lin"),
        "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm",
    )  # fmt: skip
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
