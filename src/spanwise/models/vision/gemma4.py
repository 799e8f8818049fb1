"""Gemma 4's images, which keep their aspect ratio: a tower with 2-D RoPE, or the unified model's patch embedder."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from spanwise.core.errors import InvalidInputError
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import FLOAT32, Array
from spanwise.kernels.interface import AttentionSpec, HeadNorms, Kernels, PagedKV
from spanwise.layers.linear import Linear, Projection, activation_of
from spanwise.layers.norm import LayerNorm, RmsNorm
from spanwise.layers.rotary import Rotary, RotaryConfig
from spanwise.layers.weights import Weights
from spanwise.models.renaming import Cut, renamed
from spanwise.models.vision.gemma3 import GemmaVision, pooled
from spanwise.models.vision.strips import StripLayer
from spanwise.models.vision.tower import (
    BICUBIC,
    SCALING,
    Grid,
    Stages,
    Tower,
    WholeImage,
    filter_of,
    patches_of,
    scratch_kv,
)
from spanwise.utils import checks
from spanwise.utils.config_fields import require, section, text_config

BUDGETS, DEFAULT_BUDGET = (70, 140, 280, 560, 1120), 280
LAYER_NORM_EPSILON = 1e-5  # PyTorch's, which the unified model's config does not name
PROJECTION = "embedding_projection"


class PatchConfig:
    """The image settings that the tower's config and the unified model's share."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.vision = vision = section(config, "vision_config")
        self.patch, self.pooling = checks.size(vision, "patch_size", 16), checks.size(vision, "pooling_kernel_size", 3)
        self.cell = self.patch * self.pooling
        """The side of the square of pixels that becomes one position."""
        self.epsilon = checks.number("rms_norm_eps", vision.get("rms_norm_eps", 1e-6), 0, 1)


class TowerConfig(PatchConfig):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        vision, size = self.vision, functools.partial(checks.size, self.vision)
        self.width, self.inner = size("hidden_size", 768), size("intermediate_size", 3072)
        self.layers, self.positions = size("num_hidden_layers", 16), size("position_embedding_size", 10240)
        self.heads = AttentionSpec(
            size("num_attention_heads", 12), size("num_key_value_heads", 12), size("head_dim", 64), 1
        )
        if self.heads.head_dim % 4:
            raise checks.invalid("vision_config's head_dim", "a multiple of 4", self.heads.head_dim)
        self.activation = activation_of(vision, "hidden_activation", "gelu_pytorch_tanh")
        self.clamps, self.standardises = bool(vision.get("use_clipped_linears")), bool(vision.get("standardize"))
        self.rotary = RotaryConfig.axial({"rope_theta": 100} | vision, self.heads.head_dim)


