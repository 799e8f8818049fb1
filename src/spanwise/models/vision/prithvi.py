"""Prithvi-EO-2.0: a vision transformer over satellite bands and dates, bare or under a segmentation decoder."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from spanwise.config import ModelShape
from spanwise.core.errors import InvalidInputError
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.interface import PagedKV
from spanwise.layers.attention import Attention
from spanwise.layers.context import ForwardContext
from spanwise.layers.convolution import PatchConv
from spanwise.layers.derived import Derived
from spanwise.layers.mlp import Mlp
from spanwise.layers.norm import LayerNorm
from spanwise.layers.weights import Weights
from spanwise.models.model import Model, Segmenter
from spanwise.models.vision.prithvi_config import PrithviConfig
from spanwise.models.vision.prithvi_decoder import PrithviDecoder
from spanwise.models.vision.tower import Stages, TensorTower
from spanwise.utils import checks

EPSILON = 1e-5
LOCATION, TIME = "location_coords", "temporal_coords"


class PrithviLayer:
    def __init__(self, config: PrithviConfig, weights: Weights) -> None:
        width = config.width
        self.attention_norm = LayerNorm(weights.under("norm1"), width, EPSILON)
        self.attention = Attention(weights.under("attn"), ("qkv", "proj"), width, config.heads, bias=True)
        self.mlp_norm = LayerNorm(weights.under("norm2"), width, EPSILON)
        self.mlp = Mlp(weights.under("mlp"), ("fc1", "fc2"), width, config.mlp_width, "gelu", bias=True)

    def __call__(self, x: Buffer, kv: PagedKV) -> Buffer:
        x = self.attention(self.attention_norm(x), None, kv, residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


class PatchEmbedding(TensorTower):
    """From a tile's bands to a class row and a row for each patch of each date, with its position, time and place."""

    def __init__(self, config: PrithviConfig, encoder: Weights) -> None:
        self.config, self._kernels, width = config, encoder.kernels, config.width
        self.patches = PatchConv(encoder.under("patch_embed.proj"), width, config.bands, 1, config.patch, config.patch)
        self.class_row = encoder.derived_buffer(lambda: encoder.floats("cls_token", 1, 1, width)[0])
        encoders = {TIME: ("temporal_embed_enc", config.dated), LOCATION: ("location_embed_enc", config.located)}
        self.scales = {name: _scale(encoder.under(module)) for name, (module, used) in encoders.items() if used}
        self.positions = self._kernels.as_tensor(self._kernels.upload(_position_table(width, config.grid)))

    def measure(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        config = self.config
        coordinates = [name for name in (LOCATION, TIME) if name in self.scales or name in config.declared_inputs]
        taken = ["pixel_values", *coordinates]
        if unknown := [name for name in shapes if name not in taken]:
            problem = f"This model takes no tensor named {checks.shown(unknown[0])}"
            raise checks.refusal("multi_modal_data", problem, f"send only {', '.join(taken)}")
        if (pixels := shapes.get("pixel_values")) is None:
            raise InvalidInputError(f"pixel_values is missing: send it as {self._pixel_shape()}.", "pixel_values")
        dates = self._dates_in(pixels)
        if shapes.get(LOCATION, (2,)) not in ((2,), (1, 2)):
            raise checks.invalid(LOCATION, "of shape [1, 2]", list(shapes[LOCATION]))
        if shapes.get(TIME, (dates, 2)) not in ((dates, 2), (1, dates, 2)):
            raise checks.invalid(TIME, f"of shape [{dates}, 2], a year and a day for each date", list(shapes[TIME]))
        return config.positions(dates, *pixels[-2:])

    def encode(self, inputs: Mapping[str, Array]) -> Stages:
        config, kernels, pixels = self.config, self._kernels, inputs["pixel_values"]
        sides, patch, dates = pixels.shape[-2:], config.patch, self._dates_in(pixels.shape)
        rows, columns = map(config.patches_along, sides)
        padded = np.pad(pixels.reshape(-1, *sides), [(0, 0), *map(config.margins, sides)], mode="reflect")
        patches = padded.reshape(config.bands, dates, rows, patch, columns, patch).transpose(1, 2, 4, 0, 3, 5)

        added = torch.stack([self._position_rows(date, rows, columns) for date in range(dates)])
        for name, scale in self.scales.items():
            if name in inputs:  # two numbers for each date, or for all of them
                encoded = _sincos(config.width // 2, inputs[name].ravel()).view(-1, 1, config.width)
                added = added + scale.value * encoded.to(added.device)
        yield
        flat = kernels.upload(patches.reshape(dates * rows * columns, -1))
        return kernels.concat([self.class_row, self.patches(flat, residual=kernels.upload(added.flatten(0, 1)))])

    def _position_rows(self, date: int, rows: int, columns: int) -> Tensor:
        """`[rows × columns, width]`: the table for the date with this index, resized to a tile's grid."""
        grid, by_date = self.config.grid, _sincos(self.config.width // 4, [date]).to(self.positions.device)
        table = torch.cat([self.positions, by_date[..., None, None].expand(-1, -1, grid, grid)], dim=1)
        return functional.interpolate(table, (rows, columns), mode="bicubic", align_corners=True)[0].flatten(1).T

    def _dates_in(self, shape: tuple[int, ...]) -> int:
        """Checks the shape of `pixel_values`, and gives its number of dates.

        It may have a leading 1, and needs no axis for a single date.
        """
        bands, wanted, leading = self.config.bands, self.config.dates, shape[:-2]
        dates = 1 if leading in ((bands,), (1, bands)) else 0
        if leading[:-1] in ((bands,), (1, bands)):
            dates = dates or leading[-1]
        if 0 in shape or not dates or wanted not in (None, dates):
            counts = f"{bands} bands" + (f" and {wanted} date{'s' * (wanted > 1)}" if wanted else "")
            raise checks.invalid("pixel_values", f"of shape {self._pixel_shape()}, with {counts}", list(shape))
        return dates

    def _pixel_shape(self) -> str:
        bands, dates = self.config.bands, self.config.dates
        return f"[{bands}, height, width]" if dates == 1 else f"[{bands}, {dates or 'dates'}, height, width]"


class Prithvi(Model):
    reads_text = False

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        self.config = prithvi = PrithviConfig(config)
        # The bare backbone's file also has the decoder that it was pretrained with, which is not read.
        root = weights.holding("encoder.cls_token", "model", "")
        encoder = weights if weights.has("cls_token") else root.under("encoder")
        self.tower = PatchEmbedding(prithvi, encoder)
        self.layers = [PrithviLayer(prithvi, encoder.under(f"blocks.{at}")) for at in range(prithvi.depth)]
        self.norm = LayerNorm(encoder.under("norm"), prithvi.width, EPSILON)
        if prithvi.decoder is not None:
            logits = math.ceil(prithvi.classes * prithvi.patch**2 / (prithvi.dates or 1))
            self.segmenter = Segmenter(prithvi.decoder.taps, PrithviDecoder(prithvi, prithvi.decoder, root), logits)

    @classmethod
    def shape(cls, config: dict[str, Any]) -> ModelShape:
        return PrithviConfig(config).shape

    def forward(self, context: ForwardContext) -> Buffer:
        x = context.embeddings
        for index, layer in enumerate(self.layers):
            x = layer(context.tap("residual", index, x), context.kv(index))
        return self.norm(context.before_norm(x))


def _scale(weights: Weights) -> Derived[float]:
    """The learned weight of a time or location embedding."""
    return weights.derived(lambda: float(weights.floats("scale", 1)[0]))


def _sincos(width: int, positions: Any) -> Tensor:
    """`[len(positions), width]`: sinusoidal embeddings, with the sines first and then the cosines."""
    angles = np.outer(positions, 10000.0 ** -(np.arange(width // 2) / (width // 2)))
    return torch.from_numpy(np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32))


def _position_table(width: int, grid: int) -> Tensor:
    """`[1, 3/4 width, grid, grid]`: half of it encodes the column, and half the row. The date has the last quarter."""
    line = _sincos(width // 8 * 3, np.arange(grid))
    parts = [part.expand(grid, grid, -1) for part in (line[None], line[:, None])]
    return torch.cat(parts, dim=2).permute(2, 0, 1)[None].contiguous()
