"""Reads a scene window by window: the model's bands, from however many files, on one grid."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import rasterio.warp
from numpy.typing import NDArray
from rasterio.crs import CRS
from rasterio.windows import Window

from spanwise.core.errors import InvalidInputError
from spanwise.geo.bands import Band
from spanwise.geo.frames import Frame
from spanwise.geo.grid import Grid
from spanwise.geo.opening import block_bytes
from spanwise.geo.options import SceneOptions

ROWS_PER_READ = 128  # so that a wide file's strips stay in GDAL's cache while each band and mask is read
SAMPLE_SIDE = 1024
LEAST_OVERLAP = 0.9
SCL_CLOUDS = (3, 8, 9, 10)  # shadow, cloud of medium and of high probability, and cirrus
CLOUD_BITS = {"FMASK": 0b1010, "QA_PIXEL": 0b11000}  # cloud and shadow, in HLS and in Landsat's Collection 2
PLANE = CRS.from_wkt('LOCAL_CS["plane"]')  # lets GDAL warp between grids that have no CRS


class Pixels(NamedTuple):
    values: NDArray[np.float32]
    """`[dates, bands, height, width]`, and 0 where `valid` is false."""
    valid: NDArray[np.bool_]
    """`[height, width]`: where every date has data."""
    cloudy: NDArray[np.bool_]
    """`[height, width]`: where there is data, and any date has a cloud. It is all false unless clouds are masked."""


class Scene:
    """A scene's frames, on the grid of its finest band or on the part of that grid that `bbox` asks for."""

    def __init__(self, frames: list[Frame], options: SceneOptions) -> None:
        self.frames, self._options = frames, options
        if options.clouds and not all(frame.clouds for frame in frames):
            message = "The scene has no SCL, Fmask or QA_PIXEL band for each date: add it, or leave clouds out."
            raise InvalidInputError(message, "clouds")
        self._clouds = [frame.clouds for frame in frames if frame.clouds and options.clouds]
        self._bands = [band for frame in frames for band in frame.bands] + self._clouds
        finest = min(frames[0].bands, key=lambda band: (band.pixel_size, -band.grid.width * band.grid.height))
        for band in self._bands:
            _check_same_place(band, finest)
        self._whole = whole = finest.grid
        self._is_aligned = {band: band.grid.matches(whole) for band in self._bands}
        self._window = whole.window_of(options.bbox) if options.bbox else Window(0, 0, whole.width, whole.height)
        self.grid = whole.part(self._window)

    @property
    def block_bytes(self) -> int:
        """The decoded size of one block of each file."""
        return sum(map(block_bytes, {band.path: band.file for band in self._bands}.values()))

    def read(self, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> Pixels:
        """The stored values at these indices of `grid`."""
        top, left = int(rows.min()), int(columns.min())
        pixels = self._read(top, left, int(rows.max()) + 1 - top, int(columns.max()) + 1 - left)
        down, across = np.ix_(rows - top, columns - left)
        return Pixels(pixels.values[..., down, across], pixels.valid[down, across], pixels.cloudy[down, across])

    def strips(self) -> Iterator[Pixels]:
        """All of the scene, in small pieces."""
        height, width = self.grid.height, self.grid.width
        for top in range(0, height, ROWS_PER_READ):
            for left in range(0, width, SAMPLE_SIDE):
                yield self._read(top, left, min(ROWS_PER_READ, height - top), min(SAMPLE_SIDE, width - left))

    def _read(self, top: int, left: int, height: int, width: int) -> Pixels:
        stored = np.empty((len(self._bands), height, width), np.float32)
        top, left = top + self._window.row_off, left + self._window.col_off
        for start in range(0, height, ROWS_PER_READ):
            window = Window(left, top + start, width, min(ROWS_PER_READ, height - start))
            for band, plane in zip(self._bands, stored, strict=True):
                plane[start : start + ROWS_PER_READ] = self._read_band(band, window)
        values, flags = np.split(stored, [len(stored) - len(self._clouds)])
        values = values.reshape(len(self.frames), -1, height, width)
        valid = np.asarray((np.isfinite(values).all(1) & values.any(1)).all(0))  # a swath's edge is 0 in every band
        cloudy = np.zeros_like(valid)
        for band, plane in zip(self._clouds, flags, strict=True):
            codes = np.nan_to_num(plane).astype(np.int64)
            cloudy |= np.isin(codes, SCL_CLOUDS) if band.name == "SCL" else codes & CLOUD_BITS[str(band.name)] > 0
        return Pixels(np.where(valid, values, np.float32(0)), valid, cloudy & valid)

    def _read_band(self, band: Band, window: Any) -> NDArray[np.float32]:
        """A band's values in a window of the whole grid. A coarser band's pixels are repeated."""
        options = self._options
        nodata = None if band in self._clouds else options.nodata
        # Clear water can have a reflectance of 0 in one band. Under an offset, a stored 0 is no reflectance at all.
        zero_is_data = not (band.scaling.offset if options.offset is None else options.offset)
        if self._is_aligned[band]:
            return band.read(window, nodata, zero_is_data)
        target = self._whole.part(window)
        warped = np.full((target.height, target.width), np.nan, np.float32)
        if own := band.grid.covering(target):
            rasterio.warp.reproject(
                band.read(own, nodata, zero_is_data),
                warped,
                src_transform=band.grid.part(own).transform,
                src_crs=band.grid.crs or PLANE,
                dst_transform=target.transform,
                dst_crs=target.crs or PLANE,
                src_nodata=np.nan,
                dst_nodata=np.nan,
            )
        return warped


def _check_same_place(band: Band, finest: Band) -> None:
    grid, whole = band.grid, finest.grid
    if grid.matches(whole):
        return
    are_placed = not (grid.transform.is_identity or whole.transform.is_identity)
    if are_placed and (grid.crs == whole.crs or (grid.is_on_earth and whole.is_on_earth)):
        shared = whole.covering(grid)
        if shared and shared.width * shared.height >= LEAST_OVERLAP * whole.width * whole.height:
            return
    raise InvalidInputError(
        f"{band.label} in {band.path.name} and {finest.label} in {finest.path.name} do not cover the same place. "
        f"One has {_extent(grid)}, and the other {_extent(whole)}: give bands of one scene.",
        "data",
    )


def _extent(grid: Grid) -> str:
    centre = grid.centre()
    place = "around longitude {:.3f}, latitude {:.3f}".format(*centre) if centre else "with no known place"
    return f"{grid.width} × {grid.height} pixels {place}"
