"""Gemma 3's images: SigLIP over the whole image and any crops of it, averaged down to a fixed number of positions."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from spanwise.kernels.dtypes import Array
from spanwise.layers.linear import Projection
from spanwise.layers.norm import RmsNorm
from spanwise.layers.weights import Weights
from spanwise.models.renaming import renamed, transposed
from spanwise.models.vision.siglip import Siglip, SiglipConfig
from spanwise.models.vision.tower import BILINEAR, SCALING, Grid, ImageFormat, SquareTiles, Stages, Tower, filter_of
from spanwise.utils import checks
from spanwise.utils.config_fields import require, section

if TYPE_CHECKING:
    from PIL.Image import Image

OPEN, CLOSE = "\n\n<start_of_image>", "<end_of_image>\n\n"
PAN_AND_SCAN = {
    **{"do_pan_and_scan": False, "pan_and_scan_min_crop_size": 256},
    **{"pan_and_scan_max_num_crops": 4, "pan_and_scan_min_ratio_to_activate": 1.2},
}
MAX_CROPS = 16  # also the smallest side of a crop, so that none is empty
PROJECTION = "mm_input_projection_weight"
ENCODERS = ("vision_tower.vision_model", "vision_tower", "model.vision_tower.vision_model", "model.vision_tower")


class GemmaVision(NamedTuple):
    """What a Gemma family needs in order to take images."""

    images: Callable[[dict[str, Any]], ImageFormat]
    """Makes the image format from the config, which it checks."""
    tower: Callable[[dict[str, Any], int, Weights], Tower]
    """Makes the tower from the config, the text model's hidden size and the weights."""
    modules: tuple[str, ...]
    """The checkpoint's modules that belong to the tower."""
    markers: tuple[str, ...]
    """Tensors of which a checkpoint with the tower has one, with or without the prefix "model."."""


class PannedImages(SquareTiles):
    """One tile of the whole image. With pan and scan, a long image is then shown again, as a row or column of crops."""

    placeholder, options = "<start_of_image>", tuple(PAN_AND_SCAN)

    def __init__(self, config: dict[str, Any]) -> None:
        siglip, saved = SiglipConfig(section(config, "vision_config")), section(config, "preprocessor_config")
        require(saved, SCALING | {"do_resize": True, "do_normalize": True}, "use the published processor's settings")
        self.side, self.rows_per_tile = siglip.side, _cells(config, siglip) ** 2
        self.max_bidirectional_rows = self.rows_per_tile
        self._resample, self._settings = filter_of(saved, BILINEAR), dict[str, Any](PAN_AND_SCAN)
        self._apply({name: saved[name] for name in PAN_AND_SCAN if saved.get(name) is not None})

    def grid(self, width: int, height: int) -> Grid:
        longer, shorter = max(width, height), min(width, height)
        if not self._pans or longer / shorter < self._min_ratio:
            return 0, 0
        count = min(math.floor(longer / shorter + 0.5), longer // self._min_side)
        count = min(max(2, count), self._max_crops)
        if min(math.ceil(longer / count), shorter) < self._min_side:
            return 0, 0
        return (1, count) if width >= height else (count, 1)

    def given_grids(self, fields: Mapping[str, Any], rows: int) -> list[Grid]:
        """With no grid, each tile is an image."""
        return super().given_grids(fields, rows) * (1 if "grid" in fields else max(1, rows // self.rows_per_tile))

    def tiles(self, image: "Image") -> list["Image"]:
        (rows, columns), (width, height), parts = self.grid(*image.size), image.size, [image]
        if rows:
            across, down = math.ceil(width / columns), math.ceil(height / rows)
            corners = [(column * across, row * down) for row in range(rows) for column in range(columns)]
            parts += [image.crop((x, y, min(x + across, width), min(y + down, height))) for x, y in corners]
        return [part.resize((self.side, self.side), self._resample) for part in parts]

    def layout(self, grid: Grid) -> list[str]:
        if not (crops := grid[0] * grid[1]):
            return [OPEN, CLOSE]
        # The model was trained on these words.
        opening = [
            f"Here is the original image {OPEN}",
            f"{CLOSE} and here are some crops to help you see better {OPEN}",
        ]
        return [*opening, *[f"{CLOSE} {OPEN}"] * (crops - 1), CLOSE]

    def _apply(self, options: Mapping[str, Any]) -> None:
        self._settings = settings = {**self._settings, **options}
        pans, side, crops, ratio = PAN_AND_SCAN
        self._pans = checks.choice(pans, settings[pans], (True, False))
        self._min_side = checks.integer(side, settings[side], MAX_CROPS)
        self._max_crops = checks.integer(crops, settings[crops], 1, MAX_CROPS)
        self._min_ratio = checks.number(ratio, settings[ratio], 0, 1e30)


class PooledSiglip(Tower):
    """Gemma 3's tower: SigLIP, average pooling, a norm and a projection to the text model's width."""

    def __init__(self, config: dict[str, Any], text_width: int, weights: Weights) -> None:
        siglip = SiglipConfig(section(config, "vision_config"))
        self._kernels, self._grid, self._cells = weights.kernels, siglip.grid, _cells(config, siglip)
        encoder = weights.holding("post_layernorm.weight", *ENCODERS)
        self.encoder = Siglip(siglip, encoder, section(config, "preprocessor_config"))
        projector = weights.holding(PROJECTION, "multi_modal_projector", "model.multi_modal_projector")
        self.norm = RmsNorm(projector.under("mm_soft_emb_norm"), siglip.width, siglip.epsilon, offset=1)
        projector_matrix = transposed(renamed(projector, {"projection.weight": PROJECTION}))
        self.projection = Projection(projector_matrix, siglip.width, {"projection": text_width})

    def encode(self, inputs: Mapping[str, Array]) -> Stages:
        x = self._kernels.download((yield from self.encoder.encode(inputs["pixels"])))
        return self.projection(self.norm(self._kernels.upload(pooled(x, self._grid, self._grid // self._cells))))


def pooled(x: Array, across: int, size: int) -> Array:
    """The means of squares of `size` patches a side. `x` is `[patches, width]`, of an image `across` patches wide."""
    means: Array = x.reshape(-1, size, across // size, size, x.shape[1]).mean(axis=(1, 3))
    return means.reshape(-1, x.shape[1])


def _cells(config: dict[str, Any], siglip: SiglipConfig) -> int:
    """The positions along a tile's side, after pooling."""
    rows = checks.size(config, "mm_tokens_per_image", 256)
    if (cells := math.isqrt(rows)) ** 2 != rows or siglip.grid % cells:
        raise checks.invalid("mm_tokens_per_image", f"the square of a divisor of {siglip.grid}", rows)
    return cells


GEMMA3_VISION = GemmaVision(
    PannedImages, PooledSiglip, ("vision_tower", "multi_modal_projector"), (f"multi_modal_projector.{PROJECTION}",)
)
