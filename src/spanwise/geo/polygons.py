"""Outlines a mask's regions as GeoJSON."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.features
import rasterio.warp
from numpy.typing import NDArray
from rasterio import Affine
from rasterio.windows import Window

from spanwise.geo.grid import LON_LAT, Grid
from spanwise.geo.output_files import GEOJSON_START

WINDOW_SIDE = 1024
REGIONS_PER_BATCH = 1024
DECIMALS = 7  # of a degree, which is a centimetre
Region = tuple[list[NDArray[np.float64]], int]
"""The rings of a polygon, each `[points, 2]` in the mask's columns and rows, and its class."""


def write_polygons(path: Path, mask: Any, seams: Any, grid: Grid, names: Mapping[int, str]) -> None:
    """Writes a feature for each region of the classes in `names`. `seams` is an empty raster on the same grid."""
    regions, separator = _regions(mask, seams, grid, list(names)), "\n"
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{GEOJSON_START}, "features": [')
        while batch := list(itertools.islice(regions, REGIONS_PER_BATCH)):
            for feature in _features(batch, grid, names):
                file.write(separator + json.dumps(feature, ensure_ascii=False, separators=(",", ":")))
                separator = ",\n"
        file.write("\n]}\n")


def _regions(mask: Any, seams: Any, grid: Grid, values: list[int]) -> Iterator[Region]:
    """GDAL holds all the polygons of one call in memory, so the mask is outlined a window at a time.

    Regions that touch a seam between windows are marked in `seams` instead, and are outlined whole at the end.
    """
    for top, left in itertools.product(range(0, grid.height, WINDOW_SIDE), range(0, grid.width, WINDOW_SIDE)):
        window = Window(left, top, min(WINDOW_SIDE, grid.width - left), min(WINDOW_SIDE, grid.height - top))
        classes, shift, cut = mask.read(1, window=window), Affine.translation(left, top), []
        for geometry, value in rasterio.features.shapes(classes, np.isin(classes, values), transform=shift):
            rings = [np.array(ring) for ring in geometry["coordinates"]]
            is_on_seam = (rings[0] % WINDOW_SIDE == 0) & (rings[0] > 0) & (rings[0] < (grid.width, grid.height))
            if is_on_seam.any():
                cut.append(geometry)
            else:
                yield rings, int(value)
        if cut:
            seams.write(
                rasterio.features.rasterize(cut, classes.shape, transform=shift, dtype="uint8"), 1, window=window
            )
    if max(grid.width, grid.height) > WINDOW_SIDE:
        for geometry, value in rasterio.features.shapes(rasterio.band(mask, 1), rasterio.band(seams, 1)):
            yield [grid.to_pixels(np.array(ring)) for ring in geometry["coordinates"]], int(value)


def _features(regions: list[Region], grid: Grid, names: Mapping[int, str]) -> Iterator[dict[str, Any]]:
    """As RFC 7946 asks, they are in degrees, are cut at the antimeridian, and have their outer rings anticlockwise."""
    middles = np.array([(rings[0].min(0) + rings[0].max(0)) / 2 for rings, _ in regions])
    placed = [{"type": "Polygon", "coordinates": [grid.to_crs(ring).tolist() for ring in own]} for own, _ in regions]
    geometries = rasterio.warp.transform_geom(grid.crs, LON_LAT, placed, precision=DECIMALS)
    for (rings, value), geometry, area in zip(regions, geometries, grid.pixel_areas(middles), strict=True):
        coordinates = geometry["coordinates"]
        for polygon in [coordinates] if geometry["type"] == "Polygon" else coordinates:
            for at, ring in enumerate(polygon):
                if (_signed_area(np.array(ring)) > 0) != (at == 0):
                    ring.reverse()
        outer, *holes = (abs(_signed_area(ring)) for ring in rings)
        properties = {"class": value, "name": names[value], "square_km": round((outer - sum(holes)) * area / 1e6, 9)}
        yield {"type": "Feature", "properties": properties, "geometry": geometry}


def _signed_area(ring: NDArray[np.float64]) -> float:
    """By the shoelace formula. It is positive if the ring runs anticlockwise."""
    x, y = (ring - ring[0]).T
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2
