"""SmolVLM and other Idefics3 checkpoints: SigLIP over tiles, a pixel shuffle, and a Llama decoder."""

import copy
import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.interface import AttentionSpec, PagedKV
from spanwise.layers.attention import Attention
from spanwise.layers.convolution import PatchConv
from spanwise.layers.linear import Projection, activation_of
from spanwise.layers.mlp import Mlp
from spanwise.layers.norm import LayerNorm
from spanwise.layers.weights import Weights
from spanwise.models.text.llama import Llama, LlamaConfig
from spanwise.models.vision.tower import MAX_TILES_A_SIDE, Grid, SquareTiles, Stages, Tower, patches_of, scratch_kv
from spanwise.utils import checks

if TYPE_CHECKING:
    from PIL.Image import Image

BORDER, WHOLE = "<fake_token_around_image>", "<global-img>"


class SiglipConfig:
    def __init__(self, config: dict[str, Any]) -> None:
        vision = config.get("vision_config") or {}
        size = functools.partial(checks.size, vision)
        self.width, self.inner, self.layers = (
            size("hidden_size", 1152),
            size("intermediate_size", 3072),
            size("num_hidden_layers", 12),
        )
        self.side, self.patch, heads = size("image_size", 224), size("patch_size", 32), size("num_attention_heads", 16)
        self.heads = AttentionSpec(heads, heads, self.width // heads, (self.width // heads) ** -0.5)
        self.epsilon, self.activation = (
            vision.get("layer_norm_eps", 1e-6),
            activation_of(vision, "hidden_act", "gelu_pytorch_tanh"),
        )
        self.grid, self.shuffle = self.side // self.patch, checks.size(config, "scale_factor", 2)


class TiledImages(SquareTiles):
    placeholder = "<image>"

    def __init__(self, config: dict[str, Any]) -> None:
        siglip, saved = SiglipConfig(config), config["preprocessor_config"]
        self.side, self.rows_per_tile = siglip.side, (siglip.grid // siglip.shuffle) ** 2
        self._longest = (saved.get("size") or {}).get("longest_edge", 4 * self.side)
        self._splits, self._resample = saved.get("do_image_splitting", True), saved.get("resample", 1)  # 1 is Lanczos

    def configured(self, options: Mapping[str, Any]) -> "TiledImages":
        for name in options:
            checks.choice("mm_processor_kwargs", name, ("size", "do_image_splitting"))
        other, size = copy.copy(self), options.get("size", {"longest_edge": self._longest})
        longest = size.get("longest_edge") if isinstance(size, Mapping) else None
        other._longest = checks.integer("size's longest_edge", longest, 1, MAX_TILES_A_SIDE * self.side)
        other._splits = checks.choice(
            "do_image_splitting", options.get("do_image_splitting", self._splits), (True, False)
        )
        return other

    def grid(self, width: int, height: int) -> Grid:
        columns, rows = self._tiles(*self._scaled(width, height))
        return (rows, columns) if self._splits and rows * columns > 1 else (0, 0)

    def tiles(self, image: "Image") -> list["Image"]:
        (rows, columns), side = self.grid(*image.size), self.side
        image = image.resize(self._scaled(*image.size), self._resample)
        if rows:
            image = image.resize((columns * side, rows * side), self._resample)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        return [
            *(image.crop((x, y, x + side, y + side)) for x, y in corners),
            image.resize((side, side), self._resample),
        ]

    def layout(self, grid: Grid) -> list[str]:
        rows, columns = grid
        tiles = [
            "\n" * bool(row and not column) + f"{BORDER}<row_{row + 1}_col_{column + 1}>"
            for row in range(rows)
            for column in range(columns)
        ]
        return [*tiles, "\n\n" * bool(rows) + BORDER + WHOLE, BORDER]

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        """The longer side becomes the longest allowed, even if that enlarges it, and the other is even."""
        shorter = int(self._longest / (width / height) if width >= height else self._longest * (width / height))
        shorter = max(1, shorter + shorter % 2)
        return (self._longest, shorter) if width >= height else (shorter, self._longest)

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        along = math.ceil(max(width, height) / self.side)
        shorter = along * self.side / (width / height) if width >= height else along * self.side * (width / height)
        across = max(1, math.ceil(int(shorter) / self.side))
        return (along, across) if width >= height else (across, along)


class SiglipLayer:
    def __init__(self, config: SiglipConfig, weights: Weights) -> None:
        width, names = config.width, ("q_proj", "k_proj", "v_proj", "out_proj")
        self.attention_norm = LayerNorm(weights.under("layer_norm1"), width, config.epsilon)
        self.attention = Attention(weights.under("self_attn"), names, width, config.heads, bias=True)
        self.mlp_norm = LayerNorm(weights.under("layer_norm2"), width, config.epsilon)
        self.mlp = Mlp(weights.under("mlp"), ("fc1", "fc2"), width, config.inner, config.activation, bias=True)

    def __call__(self, x: Buffer, kv: PagedKV) -> Buffer:
        x = self.attention(self.attention_norm(x), None, kv, residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


class Siglip(Tower):
    def __init__(self, config: dict[str, Any], weights: Weights, text_width: int) -> None:
        self._config = siglip = SiglipConfig(config)
        self._kernels, self._registry = weights.kernels, weights.registry
        vision, width, saved = weights.under("vision_model"), siglip.width, config["preprocessor_config"]
        self._statistics = saved.get("image_mean", 0.5), saved.get("image_std", 0.5)
        self.patches = PatchConv(vision.under("embeddings.patch_embedding"), width, 3, siglip.patch, siglip.patch)
        self.positions = vision.buffer("embeddings.position_embedding.weight", siglip.grid**2, width)
        self.layers = [SiglipLayer(siglip, vision.under(f"encoder.layers.{at}")) for at in range(siglip.layers)]
        self.norm = LayerNorm(vision.under("post_layernorm"), width, siglip.epsilon)
        self.projection = Projection(
            weights, width * siglip.shuffle**2, {"connector.modality_projection.proj": text_width}
        )

    def encode(self, inputs: Mapping[str, Array]) -> Stages:
        config, kernels = self._config, self._kernels
        patches = kernels.upload(patches_of(inputs["pixels"], config.patch, *self._statistics))
        x = self.patches(patches, residual=self.positions)
        kv = scratch_kv(len(x), config.heads, kernels, self._registry)
        for layer in self.layers:
            x = layer(x, kv)
            yield
        cells, shuffle = config.grid // config.shuffle, config.shuffle
        grouped = kernels.download(self.norm(x)).reshape(cells, shuffle, cells, shuffle, -1).swapaxes(1, 2)
        return self.projection(kernels.upload(grouped.reshape(cells**2, -1)))


class SmolVlm(Llama):
    bodies = ("model.text_model",)

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        super().__init__(config, weights)
        self.images = TiledImages(config)
        tower = functools.partial(Siglip, config, text_width=self.shape(config).hidden_size)
        self.add_tower(config, weights.under("model"), tower, "vision_model", "connector")

    @classmethod
    def settings(cls, config: dict[str, Any]) -> LlamaConfig:
        SiglipConfig(config)
        text = config.get("text_config") or {}
        checks.choice("text_config's model_type", text.get("model_type", "llama"), ["llama"])
        return LlamaConfig(text | {"tie_word_embeddings": config.get("tie_word_embeddings")})
