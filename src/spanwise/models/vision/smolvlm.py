"""SmolVLM and other Idefics3 checkpoints: SigLIP over tiles, a pixel shuffle, and a Llama decoder."""

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from spanwise.kernels.dtypes import Array
from spanwise.layers.linear import Projection
from spanwise.layers.weights import Weights
from spanwise.models.text.llama import Llama, LlamaConfig
from spanwise.models.vision.siglip import Siglip, SiglipConfig
from spanwise.models.vision.tower import MAX_TILES_A_SIDE, Grid, SquareTiles, Stages, Tower
from spanwise.utils import checks
from spanwise.utils.config_fields import section

if TYPE_CHECKING:
    from PIL.Image import Image

BORDER, WHOLE = "<fake_token_around_image>", "<global-img>"
IDEFICS3 = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


def siglip_of(config: dict[str, Any]) -> tuple[SiglipConfig, int]:
    """The encoder's config, and the side of the squares of patches that become one position."""
    return SiglipConfig(IDEFICS3 | section(config, "vision_config")), checks.size(config, "scale_factor", 2)


class TiledImages(SquareTiles):
    """Idefics3's image splitting: a grid of tiles, and then one of the whole image."""

    placeholder, options, size_option = "<image>", ("size", "do_image_splitting", "max_image_size"), "size"

    def __init__(self, config: dict[str, Any]) -> None:
        (siglip, shuffle), saved = siglip_of(config), config["preprocessor_config"]
        self.side, self.rows_per_tile = siglip.side, (siglip.grid // shuffle) ** 2
        self._longest = (saved.get("size") or {}).get("longest_edge", 4 * self.side)
        self._splits, self._resample = saved.get("do_image_splitting", True), saved.get("resample", 1)  # 1 is Lanczos

    def _apply(self, options: Mapping[str, Any]) -> None:
        size, splits = options.get("size", {"longest_edge": self._longest}), "do_image_splitting"
        longest = size.get("longest_edge") if isinstance(size, Mapping) else None
        self._longest = checks.integer("size's longest_edge", longest, 1, MAX_TILES_A_SIDE * self.side)
        self._splits = checks.choice(splits, options.get(splits, self._splits), (True, False))
        if (tile := options.get("max_image_size", own := {"longest_edge": self.side})) != own:
            raise checks.refusal(
                "max_image_size",
                f"max_image_size is {checks.shown(tile)}, and this model's tiles are always {own}",
                "leave it out, and lower size to get fewer tiles",
            )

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
        """The columns and rows of tiles that cover an image of this size."""
        along = math.ceil(max(width, height) / self.side)
        shorter = along * self.side / (width / height) if width >= height else along * self.side * (width / height)
        across = max(1, math.ceil(int(shorter) / self.side))
        return (along, across) if width >= height else (across, along)


class ShuffledSiglip(Tower):
    """SmolVLM's tower: SigLIP, a pixel shuffle, and a projection to the text model's width."""

    def __init__(self, config: dict[str, Any], weights: Weights, text_width: int) -> None:
        siglip, self._shuffle = siglip_of(config)
        self._kernels, self._cells = weights.kernels, siglip.grid // self._shuffle
        self.encoder = Siglip(siglip, weights.under("vision_model"), config["preprocessor_config"])
        outputs = {"connector.modality_projection.proj": text_width}
        self.projection = Projection(weights, siglip.width * self._shuffle**2, outputs)

    def encode(self, inputs: Mapping[str, Array]) -> Stages:
        cells, shuffle, kernels = self._cells, self._shuffle, self._kernels
        x = yield from self.encoder.encode(inputs["pixels"])
        grouped = kernels.download(x).reshape(cells, shuffle, cells, shuffle, -1).swapaxes(1, 2)
        return self.projection(kernels.upload(grouped.reshape(cells**2, -1)))


class SmolVlm(Llama):
    bodies = ("model.text_model",)

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        super().__init__(config, weights)
        self.images = TiledImages(config)
        tower = functools.partial(ShuffledSiglip, config, text_width=self.shape(config).hidden_size)
        self.add_tower(config, weights.under("model"), tower, "vision_model", "connector")

    @classmethod
    def settings(cls, config: dict[str, Any]) -> LlamaConfig:
        siglip_of(config)  # checks it
        text = config.get("text_config") or {}
        checks.choice("text_config's model_type", text.get("model_type", "llama"), ["llama"])
        return LlamaConfig(text | {"tie_word_embeddings": config.get("tie_word_embeddings")})
