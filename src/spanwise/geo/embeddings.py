"""Writes a scene's embeddings as a GeoTIFF: a pixel for each patch, or one pixel for the whole scene."""

import math
from pathlib import Path

import numpy as np
from rasterio.windows import Window
from torch import Tensor

from spanwise.core.errors import InvalidInputError
from spanwise.geo.grid import Grid
from spanwise.geo.output_files import OutputFiles
from spanwise.geo.result import SceneResult
from spanwise.geo.tiling import SceneTile
from spanwise.models.vision.prithvi_config import PrithviConfig

MAX_BANDS = 65535  # of a TIFF
LAYOUT = {"interleave": "pixel", "blockxsize": 16, "blockysize": 16, "compress": "none"}  # a block is 1 KiB a band


class EmbeddingWriter:
    """Takes each tile's patch embeddings. With `per_patch`, the file has `width` bands for each date in turn."""

    def __init__(
        self, files: OutputFiles, path: Path, grid: Grid, config: PrithviConfig, dates: int, per_patch: bool
    ) -> None:
        if per_patch and dates * config.width > MAX_BANDS:
            message = f"The scene has too many dates for one GeoTIFF: give at most {MAX_BANDS // config.width}."
            raise InvalidInputError(message, "data")
        self._files, self._path, self._patch, self._per_patch = files, path, config.patch, per_patch
        own = grid.coarser(config.patch, config.patch) if per_patch else grid.coarser(grid.width, grid.height)
        self._file = files.draft(path, own, config.width * (dates if per_patch else 1), "float32", math.nan, **LAYOUT)
        self._total, self._count = np.zeros(config.width), 0

    def write(self, tile: SceneTile, result: Tensor | None) -> None:
        """`result` is the class token and the patches, `[1 + dates × rows × columns, width]`, or None for no data."""
        if result is None:
            return
        patch, side, width = self._patch, len(tile.valid) // self._patch, len(self._total)
        clear = np.zeros_like(tile.valid)
        clear[tile.kept] = (tile.valid & ~tile.cloudy)[tile.kept]
        kept = tuple(slice(own.kept.start // patch, -(-own.kept.stop // patch)) for own in (tile.down, tile.across))
        has_data = np.asarray(clear.reshape(side, patch, side, patch).any((1, 3)))[kept]
        patches = result.numpy()[1:].reshape(-1, side, side, width)[:, *kept]
        self._total += patches[:, has_data].sum((0, 1), dtype=np.float64)
        self._count += len(patches) * int(has_data.sum())
        if self._per_patch:
            bands = np.where(has_data, np.moveaxis(patches, 3, 1), np.float32(np.nan)).reshape(-1, *has_data.shape)
            window = Window(tile.across.first // patch, tile.down.first // patch, *has_data.shape[::-1])
            self._file.write(bands, window=window)

    def finish(self, result: SceneResult) -> None:
        if not self._count:
            raise InvalidInputError("The scene has no pixel with data to embed: check nodata and bbox.", "data")
        mean = (self._total / self._count).astype(np.float32)
        result.embedding = mean.tolist()
        if not self._per_patch:
            self._file.write(mean[:, None, None])
        self._files.finish(self._file, self._path, None)
