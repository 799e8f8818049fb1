"""Gemma 4: wider heads in global layers, shared keys and values, per-layer embeddings, and experts beside the MLP."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np

from spanwise.cache.specs import Shared
from spanwise.config import ModelShape
from spanwise.core.errors import unsupported
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.lazy_tensor import Index, Origin
from spanwise.kernels.interface import NO_LIMIT, AttentionSpec
from spanwise.layers.attention import Attention
from spanwise.layers.context import ForwardContext
from spanwise.layers.gathered_table import GatheredTable
from spanwise.layers.linear import Embedding, Projection
from spanwise.layers.mlp import Experts, FeedForward, Mlp, router
from spanwise.layers.norm import RmsNorm
from spanwise.layers.rotary import RotaryConfig
from spanwise.layers.token_index import TokenIndex
from spanwise.layers.weights import Weights
from spanwise.models import tying
from spanwise.models.model import ExtraInputs
from spanwise.models.renaming import renamed, unstacked
from spanwise.models.text.gemma3 import Gemma, GemmaConfig, GemmaLayer
from spanwise.models.text.llama import DecoderLayer
from spanwise.models.text.moe import GATED, stacked_names
from spanwise.models.vision.gemma4 import GEMMA4_VISION, UNIFIED_VISION
from spanwise.utils import checks
from spanwise.utils.config_fields import layer_types, require, section, text_config

DEFAULT_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
DEFAULTS = {
    **{"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072},
    **{"sliding_window": 512, "tie_word_embeddings": True, "hidden_size_per_layer_input": 256},
}
UNIFIED = DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
PER_LAYER_FIELDS = ("head_dim", "num_key_value_heads", "intermediate_size")


class Gemma4Config(GemmaConfig):
    value_norms = True

    def __init__(self, text: dict[str, Any]) -> None:
        checks.choice("use_bidirectional_attention", text.get("use_bidirectional_attention") or None, (None, "vision"))
        require(text, {"rope_scaling": {}}, "give each type of layer its scaling in rope_parameters")
        rope_by_type = section(text, "rope_parameters") or DEFAULT_ROPE
        text = text | {"use_bidirectional_attention": None, "rope_parameters": None}
        super().__init__(text)
        count = len(self.windows)
        is_sliding = layer_types(text, count, "sliding_attention", lambda index: (index + 1) % 6 != 0)
        is_sliding[-1] = False  # Transformers makes the last layer global, whatever the config says
        self.windows = [checks.size(text, "sliding_window") * own for own in is_sliding]
        self._keys_are_values = bool(text.get("attention_k_eq_v"))
        layers = [text | own for own in _layer_overrides(text, is_sliding)]
        self._heads = [replace(GemmaConfig(own).heads, scale=1) for own in layers]
        self.rotaries = _rotaries(text, rope_by_type, is_sliding, [heads.head_dim for heads in self._heads])
        self.sources = self._kv_sources(text)
        """For each layer that has no keys and values, the earlier layer whose KV cache it reads."""
        doubled = self.sources if text.get("use_double_wide_mlp") else {}
        self._inner = [checks.size(own, "intermediate_size") * (1 + (at in doubled)) for at, own in enumerate(layers)]
        self._read_per_layer_embeddings(text)
        self.expert_count = checks.size(text, "num_experts") if text.get("enable_moe_block") else 0
        if self.expert_count:
            self.top_k = checks.integer("top_k_experts", text.get("top_k_experts"), 1, self.expert_count)
            self.expert_inner = checks.size(text, "moe_intermediate_size")

    @property
    def shape(self) -> ModelShape:
        shape = super().shape
        specs = (Shared(self.sources[at]) if at in self.sources else own for at, own in enumerate(shape.layer_specs))
        return replace(shape, layer_specs=tuple(specs))

    def attention(self, layer: int) -> AttentionSpec:
        """Sliding layers attend both ways within an image. Global layers stay causal."""
        window = self.windows[layer]
        return replace(self._heads[layer], window=window, lookahead=NO_LIMIT if window else 0)

    def self_attention(self, weights: Weights, layer: int, shares_kv: bool = False) -> Attention:
        if self._keys_are_values and not self.windows[layer]:
            weights = renamed(weights, {"v_proj": "k_proj"})
        return super().self_attention(weights, layer, layer in self.sources)

    def mlp(self, layer: Weights, index: int) -> FeedForward:
        return Mlp(layer.under("mlp"), GATED, self.width, self._inner[index], self.activation)

    def _kv_sources(self, text: dict[str, Any]) -> dict[int, int]:
        count = len(self.windows)
        shared = checks.integer("num_kv_shared_layers", text.get("num_kv_shared_layers") or 0, 0, count - 1)
        last_of_window = {window: index for index, window in enumerate(self.windows[: count - shared])}
        sources = {}
        for index in range(count - shared, count):
            source = last_of_window.get(self.windows[index])
            if source is None or self._heads[source] != self._heads[index]:
                wanted = f"few enough to leave layer {index} an earlier layer of its type and heads"
                raise checks.invalid("num_kv_shared_layers", wanted, shared)
            sources[index] = source
        return sources

    def _read_per_layer_embeddings(self, text: dict[str, Any]) -> None:
        name = "hidden_size_per_layer_input"
        self.per_layer_width = checks.integer(name, text[name] or 0, 0)
        if self.per_layer_width:
            name = "vocab_size_per_layer_input"
            self.per_layer_vocab_size = checks.integer(name, text.get(name, DEFAULTS["vocab_size"]), self.vocab_size)
            self.pad_id = checks.integer("pad_token_id", text.get("pad_token_id") or 0, 0, self.vocab_size - 1)


def _layer_overrides(text: dict[str, Any], is_sliding: list[bool]) -> list[dict[str, Any]]:
    """The fields that each layer has of its own, from `per_layer_config` or from the published form."""
    if "per_layer_config" not in text:
        wide = {"head_dim": checks.size(text, "global_head_dim", 512)}
        if text.get("attention_k_eq_v") and text.get("num_global_key_value_heads") is not None:
            wide["num_key_value_heads"] = checks.size(text, "num_global_key_value_heads")
        return [{} if own else wide for own in is_sliding]
    saved, overrides = section(text, "per_layer_config"), [dict[str, Any]() for _ in is_sliding]
    for key in saved:
        if not str(key).isdecimal() or int(key) >= len(is_sliding):
            raise checks.invalid("per_layer_config's keys", f"numbers of layers, below {len(is_sliding)}", key)
        overrides[int(key)] = own = section(saved, key)
        if others := [name for name, value in own.items() if name not in PER_LAYER_FIELDS and value != text.get(name)]:
            raise unsupported(f"{others[0]} in per_layer_config", f"vary only {', '.join(PER_LAYER_FIELDS)}")
    return overrides


def _rotaries(
    text: dict[str, Any], rope_by_type: dict[str, Any], is_sliding: list[bool], dims: list[int]
) -> list[RotaryConfig]:
    """Each layer's RoPE. Layers with the same settings get the same object, and so share their angles."""
    kinds = [("sliding_attention" if own else "full_attention", dim) for own, dim in zip(is_sliding, dims, strict=True)]
    read = {}
    for name, dim in set(kinds):
        if not (own := section(rope_by_type, name)):
            raise checks.invalid("rope_parameters", f"an object with the settings of {name}", rope_by_type)
        read[name, dim] = RotaryConfig.read(text | {"rope_parameters": own}, dim)
    return [read[kind] for kind in kinds]


