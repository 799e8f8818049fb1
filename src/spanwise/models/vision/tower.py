"""What a model that sees adds to a decoder: a way to lay an image out in a prompt, and a tower."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spanwise.kernels.interface import PAGE, AttentionSpec, Batch, Kernels
from spanwise.kernels.memory import lazy_pages

if TYPE_CHECKING:
    from PIL.Image import Image

Grid = tuple[int, int]
"""Rows and columns of tiles, beside a view of the whole. (0, 0) for that view alone."""

Stages = Generator[None, None, Tensor]
"""A tower's work on one view. It pauses often, so that other requests keep flowing."""


class ImageFormat(ABC):
    """How an image becomes square views, and where they stand in a prompt."""

    placeholder: str
    side: int
    """Of a view, in pixels."""
    rows_per_view: int
    max_images: int
    shared_position_rows: range = range(0)
    """The rows of a view that the next row shares its rotary position with."""

    @abstractmethod
    def configured(self, options: Mapping[str, Any]) -> "ImageFormat":
        """With these `mm_processor_kwargs`."""

    @abstractmethod
    def grid(self, width: int, height: int) -> Grid: ...

    @abstractmethod
    def views(self, image: "Image") -> list["Image"]: ...

    @abstractmethod
    def layout(self, grid: Grid) -> list[str]:
        """The text before each view, and after the last."""


class Tower(ABC):
    @abstractmethod
    def encode(self, pixels: NDArray[np.uint8]) -> Stages:
        """From a view, `[side, side, 3]`, to its embedding rows."""


def patches_of(pixels: NDArray[np.uint8], size: int, means: Any, deviations: Any) -> Tensor:
    """Normalised patches, row by row, each laid out as a convolution's weights are."""
    values = ((pixels / 255).astype(np.float32) - np.float32(means)) / np.float32(deviations)
    count = len(pixels) // size
    return torch.from_numpy(values.reshape(count, size, count, size, 3).transpose(0, 2, 4, 1, 3).reshape(count**2, -1))


def lone_sequence(length: int, heads: AttentionSpec, kernels: Kernels[Any]) -> tuple[Tensor, Batch]:
    """Scratch pages and a batch in which every row sees every other. Its memory is linear in the rows."""
    device, dtype = kernels.device, kernels.attention_dtype(torch.float32)
    pages, indices = math.ceil(length / PAGE), torch.arange(length, dtype=torch.int32, device=device)
    zeros = indices * 0
    batch = Batch(indices, zeros, indices, zeros + length, zeros, zeros, indices[:pages])
    return lazy_pages(pages, 1, heads.keys, heads.dim, dtype, device)[:, 0], batch
