"""What a vision model adds to a decoder: a tower, and a way to lay an image out in a prompt."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from spanwise.cache.specs import PAGE, Full
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import FLOAT32, Array
from spanwise.kernels.interface import AttentionSpec, Kernels, PagedKV
from spanwise.layers.attention import scratch_pages
from spanwise.layers.weight_registry import WeightRegistry

if TYPE_CHECKING:
    from PIL.Image import Image

Grid = tuple[int, int]
"""The rows and columns of tiles that an image is cut into, beside one tile of the whole. (0, 0) for that one alone."""

Stages = Generator[None, None, Buffer]
"""A tower's work on one tile, which returns its embeddings. It yields often, so that other requests keep flowing."""


class ImageFormat(ABC):
    """How an image becomes square tiles, and where they stand in a prompt."""

    placeholder: str
    side: int
    """A tile's side, in pixels."""
    rows_per_tile: int
    max_images: int
    shared_position_rows: range = range(0)
    """The rows of a tile whose rotary position the next row shares."""

    @abstractmethod
    def configured(self, options: Mapping[str, Any]) -> "ImageFormat":
        """A copy with these `mm_processor_kwargs`."""

    @abstractmethod
    def grid(self, width: int, height: int) -> Grid: ...

    @abstractmethod
    def tiles(self, image: "Image") -> list["Image"]: ...

    @abstractmethod
    def layout(self, grid: Grid) -> list[str]:
        """The text before each tile, and after the last."""


class Tower(ABC):
    @abstractmethod
    def encode(self, inputs: Mapping[str, Array]) -> Stages:
        """From a tile's inputs to `[rows, hidden size]`. An image's tile has uint8 "pixels", `[side, side, 3]`."""


class TensorTower(Tower):
    """A tower whose inputs are named tensors that the caller gives."""

    @abstractmethod
    def measure(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        """Checks the tensors by their shapes, and gives the number of positions that they take."""


def patches_of(pixels: Array, size: int, means: Any, deviations: Any) -> Array:
    """Normalised patches, one a row, each laid out as a convolution's weights are."""
    values: Array = ((pixels / 255).astype(np.float32) - np.float32(means)) / np.float32(deviations)
    count = len(pixels) // size
    return values.reshape(count, size, count, size, 3).transpose(0, 2, 4, 1, 3).reshape(count**2, -1)


def scratch_kv(length: int, spec: AttentionSpec, kernels: Kernels[Any], registry: WeightRegistry) -> PagedKV:
    """Pages for one layer of one sequence, in which every row attends to every other."""
    dtype, count = kernels.attention_dtype(FLOAT32, registry.arithmetic), math.ceil(length / PAGE)
    pages = scratch_pages(count, Full(spec.num_kv_heads, spec.head_dim), dtype, kernels)
    positions = np.arange(length, dtype=np.int32)
    columns = positions, np.full_like(positions, length), np.zeros_like(positions), positions[:count]
    return PagedKV(pages, *map(kernels.upload, columns))
