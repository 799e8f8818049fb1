"""The vision tower of Qwen3-VL and Qwen3.5, which takes an image of any shape whole, and how they lay one out."""

import functools
import math
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from spanwise.core.errors import InvalidInputError
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import FLOAT32, Array
from spanwise.kernels.interface import AttentionSpec
from spanwise.layers.convolution import PatchConv
from spanwise.layers.linear import Projection, activation_of
from spanwise.layers.mlp import Mlp
from spanwise.layers.norm import LayerNorm
from spanwise.layers.rotary import Rotary, RotaryConfig
from spanwise.layers.weights import Weights
from spanwise.models.model import ExtraInputs, Model
from spanwise.models.vision.strips import StripAttention, VitLayer, strips
from spanwise.models.vision.tower import (
    BICUBIC,
    LARGE_SIDE,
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
from spanwise.utils.config_fields import require, section

OPENING, CLOSING = "<|vision_start|>", "<|vision_end|>"
PREFIXES = ("model.visual", "visual", "model.language_model.visual")  # Transformers 5.5 saved the last
POSITIONS = "pos_embed.weight"
MLP = ("linear_fc1", "linear_fc2")
EPSILON = 1e-6
MAX_ASPECT_RATIO = 200
MIN_PIXELS, MAX_PIXELS = 1 << 16, 1 << 24  # as published
SIZES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
SIZES |= {name: name for name in SIZES.values()}  # as older files have them
REQUIRED = SCALING | {"do_normalize": True, "do_center_crop": False, "do_pad": False}


class QwenVisionConfig:
    def __init__(self, config: dict[str, Any], text_width: int, has_deepstack: bool) -> None:
        vision = section(config, "vision_config")
        require(vision, {"in_channels": 3, "out_hidden_size": text_width}, "use a tower that fits the text model")
        size = functools.partial(checks.size, vision)
        self.width, self.inner = size("hidden_size", 1152), size("intermediate_size", 4304)
        self.layers, self.patch, self.frames = size("depth", 27), size("patch_size", 16), size("temporal_patch_size", 2)
        self.merge, self.text_width = size("spatial_merge_size", 2), text_width
        self.activation = activation_of(vision, "hidden_act", "gelu_pytorch_tanh")
        dim = self.width // (heads := size("num_heads", 16))
        if self.width % (4 * heads):
            raise checks.invalid("vision_config's hidden_size", f"a multiple of 4 × num_heads ({heads})", self.width)
        self.heads, self.rotary = AttentionSpec(heads, heads, dim, dim**-0.5), RotaryConfig.axial(vision, dim)
        self.table_side = math.isqrt(positions := size("num_position_embeddings", 2304))
        if self.table_side**2 != positions:
            raise checks.invalid("num_position_embeddings", "a square number", positions)
        name = "deepstack_visual_indexes"
        indexes = checks.items(name, vision.get(name, (8, 16, 24)), "layers") if has_deepstack else []
        self.deepstack = [checks.integer(name, index, 0, self.layers - 1) for index in indexes]
        """The layers whose outputs are added to those of the decoder's first layers."""
        if self.deepstack != sorted(set(self.deepstack)):
            raise checks.invalid(name, "in increasing order", indexes)
        self.images = AnyShape(section(config, "preprocessor_config"), self)


class AnyShape(WholeImage):
    """An image keeps its size, within `min_pixels` and `max_pixels`. Each square of merged patches is a position."""

    placeholder = f"{OPENING}<|image_pad|>{CLOSING}"
    options, size_option = ("min_pixels", "max_pixels", "size", "do_resize"), "max_pixels"

    def __init__(self, saved: dict[str, Any], config: QwenVisionConfig) -> None:
        sizes = {"patch_size": config.patch, "temporal_patch_size": config.frames, "merge_size": config.merge}
        require(saved, REQUIRED | sizes, "use the image processor's settings that this tower was published with")
        self.extra_width = len(config.deepstack) * config.text_width
        self.means, self.deviations = (_per_channel(saved, name) for name in ("image_mean", "image_std"))
        self._merge, self.cell, self.resample = config.merge, config.merge * config.patch, filter_of(saved, BICUBIC)
        self._min_pixels, self._max_pixels, self._resizes = MIN_PIXELS, MAX_PIXELS, True
        self._apply(saved)

    @property
    def max_rows(self) -> int:
        return (max(self._min_pixels, self._max_pixels) if self._resizes else LARGE_SIDE**2) // self.cell**2

    def grid(self, width: int, height: int) -> Grid:
        """As Transformers' `smart_resize`, but in positions."""
        side, sides, problem = self.cell, (height, width), f"The image has {width} × {height} pixels"
        if max(sides) > MAX_ASPECT_RATIO * min(sides):
            raise InvalidInputError(f"{problem}: crop or pad it to at most {MAX_ASPECT_RATIO} to 1.", "image")
        rows, columns = (round(own / side) for own in sides)
        if not self._resizes:
            if height % side or width % side:
                raise InvalidInputError(f"{problem}: with do_resize off, send multiples of {side}.", "image")
        elif rows * columns * side**2 > self._max_pixels:
            shrink = math.sqrt(height * width / self._max_pixels)
            rows, columns = (max(1, math.floor(own / shrink / side)) for own in sides)
        elif rows * columns * side**2 < self._min_pixels:
            growth = math.sqrt(self._min_pixels / (height * width))
            rows, columns = (math.ceil(own * growth / side) for own in sides)
        return rows, columns

    def given_grids(self, fields: Mapping[str, Any], rows: int) -> list[Grid]:
        name, merge = "image_grid_thw", self._merge
        expected = "[1, height, width], one for each image"
        given = checks.items(name, fields.get(name), expected)
        triples = [given] if np.isscalar(next(iter(given), 0)) else given
        grids = []
        for triple in triples:
            sizes = [checks.integer(name, size, 1) for size in checks.items(name, triple, expected)]
            if len(sizes) != 3 or sizes[0] != 1 or sizes[1] % merge or sizes[2] % merge:
                raise checks.refusal(
                    name,
                    f"{name} has {checks.shown(sizes)} for an image",
                    f"give [1, height, width] in patches, with both sides multiples of {merge}",
                )
            grids.append((sizes[1] // merge, sizes[2] // merge))
        return grids

    def layout(self, grid: Grid) -> list[str]:
        return [OPENING, CLOSING]

    def offsets(self, grid: Grid) -> Array:
        return np.indices((1, *grid), np.int32).reshape(3, -1).T

    def _apply(self, options: Mapping[str, Any]) -> None:
        """Both of the "edges" in `size` count pixels. `min_pixels` and `max_pixels` overrule them."""
        if not isinstance(size := options.get("size") or {}, Mapping):
            raise checks.invalid("size", 'a dictionary with "shortest_edge" and "longest_edge"', size)
        given = {SIZES[checks.choice("size", name, SIZES)]: value for name, value in size.items() if value is not None}
        given |= {name: value for name, value in options.items() if value is not None}
        self._min_pixels = checks.integer("min_pixels", given.get("min_pixels", self._min_pixels), 1, MAX_PIXELS)
        self._max_pixels = checks.integer("max_pixels", given.get("max_pixels", self._max_pixels), 1)
        self._resizes = checks.choice("do_resize", given.get("do_resize", self._resizes), (True, False))


def _per_channel(saved: dict[str, Any], name: str) -> list[float]:
    given = saved.get(name, 0.5)
    if len(values := given if isinstance(given, list | tuple) else [given] * 3) != 3:
        raise checks.invalid(name, "one number or three", given)
    return [checks.number(name, value, 0, 255, above_low=name == "image_std") for value in values]


class QwenVisionLayer(VitLayer):
    def __init__(self, config: QwenVisionConfig, weights: Weights) -> None:
        super().__init__(weights.kernels, width := config.width, 2 * width * config.inner)
        self.attention_norm, self.mlp_norm = (LayerNorm(weights.under(f"norm{at}"), width, EPSILON) for at in (1, 2))
        self.attention = StripAttention(weights.under("attn"), ("qkv", "proj"), width, config.heads, True)
        self.mlp = Mlp(weights.under("mlp"), MLP, width, config.inner, config.activation, bias=True)


class Merger:
    """Joins each square of patches, and projects it to the decoder's width."""

    def __init__(self, config: QwenVisionConfig, weights: Weights, norms_joined: bool) -> None:
        self._kernels, self._joined = weights.kernels, config.width * config.merge**2
        self._norm_width = self._joined if norms_joined else config.width
        self.norm = LayerNorm(weights.under("norm"), self._norm_width, EPSILON)
        self.up = Projection(weights, self._joined, {MLP[0]: self._joined}, True, "gelu")
        self.down = Projection(weights, self._joined, {MLP[1]: config.text_width}, True, after=self.up)

    def __call__(self, x: Buffer, out: Array) -> Generator[None, None, None]:
        """From `[patches, width]` to `out`, which is `[squares, text width]`."""
        kernels, patches = self._kernels, len(x) // len(out)
        for start, stop in strips(len(out), self._joined * (self._joined + out.shape[1]), kernels):
            normed = self.norm(self._reshaped(x.rows(start * patches, stop * patches), self._norm_width))
            out[start:stop] = kernels.download(self.down(self.up(self._reshaped(normed, self._joined))))
            yield

    def _reshaped(self, x: Buffer, width: int) -> Buffer:
        return x if x.width == width else self._kernels.upload(self._kernels.download(x).reshape(-1, width))


class QwenTower(Tower):
    """Gives `[positions, text width × (1 + deepstack layers)]`: each embedding, and then its deepstack features."""

    def __init__(self, config: QwenVisionConfig, weights: Weights) -> None:
        self._config, self._kernels, self._registry = config, weights.kernels, weights.registry
        width, patch = config.width, config.patch
        self.patches = PatchConv(weights.under("patch_embed.proj"), width, 3, config.frames, patch, patch)
        self.positions = weights.derived(lambda: weights.floats(POSITIONS, config.table_side**2, width))
        self.rotary = Rotary(weights.kernels, config.rotary)
        self.layers = [QwenVisionLayer(config, weights.under(f"blocks.{at}")) for at in range(config.layers)]
        self.merger = Merger(config, weights.under("merger"), norms_joined=False)
        self.deepstack = {
            layer: Merger(config, weights.under(f"deepstack_merger_list.{at}"), norms_joined=True)
            for at, layer in enumerate(config.deepstack)
        }

    def encode(self, inputs: Mapping[str, Array]) -> Stages:
        config, kernels, pixels = self._config, self._kernels, inputs["pixels"]
        merge, (down, across) = config.merge, (side // config.patch for side in pixels.shape[:2])
        # Each patch's row and column. The patches that will be merged are consecutive.
        squares = np.indices((down, across), np.int32).reshape(2, down // merge, merge, across // merge, merge)
        coordinates = squares.swapaxes(2, 3).reshape(2, -1)
        x, queries = (kernels.zeros((down * across, config.width), FLOAT32) for _ in range(2))
        for start, stop in strips(len(x), 3 * config.frames * config.patch**2 * config.width, kernels):
            kernels.copy(self._embed(pixels, *coordinates[:, start:stop]), x.rows(start, stop))
            yield
        heights, widths = map(kernels.upload, coordinates)
        angles, kv = self.rotary(heights, heights, widths), scratch_kv(len(x), config.heads, kernels, self._registry)
        result = np.empty((len(x) // merge**2, config.text_width + config.images.extra_width), FLOAT32)
        embeddings, *features = np.split(result, 1 + len(self.deepstack), axis=1)
        for index, layer in enumerate(self.layers):
            yield from layer(x, angles, kv, queries)
            if index in self.deepstack:
                yield from self.deepstack[index](x, features.pop(0))
        yield from self.merger(x, embeddings)
        return kernels.upload(result)

    def _embed(self, pixels: Array, rows: Array, columns: Array) -> Buffer:
        """The first layer's input for the patches in these coordinates. An image is a video whose frames are equal."""
        config, images, size = self._config, self._config.images, self._config.patch
        down, across = pixels.shape[0] // size, pixels.shape[1] // size
        stacked = pixels.reshape(down, size, across, size, 3)[rows, :, columns].reshape(-1, size, 3)
        patches = patches_of(stacked, size, images.means, images.deviations).reshape(len(rows), 3, 1, -1)
        frames = patches.repeat(config.frames, axis=2).reshape(len(rows), -1)
        positions = sum(
            self.positions.value[row * config.table_side + column] * (row_weight * column_weight)[:, None]
            for row, row_weight in _neighbours(rows, down, config.table_side)
            for column, column_weight in _neighbours(columns, across, config.table_side)
        )
        return self.patches(self._kernels.upload(frames), residual=self._kernels.upload(np.asarray(positions)))


def _neighbours(indices: Array, count: int, side: int) -> list[tuple[Array, Array]]:
    """For linear interpolation from `side` points to `count`, with aligned corners: two sources and their weights."""
    fraction, whole = np.modf(indices.astype(np.float32) * (side - 1) / max(1, count - 1))
    lower = whole.astype(np.int32)
    return [(lower, 1 - fraction), (np.minimum(lower + 1, side - 1), fraction)]


def add_qwen_tower(model: Model, config: dict[str, Any], weights: Weights, vision: QwenVisionConfig) -> None:
    """Makes a decoder take images, unless its checkpoint was stripped of the tower that its config describes."""
    if not model.finds_tower(weights, [f"{prefix}.{POSITIONS}" for prefix in PREFIXES], "visual"):
        return
    model.images = vision.images
    model.add_tower(config, weights.holding(POSITIONS, *PREFIXES), functools.partial(QwenTower, vision), "visual")
    if model.tower and vision.deepstack:
        model.extra_inputs = ExtraInputs(vision.images.extra_width)
