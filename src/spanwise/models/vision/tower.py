"""What a vision model adds to a decoder: a tower, and a way to lay an image out in a prompt."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from spanwise.cache.specs import PAGE, Full
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import FLOAT32, Array
from spanwise.kernels.interface import AttentionSpec, Kernels, PagedKV
from spanwise.layers.attention import scratch_pages
from spanwise.layers.weight_registry import WeightRegistry
from spanwise.utils import checks

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_TILES_A_SIDE = 6  # SmolVLM's vocabulary names no more rows or columns
LARGE_SIDE = 8192  # of the largest square image that is accepted
BILINEAR, BICUBIC, LAST_FILTER = 2, 3, 5  # in Pillow's numbering
SCALING = {"do_rescale": True, "rescale_factor": 1 / 255}
"""What `patches_of` assumes of an image processor's settings."""
NO_IMAGES = "no_images_reason"
"""The field of a config in which a loader says why it found no tower."""

Grid = tuple[int, int]
"""An image's rows and columns, of tiles or of positions as its format has it. All its other sizes follow from these."""

Stages = Generator[None, None, Buffer]
"""A tower's work on one tile, which returns its embeddings. It yields often, so that other requests keep flowing."""


class Tiling(NamedTuple):
    """The tiles of one image, which are all alike."""

    tiles: int
    rows: int
    """The positions that each tile takes."""
    height: int
    width: int
    """In pixels."""


class ImageFormat(ABC):
    """How an image becomes tiles, and where they stand in a prompt."""

    placeholder: str
    """The text that stands for an image in a prompt."""
    options: tuple[str, ...]
    """The `mm_processor_kwargs` that it takes."""
    size_option: str | None = None
    """The one of them that makes every image take fewer positions."""
    max_images: int = 16
    extra_width: int = 0
    """The width of the `ExtraInputs` that follow each of the tower's embeddings, if it gives them."""
    max_bidirectional_rows: int = 0
    """If set, a tile's rows all attend to each other, and under any options it has at most this many."""

    def configured(self, options: Mapping[str, Any]) -> Self:
        """A copy with these `mm_processor_kwargs`."""
        for name in options:
            checks.choice("mm_processor_kwargs", name, self.options)
        other = copy.copy(self)
        other._apply(options)
        return other

    @abstractmethod
    def _apply(self, options: Mapping[str, Any]) -> None:
        """Checks and sets the options that are given."""

    @property
    @abstractmethod
    def max_rows(self) -> int:
        """About the most positions that an image takes."""

    @abstractmethod
    def grid(self, width: int, height: int) -> Grid:
        """The grid of an image of this size, which is not decoded yet. It may refuse the size."""

    @abstractmethod
    def given_grids(self, fields: Mapping[str, Any], rows: int) -> list[Grid]:
        """The grid of each image in `image_embeds` of this many rows, from the `fields` that came with them."""

    @abstractmethod
    def tiling(self, grid: Grid) -> Tiling: ...

    @abstractmethod
    def tiles(self, image: "Image") -> list["Image"]: ...

    @abstractmethod
    def layout(self, grid: Grid) -> list[str]:
        """The text before each tile, and after the last. Together they replace the placeholder."""

    def offsets(self, grid: Grid) -> Array | None:
        """Each tile's `Span.offsets`."""
        return None


class SquareTiles(ImageFormat):
    """A grid of tiles of one size, and then one of the whole image. With the grid (0, 0), that one alone."""

    side: int
    """In pixels."""
    rows_per_tile: int

    @property
    def max_rows(self) -> int:
        grids = (self.grid(LARGE_SIDE, height) for height in (LARGE_SIDE, LARGE_SIDE // 16))
        return max(self.tiling(grid).tiles for grid in grids) * self.rows_per_tile

    def given_grids(self, fields: Mapping[str, Any], rows: int) -> list[Grid]:
        sides = [*checks.items("grid", fields.get("grid", ()), "two sizes"), 0, 0][:2]
        down, across = (checks.integer("grid", side, 0, MAX_TILES_A_SIDE) for side in sides)
        if bool(down) != bool(across):
            raise checks.refusal(
                "grid", f"This image has tiles, and its grid is {checks.shown(sides)}", "give it as [rows, columns]"
            )
        return [(down, across)]

    def tiling(self, grid: Grid) -> Tiling:
        return Tiling(grid[0] * grid[1] + 1, self.rows_per_tile, self.side, self.side)


class WholeImage(ImageFormat):
    """One tile, with the image's own proportions. Its grid has a position for each square of pixels."""

    cell: int
    """The side of that square."""
    resample: int

    def tiling(self, grid: Grid) -> Tiling:
        rows, columns = grid
        return Tiling(1, rows * columns, rows * self.cell, columns * self.cell)

    def tiles(self, image: "Image") -> list["Image"]:
        tiling = self.tiling(self.grid(*image.size))
        return [image.resize((tiling.width, tiling.height), self.resample)]


class Tower(ABC):
    @abstractmethod
    def encode(self, inputs: Mapping[str, Array]) -> Stages:
        """From a tile's inputs to `[rows, hidden size]`. An image's tile has uint8 "pixels", `[height, width, 3]`."""


class TensorTower(Tower):
    """A tower whose inputs are named tensors that the caller gives."""

    @abstractmethod
    def measure(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        """Checks the tensors by their shapes, and gives the number of positions that they take."""


def image_limit(limits: Mapping[str, Any] | None) -> int | None:
    """The most images in a prompt, if `limit_mm_per_prompt` says."""
    limit = (limits or {}).get("image")
    if isinstance(limit, Mapping):
        return checks.integer("limit_mm_per_prompt", limit.get("count"), 0)
    return checks.optional_integer("limit_mm_per_prompt", limit, 0)


def filter_of(saved: Mapping[str, Any], default: int) -> int:
    """The resampling filter in an image processor's settings."""
    return checks.integer("resample", saved.get("resample", default), 0, LAST_FILTER)


def patches_of(pixels: Array, size: int, means: Any, deviations: Any) -> Array:
    """From uint8 `[height, width, 3]` to normalised `[patches, 3 × size × size]`, in a convolution's layout."""
    values: Array = ((pixels / 255).astype(np.float32) - np.float32(means)) / np.float32(deviations)
    down, across = pixels.shape[0] // size, pixels.shape[1] // size
    return values.reshape(down, size, across, size, 3).transpose(0, 2, 4, 1, 3).reshape(down * across, -1)


def scratch_kv(length: int, spec: AttentionSpec, kernels: Kernels[Any], registry: WeightRegistry) -> PagedKV:
    """Pages for one layer of one sequence, in which every row attends to every other."""
    dtype, count = kernels.attention_dtype(FLOAT32, registry.arithmetic), math.ceil(length / PAGE)
    pages = scratch_pages(count, Full(spec.num_kv_heads, spec.head_dim), dtype, kernels)
    positions = np.arange(length, dtype=np.int32)
    columns = positions, np.full_like(positions, length), np.zeros_like(positions), positions[:count]
    return PagedKV(pages, *map(kernels.upload, columns))