class BudgetedImages(WholeImage):
    """An image is made as large as its budget of positions, `max_soft_tokens`, allows."""

    placeholder, options, size_option = "<|image|>", ("max_soft_tokens",), "max_soft_tokens"

    def __init__(self, config: dict[str, Any], patches: PatchConfig, max_cells: int, attention: str | None) -> None:
        """The model has position embeddings for `max_cells` cells a side.

        `attention` is the family's default for `use_bidirectional_attention`.
        """
        saved = section(config, "preprocessor_config")
        required = {"do_normalize": False, "patch_size": patches.patch, "pooling_kernel_size": patches.pooling}
        require(saved, SCALING | required | {"do_resize": True}, "use the published processor's settings")
        self.cell, self.resample, self._max_cells = patches.cell, filter_of(saved, BICUBIC), max_cells
        self._budget = DEFAULT_BUDGET
        self._apply(saved)
        if text_config(config).get("use_bidirectional_attention", attention) == "vision":
            self.max_bidirectional_rows = max(BUDGETS)

    @property
    def max_rows(self) -> int:
        return self._budget

    def grid(self, width: int, height: int) -> Grid:
        factor = math.sqrt(self._budget * self.cell**2 / (width * height))
        rows, columns = (math.floor(factor * side / self.cell) for side in (height, width))
        if not rows or not columns:
            along = min(max(width, height) // min(width, height), self._budget)
            rows, columns = (along, 1) if rows else (1, along)
        if max(rows, columns) > self._max_cells:
            message = f"An image of {width} by {height} is too long for this model's positions: lower max_soft_tokens."
            raise InvalidInputError(message, "image")
        return rows, columns

    def given_grids(self, fields: Mapping[str, Any], rows: int) -> list[Grid]:
        """The embeddings count as one image of one row, as the text model does not need its shape."""
        return [(1, max(1, rows))]

    def layout(self, grid: Grid) -> list[str]:
        return ["<|image>", "<image|>"]

    def _apply(self, options: Mapping[str, Any]) -> None:
        self._budget = int(checks.choice("max_soft_tokens", options.get("max_soft_tokens", self._budget), BUDGETS))


class ClampedLinear:
    """A matmul whose inputs and outputs may be clamped to stored bounds. `order` reorders its outputs."""

    def __init__(
        self, config: TowerConfig, weights: Weights, in_features: int, width: int, order: Array | None = None
    ) -> None:
        stored = weights if order is None else renamed(weights, {"linear": Cut("linear", width, order)})
        self._kernels, self._linear = weights.kernels, Projection(stored, in_features, {"linear": width})
        self._inputs = _bounds(weights, "input") if config.clamps else None
        self._outputs = _bounds(weights, "output") if config.clamps else None

    def __call__(self, x: Buffer) -> Buffer:
        return _clamp(self._kernels, self._linear(_clamp(self._kernels, x, self._inputs)), self._outputs)


def _bounds(weights: Weights, side: str) -> tuple[float, float]:
    return weights.floats(f"{side}_min").item(), weights.floats(f"{side}_max").item()


def _clamp(kernels: Kernels[Any], x: Buffer, bounds: tuple[float, float] | None) -> Buffer:
    return x if bounds is None else kernels.upload(kernels.download(x).clip(*bounds))


class TowerLayer(StripLayer):
    def __init__(self, config: TowerConfig, weights: Weights) -> None:
        width, inner, heads, dim = config.width, config.inner, config.heads, config.heads.head_dim
        super().__init__(weights.kernels, width, 3 * width * inner)
        self._heads, self._activation = heads, config.activation
        attention, mlp = weights.under("self_attn"), weights.under("mlp")
        self.qkv = [
            ClampedLinear(config, attention.under(f"{name}_proj"), width, count * dim, _rope_order(count, dim))
            for name, count in (("q", heads.num_heads), ("k", heads.num_kv_heads))
        ]
        self.qkv.append(ClampedLinear(config, attention.under("v_proj"), width, heads.num_kv_heads * dim))
        scales = weights.derived_buffer(
            lambda: np.stack([attention.floats(f"{name}_norm.weight", dim)[_rope_order(1, dim)] for name in "qk"])
        )
        self._norms = HeadNorms(scales, config.epsilon, values=True)
        self.output = ClampedLinear(config, attention.under("o_proj"), heads.num_heads * dim, width)
        self.gate, self.up = (ClampedLinear(config, mlp.under(own), width, inner) for own in ("gate_proj", "up_proj"))
        self.down = ClampedLinear(config, mlp.under("down_proj"), inner, width)
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            RmsNorm(weights.under(f"{name}_layernorm"), width, config.epsilon)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def write(self, x: Buffer, angles: Buffer | None, kv: PagedKV) -> Buffer:
        x = self.before_attention(x)
        parts = [projection(x) for projection in self.qkv]
        self._kernels.write_kv(self._kernels.concat(parts, axis=1), angles, self._heads, kv, self._norms)
        return parts[0]

    def finish(self, x: Buffer, queries: Buffer, angles: Buffer | None, kv: PagedKV) -> Buffer:
        mixed = self._kernels.attend(queries, angles, self._heads, kv, self._norms)
        x = self.after_attention(self.output(mixed), residual=x)
        normed = self.before_mlp(x)
        gated = self._kernels.elementwise(self.gate(normed), self._activation, times=self.up(normed))
        return self.after_mlp(self.down(gated), residual=x)


def _rope_order(heads: int, dim: int) -> Array:
    """The order of a projection's outputs that puts each RoPE pair half a head apart, as the kernels take them.

    In the checkpoint, each half of a head has its own pairs: one half for each axis.
    """
    return np.arange(heads * dim).reshape(heads, 2, 2, -1).swapaxes(1, 2).ravel()


class Gemma4Tower(Tower):
    def __init__(self, config: dict[str, Any], text_width: int, weights: Weights) -> None:
        self._config = tower = TowerConfig(config)
        self._kernels, self._registry, width = weights.kernels, weights.registry, tower.width
        root = weights.holding(f"embed_vision.{PROJECTION}.weight", "model", "")
        own = root.under("vision_tower")
        self.patches = Linear(own, 3 * tower.patch**2, {"patch_embedder.input_proj": width})
        table, longest = "patch_embedder.position_embedding_table", max(BUDGETS) * tower.pooling
        self._positions = own.derived(lambda: own.floats(table, 2, tower.positions, width)[:, :longest].copy())
        self.rotary = Rotary(weights.kernels, tower.rotary)
        self.layers = [TowerLayer(tower, own.under(f"encoder.layers.{at}")) for at in range(tower.layers)]
        names = ("std_bias", "std_scale") if tower.standardises else ()
        self._standardisation = own.derived(lambda: [own.floats(name, width) for name in names])
        self.projection = TextProjection(root.under("embed_vision"), width, text_width, tower.epsilon)

    def encode(self, inputs: Mapping[str, Array]) -> Stages:
        config, kernels, pixels = self._config, self._kernels, inputs["pixels"]
        ys, xs = _patch_coordinates(pixels, config.patch)
        positions = kernels.upload(self._positions.value[0, xs] + self._positions.value[1, ys])
        x = self.patches(kernels.upload(_patches(pixels, config.patch, 0.5, 0.5)), residual=positions)
        columns, rows = kernels.upload(xs), kernels.upload(ys)
        angles = self.rotary(columns, columns, rows)  # unlike Qwen's, its first pairs rotate by the column
        kv = scratch_kv(len(x), config.heads, kernels, self._registry)
        queries = kernels.zeros((len(x), config.heads.num_heads * config.heads.head_dim), FLOAT32)
        for layer in self.layers:
            yield from layer(x, angles, kv, queries)
        cells = pooled(kernels.download(x), pixels.shape[1] // config.patch, config.pooling) * config.width**0.5
        if shift_and_scale := self._standardisation.value:
            cells = (cells - shift_and_scale[0]) * shift_and_scale[1]
        return self.projection(kernels.upload(cells))


class UnifiedEmbedder(Tower):
    """The unified model's stand-in for a tower. With no attention, each square of pixels becomes a position alone."""

    def __init__(self, config: dict[str, Any], text_width: int, weights: Weights) -> None:
        patches, self._kernels = PatchConfig(config), weights.kernels
        self._cell, pixels = patches.cell, 3 * patches.cell**2
        width, count = checks.size(patches.vision, "mm_embed_dim", 3840), _unified_positions(patches)
        root = weights if any(map(weights.has, UNIFIED_VISION.markers)) else weights.under("model")
        own = root.holding("pos_embedding", "vision_embedder", "embed_vision")
        self.before = LayerNorm(own.under("patch_ln1"), pixels, LAYER_NORM_EPSILON)
        self.dense = Projection(own, pixels, {"patch_dense": width}, bias=True)
        self.after = LayerNorm(own.under("patch_ln2"), width, LAYER_NORM_EPSILON)
        self._positions = own.derived(lambda: own.floats("pos_embedding", count, 2, width))
        self.norm = LayerNorm(own.under("pos_norm"), width, LAYER_NORM_EPSILON)
        last = root.holding(f"{PROJECTION}.weight", "embed_vision", "embed_vision.multimodal_embedder")
        self.projection = TextProjection(last, width, text_width, patches.epsilon)

    def encode(self, inputs: Mapping[str, Array]) -> Stages:
        upload, (ys, xs) = self._kernels.upload, _patch_coordinates(inputs["pixels"], self._cell)
        x = self.dense(self.before(upload(_patches(inputs["pixels"], self._cell, 0, 1))))
        yield
        positions = upload(self._positions.value[xs, 0] + self._positions.value[ys, 1])
        return self.projection(self.norm(self.after(x, residual=positions)))


class TextProjection:
    """An RMS norm with no weights, and a projection to the text model's width."""

    def __init__(self, weights: Weights, width: int, text_width: int, epsilon: float) -> None:
        self.norm = RmsNorm(weights, width, epsilon, offset=1, has_weights=False)
        self.linear = Projection(weights, width, {PROJECTION: text_width})

    def __call__(self, x: Buffer) -> Buffer:
        return self.linear(self.norm(x))


def _patches(pixels: Array, size: int, mean: float, deviation: float) -> Array:
    """As `patches_of`, but with each pixel's colours together."""
    patches = patches_of(pixels, size, mean, deviation)
    return patches.reshape(len(patches), 3, -1).swapaxes(1, 2).reshape(len(patches), -1)


def _patch_coordinates(pixels: Array, size: int) -> Array:
    """int32 `[2, patches]`: each patch's row and column."""
    return np.indices((pixels.shape[0] // size, pixels.shape[1] // size), np.int32).reshape(2, -1)


def _unified_positions(patches: PatchConfig) -> int:
    return checks.size(patches.vision, "mm_posemb_size", 1120)


def _tower_images(config: dict[str, Any]) -> BudgetedImages:
    tower = TowerConfig(config)
    return BudgetedImages(config, tower, tower.positions // tower.pooling, None)


def _unified_images(config: dict[str, Any]) -> BudgetedImages:
    patches = PatchConfig(config)
    require(patches.vision, {"model_patch_size": patches.cell}, "make it patch_size times pooling_kernel_size")
    return BudgetedImages(config, patches, _unified_positions(patches), "vision")


GEMMA4_VISION = GemmaVision(
    _tower_images,
    Gemma4Tower,
    ("vision_tower", "embed_vision"),
    ("vision_tower.patch_embedder.position_embedding_table",),
)
UNIFIED_VISION = GemmaVision(
    _unified_images,
    UnifiedEmbedder,
    ("vision_embedder", "embed_vision"),
    ("vision_embedder.pos_embedding", "embed_vision.pos_embedding"),
)
