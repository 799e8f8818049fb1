"""Prithvi-EO-2.0 fine-tuned for segmentation: a vision transformer over satellite bands, under UperNet."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from spanwise.config import ModelShape
from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.core.span import Tile
from spanwise.core.step import Tap
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.interface import AttentionSpec, Kernels, PagedKV
from spanwise.layers.attention import Attention, cache_spec
from spanwise.layers.context import ForwardContext
from spanwise.layers.convolution import PatchConv
from spanwise.layers.mlp import Mlp
from spanwise.layers.norm import LayerNorm
from spanwise.layers.weights import Weights
from spanwise.models.model import Model, Segmenter
from spanwise.models.vision.tower import Stages, TensorTower
from spanwise.models.vision.upernet import UperNet
from spanwise.utils import checks

PATCH, EPSILON = 16, 1e-5
SIDE_UNIT = 2 * PATCH  # the coarsest level halves the grid of patches
DEFAULT_SIDE, LONGEST_SIDE = 1024, 2048
BACKBONES = ("prithvi_eo_v2_300_tl", "prithvi_eo_v2_300")
NECKS = ("SelectIndices", "ReshapeTokensToImage", "LearnedInterpolateToPyramidal")
SETTLED = {"backbone_num_frames": 1, "backbone_mlp_ratio": 4, "rescale": True, "head_channel_list": []}

# The statistics of Sen1Floods11, which the flood model was tuned on.
MEANS = (0.1412956, 0.13795798, 0.12353792, 0.30902815, 0.2044958, 0.11912015)
DEVIATIONS = (0.07406382, 0.07370365, 0.08692279, 0.11798815, 0.09772074, 0.07659938)


class PrithviConfig:
    """Reads both of terratorch's layouts."""

    def __init__(self, config: dict[str, Any]) -> None:
        saved = config.get("pretrained_cfg") or {}
        args = saved.get("model_args") or saved.get("model", {}).get("init_args", {}).get("model_args") or {}
        self.located = checks.choice("backbone", args.get("backbone"), BACKBONES) == BACKBONES[0]
        checks.choice("decoder", args.get("decoder"), ["UperNetDecoder"])
        for name, value in SETTLED.items():
            if args.get(name) not in (None, value):
                raise unsupported(name, f"use a checkpoint in which it is {value}")
        self.width, depth = checks.size(args, "backbone_embed_dim", 1024), checks.size(args, "backbone_depth", 24)
        heads, self.grid = (
            checks.size(args, "backbone_num_heads", 16),
            checks.size(args, "backbone_img_size", 224) // PATCH,
        )
        self.bands = len(args.get("backbone_bands") or MEANS)
        self.channels, self.classes = checks.size(args, "decoder_channels", 256), checks.size(args, "num_classes")
        necks = {checks.choice("necks", neck.get("name"), NECKS): neck for neck in args.get("necks") or ()}
        blocks = necks.get("SelectIndices", {}).get("indices") or ()
        if len(blocks) != 4:
            raise checks.invalid("necks", "a SelectIndices of four blocks", blocks)
        self.taps = tuple(
            Tap("residual", checks.integer("indices", at, -depth, depth - 1) % depth + 1) for at in blocks
        )
        self.heads = AttentionSpec(heads, heads, self.width // heads, (self.width // heads) ** -0.5)
        most, default = (1 + (side // PATCH) ** 2 for side in (LONGEST_SIDE, DEFAULT_SIDE))
        self.shape = ModelShape(1, self.width, (cache_spec(self.heads),) * depth, most, False, default)

        data = (saved.get("data") or {}).get("init_args") or {}
        self.means, self.deviations = data.get("means") or MEANS, data.get("stds") or DEVIATIONS
        resizes = [
            step["init_args"] for step in data.get("test_transform") or () if step["class_path"].endswith(".Resize")
        ]
        self.resize = (resizes[0]["height"], resizes[0]["width"]) if resizes else None
        """The size that a scene's tiles are scaled to, if the checkpoint asks for one."""


class PrithviLayer:
    def __init__(self, config: PrithviConfig, weights: Weights) -> None:
        width = config.width
        self.attention_norm = LayerNorm(weights.under("norm1"), width, EPSILON)
        self.attention = Attention(weights.under("attn"), ("qkv", "proj"), width, config.heads, bias=True)
        self.mlp_norm = LayerNorm(weights.under("norm2"), width, EPSILON)
        self.mlp = Mlp(weights.under("mlp"), ("fc1", "fc2"), width, 4 * width, "gelu", bias=True)

    def __call__(self, x: Buffer, kv: PagedKV) -> Buffer:
        x = self.attention(self.attention_norm(x), None, kv, residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


class PatchEmbedding(TensorTower):
    """From a tile's bands to a class row and a row for each patch, with its position and its place on Earth."""

    def __init__(self, config: PrithviConfig, encoder: Weights) -> None:
        self.config, self._kernels, width = config, encoder.kernels, config.width
        self.patches = PatchConv(encoder.under("patch_embed.proj"), width, config.bands, 1, PATCH, PATCH)
        self.class_row = encoder.derived_buffer(lambda: encoder.floats("cls_token", 1, 1, width)[0])
        scale = "location_embed_enc.scale"
        self.location_scale = encoder.derived(lambda: float(encoder.floats(scale, 1)[0])) if config.located else None
        self.positions = self._kernels.as_tensor(self._kernels.upload(_position_table(width, config.grid)))

    def measure(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        bands, names = self.config.bands, ["pixel_values", *["location_coords"] * self.config.located]
        for name in shapes:
            checks.choice("A tensor's name", name, names)
        if (pixels := shapes.get("pixel_values")) is None:
            raise InvalidInputError(f"pixel_values is missing: send it as [{bands}, height, width].", "pixel_values")
        if pixels[:-2] not in ((bands,), (1, bands)) or 0 in pixels:
            raise checks.invalid("pixel_values", f"of shape [{bands}, height, width], with {bands} bands", list(pixels))
        if shapes.get("location_coords", (2,)) not in ((2,), (1, 2)):
            raise checks.invalid("location_coords", "of shape [1, 2]", list(shapes["location_coords"]))
        rows, columns = _grid(pixels)
        return 1 + rows * columns

    def encode(self, inputs: Mapping[str, Array]) -> Stages:
        pixels, kernels = inputs["pixel_values"], self._kernels
        (rows, columns), margins = _grid(pixels.shape), [_margins(side) for side in pixels.shape[-2:]]
        padded = np.pad(pixels.reshape(pixels.shape[-3:]), [(0, 0), *margins], mode="reflect")
        patches = padded.reshape(-1, rows, PATCH, columns, PATCH).transpose(1, 3, 0, 2, 4).reshape(rows * columns, -1)
        resized = functional.interpolate(self.positions, (rows, columns), mode="bicubic", align_corners=True)
        added = resized[0].flatten(1).T
        if self.location_scale is not None and "location_coords" in inputs:
            place = _waves(self.config.width // 2, inputs["location_coords"].ravel()).flatten()
            added = added + self.location_scale.value * place.to(added.device)
        yield
        return kernels.concat([self.class_row, self.patches(kernels.upload(patches), residual=kernels.upload(added))])


class Prithvi(Model):
    reads_text = False

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        self.config = prithvi = PrithviConfig(config)
        root = weights.holding("encoder.cls_token", "model", "")
        encoder = root.under("encoder")
        self.tower = PatchEmbedding(prithvi, encoder)
        self.layers = [PrithviLayer(prithvi, encoder.under(f"blocks.{at}")) for at in range(prithvi.shape.num_layers)]
        self.norm = LayerNorm(encoder.under("norm"), prithvi.width, EPSILON)
        decoder = UperNet(root, prithvi.width, prithvi.channels, prithvi.classes)
        self.segmenter = Segmenter(prithvi.taps, functools.partial(_segment, decoder, weights.kernels))

    @classmethod
    def shape(cls, config: dict[str, Any]) -> ModelShape:
        return PrithviConfig(config).shape

    def forward(self, context: ForwardContext) -> Buffer:
        x = context.embeddings
        for index, layer in enumerate(self.layers):
            x = layer(context.tap("residual", index, x), context.kv(index))
        return self.norm(context.before_norm(x))


def _segment(decoder: UperNet, kernels: Kernels[Any], tile: Tile, states: list[Buffer]) -> Array:
    *_, height, width = shape = tile.inputs()["pixel_values"].shape
    rows, columns = _grid(shape)
    logits = decoder([kernels.as_tensor(layer)[1:].unflatten(0, (rows, columns)) for layer in states])
    full = functional.interpolate(
        logits.permute(2, 0, 1)[None].contiguous(), (rows * PATCH, columns * PATCH), mode="bilinear"
    )
    return full.narrow(2, _margins(height)[0], height).narrow(3, _margins(width)[0], width).contiguous().cpu().numpy()


def _margins(side: int) -> tuple[int, int]:
    missing = -side % SIDE_UNIT
    return missing // 2, missing - missing // 2


def _grid(shape: tuple[int, ...]) -> tuple[int, int]:
    rows, columns = ((side + sum(_margins(side))) // PATCH for side in shape[-2:])
    return rows, columns


def _waves(width: int, places: Any) -> Tensor:
    """For each place, `width / 2` sines and then as many cosines."""
    angles = np.outer(places, 10000.0 ** -(np.arange(width // 2) / (width // 2)))
    return torch.from_numpy(np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32))


def _position_table(width: int, grid: int) -> Tensor:
    """`[1, width, grid, grid]`: three eighths tell the column, three the row, and the rest the one frame."""
    line, frame = _waves(width // 16 * 6, np.arange(grid)), _waves(width // 16 * 4, [0])
    parts = [part.expand(grid, grid, -1) for part in (line[None], line[:, None], frame[None])]
    return torch.cat(parts, dim=2).permute(2, 0, 1)[None].contiguous()
