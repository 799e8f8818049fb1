"""The vision tower of GLM-4V and CogAgent (EVA2-CLIP), and how they lay out an image."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from spanwise.kernels.dtypes import Array
from spanwise.kernels.interface import AttentionSpec
from spanwise.layers.attention import Attention
from spanwise.layers.convolution import PatchConv
from spanwise.layers.linear import Projection, activation_of
from spanwise.layers.mlp import Mlp
from spanwise.layers.norm import LayerNorm
from spanwise.layers.weights import Weights
from spanwise.models.vision.tower import BICUBIC, Grid, SquareTiles, Stages, Tower, patches_of, scratch_kv
from spanwise.utils import checks

if TYPE_CHECKING:
    from PIL.Image import Image

MEANS, DEVIATIONS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class EvaConfig:
    def __init__(self, config: dict[str, Any]) -> None:
        vision = config["vision_config"]
        size = functools.partial(checks.size, vision)
        self.width, self.inner, self.layers = size("hidden_size"), size("intermediate_size"), size("num_hidden_layers")
        self.side, self.patch, heads = size("image_size"), size("patch_size"), size("num_heads")
        self.heads = AttentionSpec(heads, heads, self.width // heads, (self.width // heads) ** -0.5)
        self.epsilon, self.activation = vision.get("layer_norm_eps", 1e-6), activation_of(vision, "hidden_act", "gelu")
        self.grid, self.divisor = self.side // self.patch, vision.get("scaling_factor", 1)


class StretchedImage(SquareTiles):
    """An image is stretched to one square tile, whose rows replace all three tokens of the placeholder."""

    placeholder, max_images = "<|begin_of_image|><|endoftext|><|end_of_image|>", 1
    options = ("image_positions",)

    def __init__(self, config: dict[str, Any]) -> None:
        eva = EvaConfig(config)
        self.side, self.rows_per_tile = eva.side, (eva.grid // 2) ** 2 + 2
        self._shares_position = True  # the publishers give all patches one position

    def _apply(self, options: Mapping[str, Any]) -> None:
        for name, value in options.items():
            self._shares_position = checks.choice(name, value, ("shared", "consecutive")) == "shared"

    def grid(self, width: int, height: int) -> Grid:
        return 0, 0

    def tiles(self, image: "Image") -> list["Image"]:
        return [image.resize((self.side, self.side), BICUBIC)]

    def layout(self, grid: Grid) -> list[str]:
        checks.choice("grid", grid, [(0, 0)])
        return ["", ""]

    def offsets(self, grid: Grid) -> Array | None:
        return np.array([0, *[1] * (self.rows_per_tile - 2), 2], np.int32)[:, None] if self._shares_position else None


class EvaLayer:
    def __init__(self, config: EvaConfig, weights: Weights) -> None:
        width = config.width
        self.attention = Attention(weights.under("attention"), ("query_key_value", "dense"), width, config.heads, True)
        self.attention_norm = LayerNorm(weights.under("input_layernorm"), width, config.epsilon)
        self.mlp = Mlp(weights.under("mlp"), ("fc1", "fc2"), width, config.inner, config.activation, bias=True)
        self.mlp_norm = LayerNorm(weights.under("post_attention_layernorm"), width, config.epsilon)


class Eva(Tower):
    STRIP = 384
    """Rows that pass through an MLP between pauses, on a CPU. It also bounds the widest activation."""

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        self._config = eva = EvaConfig(config)
        width, text, inner = eva.width, config["hidden_size"], config["ffn_hidden_size"]
        embedding, adapter = weights.under("patch_embedding"), weights.under("linear_proj")
        self.patches = PatchConv(embedding.under("proj"), width, 3, eva.patch, eva.patch)
        self.class_row = embedding.buffer("cls_embedding", 1, width)
        self.positions = embedding.buffer("position_embedding.weight", 1 + eva.grid**2, width)
        self.layers = [EvaLayer(eva, weights.under(f"transformer.layers.{at}")) for at in range(eva.layers)]
        self.merge = PatchConv(weights.under("conv"), text, width, 2, 2)
        self.projection = Projection(adapter, text, {"linear_proj": text})
        self.norm = LayerNorm(adapter.under("norm1"), text, 1e-5)
        self.mlp = Mlp(adapter, ("gate_proj", "dense_h_to_4h", "dense_4h_to_h"), text, inner, "silu")
        self.begin_of_image = weights.derived(lambda: weights.floats("boi", 1, 1, text)[0])
        self.end_of_image = weights.derived(lambda: weights.floats("eoi", 1, 1, text)[0])
        self._kernels, self._registry = weights.kernels, weights.registry

    def encode(self, inputs: Mapping[str, Array]) -> Stages:
        config, kernels = self._config, self._kernels
        patches = self.patches(kernels.upload(patches_of(inputs["pixels"], config.patch, MEANS, DEVIATIONS)))
        x = kernels.elementwise(kernels.concat([self.class_row, patches]), plus=self.positions)
        kv = scratch_kv(len(x), config.heads, kernels, self._registry)
        strip = len(x) if kernels.on_gpu else self.STRIP
        for layer in self.layers:  # each normalises a branch's output, not its input
            x = layer.attention_norm(layer.attention(x, None, kv), residual=x)
            for rows in (x.rows(start, start + strip) for start in range(0, len(x), strip)):
                yield
                kernels.copy(layer.mlp_norm(layer.mlp(rows), residual=rows), rows)
            yield
        half, adapted = config.grid // 2, [self.begin_of_image.value]
        quads = kernels.download(x)[1:].reshape(half, 2, half, 2, -1).transpose(0, 2, 4, 1, 3).reshape(half**2, -1)
        for start in range(0, len(quads), strip):
            normed = self.norm(self.projection(self.merge(kernels.upload(quads[start : start + strip]))))
            adapted.append(kernels.download(self.mlp(kernels.elementwise(normed, "gelu"))))
            yield
        return kernels.upload(np.concatenate([*adapted, self.end_of_image.value]) / np.float32(config.divisor))