class ExpertBranch:
    """The experts that run beside a layer's MLP. Both they and their router read the residual stream."""

    def __init__(self, config: Gemma4Config, layer: Weights) -> None:
        width, count, inner = config.width, config.expert_count, config.expert_inner
        routing, experts = layer.under("router"), replace(layer.under("experts"), use=config.top_k / count)
        if experts.has("gate_up_proj"):
            experts = unstacked(experts, count, stacked_names(inner))
        self._kernels, self._epsilon = layer.kernels, config.epsilon
        self._router_scale = layer.derived_buffer(lambda: routing.floats("scale", width) * np.float32(width**-0.5))
        self.before = config.norm(layer, "pre_feedforward_layernorm_2")
        self.experts = Experts(
            router(routing, "proj", width, count),
            [experts.under(str(index)) for index in range(count)],
            *(GATED, width, inner, config.activation, config.top_k),
            normalise=True,
            scales=routing.buffer("per_expert_scale", count),
        )
        self.after = config.norm(layer, "post_feedforward_layernorm_2")
        self.after_dense = config.norm(layer, "post_feedforward_layernorm_1")

    def __call__(self, x: Buffer, dense: Buffer) -> Buffer:
        """The sum of both branches, given the MLP's result."""
        router_input = self._kernels.norm(x, self._router_scale, None, self._epsilon)
        return self.after(self.experts(self.before(x), router_input=router_input), residual=self.after_dense(dense))


class PerLayerBranch:
    """Adds a layer's per-layer embedding to the residual stream, through a gate."""

    def __init__(self, config: Gemma4Config, layer: Weights) -> None:
        width, narrow = config.width, config.per_layer_width
        self.gate = _unsplit(layer, "per_layer_input_gate", width, narrow, config.activation)
        self.projection = _unsplit(layer, "per_layer_projection", narrow, width)
        self.norm = config.norm(layer, "post_per_layer_input_norm")

    def __call__(self, x: Buffer, embedding: Buffer) -> Buffer:
        gated = self.gate.kernels.elementwise(self.gate(x), times=embedding, factor=0.5**0.5)
        return self.norm(self.projection(gated), residual=x)


