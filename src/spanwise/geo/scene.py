"""Reads a GeoTIFF window by window, and works out its bands, valid pixels, scale and location."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.warp
from numpy.typing import NDArray
from rasterio.enums import MaskFlags
from rasterio.windows import Window

from spanwise.core.errors import InvalidInputError
from spanwise.geo.options import SceneOptions
from spanwise.utils import checks

# Blue, green, red, narrow near infrared and both short-wave infrareds. Level 2A lacks Sentinel-2's band 10.
SENTINEL_BANDS = {12: [1, 2, 3, 8, 10, 11], 13: [1, 2, 3, 8, 11, 12]}
USUAL_NODATA = -9999
SCALED_REFLECTANCE = 1e-4
PIXELS_PER_READ = 1 << 20
MAX_BLOCK_BYTES = 1 << 30


class Scene:
    """An open GeoTIFF. `name` stands for it in errors, and `band_count` is the number of bands that the model takes."""

    def __init__(self, path: Path, name: str, options: SceneOptions, band_count: int) -> None:
        if not os.path.isfile(path):
            raise InvalidInputError(f"{name} is not a file: check the path.", "data")
        self._name, self._options = name, options
        # Only the GeoTIFF driver is allowed, since formats such as VRT can name other files and URLs.
        self.file = rasterio.open(path.resolve(), driver="GTiff")
        try:
            self.height, self.width = self.file.shape
            self.block_bytes = self._checked_block_bytes()
            self.bands = self._choose_bands(band_count)
        except BaseException:
            self.file.close()
            raise

    def read(self, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """The pixels at these indices, `[bands, rows, columns]`, and a `[rows, columns]` mask of those with data."""
        top, left = int(rows.min()), int(columns.min())
        values, valid = self._window(Window(left, top, int(columns.max()) + 1 - left, int(rows.max()) + 1 - top))
        down, across = np.ix_(rows - top, columns - left)
        return values[:, down, across], valid[down, across]

    def decide_scale(self) -> tuple[float, str]:
        """The factor that converts stored values to reflectance, and the reason for it in words."""
        if self._options.scale is not None:
            return self._options.scale, "as given"
        width = min(self.width, max(self.file.block_shapes[0][1], 1024))  # whole strips, or a few tiles
        height, total, count = max(1, PIXELS_PER_READ // width), 0.0, 0
        for top in range(0, self.height, height):
            for left in range(0, self.width, width):
                values, valid = self._window(
                    Window(left, top, min(width, self.width - left), min(height, self.height - top))
                )
                total += float(values.sum(where=valid, dtype=np.float64))
                count += int(valid.sum()) * len(values)
        if not count:
            return 1.0, "as no pixel holds data"
        return SCALED_REFLECTANCE if total / count > 1 else 1.0, f"as the valid pixels average {total / count:.4g}"

    def centre(self) -> tuple[float, float] | None:
        """The longitude and latitude of the scene's centre, or None if it is not georeferenced."""
        crs = self.file.crs
        if not crs or not (crs.is_geographic or crs.is_projected):
            return None
        x, y = self.file.xy(self.height / 2, self.width / 2, offset="ul")
        try:
            (longitude,), (latitude,) = rasterio.warp.transform(crs, "EPSG:4326", [x], [y])
        except Exception:  # GDAL's error classes are private
            return None
        return (longitude, latitude) if abs(longitude) <= 360 and abs(latitude) <= 90 else None

    def _window(self, window: Any) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        indexes = [band + 1 for band in self.bands]
        stored = self.file.read(indexes, window=window)
        valid = (np.isfinite(stored) & (stored != USUAL_NODATA)).all(0)
        if (nodata := self.file.nodata if self._options.nodata is None else self._options.nodata) is not None:
            # Clear water can be 0 in one band, so only 0 in all of them is no data.
            valid &= (stored != nodata).any(0) if nodata == 0 else (stored != nodata).all(0)
        if MaskFlags.per_dataset in self.file.mask_flag_enums[self.bands[0]]:
            valid &= self.file.read_masks(indexes[0], window=window) > 0
        return np.where(valid, stored, 0).astype(np.float32), valid

    def _checked_block_bytes(self) -> int:
        """The decoded size of one TIFF block (a strip or an internal tile). Refuses a scene that is too large."""
        limit, dtype = self._options.max_pixels, self.file.dtypes[0]
        if dtype.startswith("complex"):
            raise InvalidInputError(f"{self._name} holds complex numbers: use integer or float reflectances.", "data")
        block = math.prod(self.file.block_shapes[0]) * self.file.count * np.dtype(dtype).itemsize
        padded = math.prod(side + -side % self._options.tile for side in (self.height, self.width))
        if limit and (padded > limit or block > MAX_BLOCK_BYTES):
            raise InvalidInputError(
                f"{self._name} is too large: send at most {limit} pixels in whole tiles, and TIFF blocks of 1 GiB.",
                "data",
            )
        return int(block)

    def _choose_bands(self, wanted: int) -> list[int]:
        count, bands = self.file.count, self._options.bands
        if bands is None:
            bands = list(range(count)) if count == wanted else SENTINEL_BANDS.get(count, [])
            if len(bands) != wanted:
                raise InvalidInputError(
                    f"{self._name} has {count} bands, and {wanted}, 12 (Sentinel-2 L2A) or 13 were expected: "
                    f"name the {wanted} to use with --bands, or indices over HTTP.",
                    "bands",
                )
        if len(bands) != wanted or not all(0 <= band < count for band in bands):
            raise checks.invalid("bands (indices)", f"{wanted} numbers from 0 to {count - 1}", bands)
        return bands