class Gemma4Layer(GemmaLayer):
    def __init__(self, config: Gemma4Config, weights: Weights, index: int) -> None:
        super().__init__(config, weights, index)
        self._kernels = weights.kernels
        self._scalar = weights.derived(lambda: float(weights.floats("layer_scalar", 1)[0]))
        self.experts = ExpertBranch(config, weights) if config.expert_count else None
        self.per_layer = PerLayerBranch(config, weights) if config.per_layer_width else None
        if index in config.sources:  # files and adapters may still hold these
            names = [f"layers.{index}.self_attn.{name}" for name in ("k_proj", "v_proj", "k_norm")]
            weights.registry.unused += [f"{body}.{name}" for body in ("model", "language_model") for name in names]

    def __call__(self, x: Buffer, angles: Buffer, context: ForwardContext, embedding: Buffer | None = None) -> Buffer:
        x = super().__call__(x, angles, context)
        if self.per_layer and embedding is not None:
            x = self.per_layer(x, embedding)
        return self._kernels.elementwise(x, factor=self._scalar.value, out=x)

    def feed_forward(self, x: Buffer) -> Buffer:
        dense = super().feed_forward(x)
        return self.experts(x, dense) if self.experts else dense


class PerLayerEmbeddings(ExtraInputs):
    """Each layer's embedding of a position: a row of a table, by its token, plus a projection of its input.

    A position with no token id takes the pad id, unless its input is exactly some token's embedding.
    """

    def __init__(self, config: Gemma4Config, body: Weights, embedding: Embedding) -> None:
        super().__init__(len(config.windows) * config.per_layer_width)
        self._hidden, self._narrow, self._pad_id = config.width, config.per_layer_width, config.pad_id
        table = partial(body.get, "embed_tokens_per_layer.weight", config.per_layer_vocab_size, self.width)
        body.registry.gathered.add(cast(Origin, table().origin).name)
        name = "embed_tokens.weight"
        stored = partial(tying.with_table(body, body.prefix + name).get, name, config.vocab_size, config.width)
        self._table = body.derived(lambda: GatheredTable(table()))
        self._tokens = body.derived(lambda: TokenIndex(embedding, GatheredTable(stored())))
        self.projection = _unsplit(body, "per_layer_model_projection", config.width, self.width)
        # Dividing the projection by the root of the hidden size changes only the weight of its norm's epsilon.
        self.norm = RmsNorm(body.under("per_layer_projection_norm"), self._narrow, config.epsilon * config.width)

    def of_tokens(self, ids: list[int]) -> Array:
        rows = self._table.value.rows(np.array(ids))
        rows *= np.float32(self._narrow**0.5)
        return rows

    def of_embeddings(self, rows: Array) -> Array:
        return self.of_tokens(self._tokens.value.find(rows, self._pad_id).tolist())

    def of_images(self, count: int) -> Array:
        return np.repeat(self.of_tokens([self._pad_id]), count, axis=0)

    def split(self, inputs: Buffer) -> tuple[Buffer, list[Buffer]]:
        """From `context.embeddings` to the first layer's input, and to each layer's `[rows, per-layer width]`."""
        take, hidden, narrow = self.projection.kernels.take_columns, self._hidden, self._narrow
        projected = self.projection(x := take(inputs, 0, hidden))
        return x, [
            self.norm(take(projected, at, at + narrow), residual=take(inputs, hidden + at, hidden + at + narrow))
            for at in range(0, self.width, narrow)
        ]


def _unsplit(weights: Weights, name: str, in_features: int, width: int, activation: str = "identity") -> Projection:
    """A matmul that is too small to repay an all-reduce, so that every rank holds all of it."""
    rows: list[Index] | None = [slice(None)] if weights.shard else None
    return Projection(weights, in_features, {name: width}, activation=activation, rows=rows)


class Gemma4(Gemma):
    defaults: ClassVar[dict[str, Any]] = DEFAULTS
    vision = GEMMA4_VISION
    config: Gemma4Config
    extra_inputs: PerLayerEmbeddings | None

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        super().__init__(config, weights)
        if self.config.per_layer_width:
            body = weights.holding("norm.weight", *self.bodies)
            self.extra_inputs = PerLayerEmbeddings(self.config, body, cast(Embedding, self.embedding))
        weights.registry.unused += ["audio_tower", "embed_audio"]

    @classmethod
    def settings(cls, config: dict[str, Any]) -> Gemma4Config:
        return Gemma4Config(cls.defaults | text_config(config))

    def make_layer(self, weights: Weights, index: int) -> DecoderLayer:
        return Gemma4Layer(self.config, weights, index)

    def forward(self, context: ForwardContext) -> Buffer:
        if self.extra_inputs is None:
            return super().forward(context)
        x, embeddings = self.extra_inputs.split(context.embeddings)
        angles = self.angles(context)
        for index, (layer, rotary) in enumerate(self.layers):
            x = cast(Gemma4Layer, layer)(context.tap("residual", index, x), angles[rotary], context, embeddings[index])
        return self.norm(context.before_norm(x))


class Gemma4Unified(Gemma4):
    defaults, vision = UNIFIED, UNIFIED_VISION
