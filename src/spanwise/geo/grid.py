"""Where a raster's pixels lie on Earth: its bounds, its centre, a box within it, and the area of its pixels."""

import contextlib
import math
from typing import Any, NamedTuple, Self

import numpy as np
import rasterio.warp
from numpy.typing import NDArray
from rasterio import Affine
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.windows import Window

from spanwise.core.errors import InvalidInputError

Bounds = tuple[float, float, float, float]
"""West, south, east and north."""
LON_LAT = "EPSG:4326"
EQUATOR_RADIUS, ECCENTRICITY_SQUARED = 6378137.0, 0.00669437999014  # of WGS 84


class Grid(NamedTuple):
    """A raster's size and georeferencing. One that has only control points has no CRS here."""

    width: int
    height: int
    transform: Any
    crs: Any
    control_points: tuple[list[Any], Any]

    @classmethod
    def of(cls, file: Any) -> Self:
        if not 0 < abs(file.transform.determinant) < math.inf:
            raise InvalidInputError("A file of the scene has pixels of no size: repair its georeferencing.", "data")
        return cls(file.width, file.height, file.transform, file.crs, file.gcps)

    @property
    def is_on_earth(self) -> bool:
        return bool(self.crs and (self.crs.is_geographic or self.crs.is_projected))

    @property
    def bounds(self) -> Bounds:
        corners = self.to_crs(_corners((0, 0, self.width, self.height)))
        return (*corners.min(0), *corners.max(0))

    @property
    def pixel_size(self) -> float:
        """The side of a pixel to two digits, in metres if the grid is on Earth."""
        (area,) = self.pixel_areas(np.array([[self.width, self.height]]) / 2)
        return float(f"{math.sqrt(area if area > 0 else abs(self.transform.determinant)):.2g}")

    @property
    def profile(self) -> dict[str, Any]:
        """The keywords of `rasterio.open` that give a new file this grid."""
        points, crs = self.control_points
        place = {"gcps": points, "crs": crs or CRS()} if points else {"transform": self.transform, "crs": self.crs}
        return {"width": self.width, "height": self.height, **place}

    def to_crs(self, points: NDArray[Any]) -> NDArray[np.float64]:
        """Turns columns and rows, `[points, 2]`, into the coordinates of the CRS."""
        return _applied(self.transform, points)

    def to_pixels(self, points: NDArray[Any]) -> NDArray[np.float64]:
        """The inverse of `to_crs`, rounded to a thousandth of a pixel."""
        return _applied(~self.transform, points).round(3)

    def matches(self, other: "Grid") -> bool:
        """Whether both have the same pixels."""
        corners = _corners((0, 0, self.width, self.height))
        is_aligned = np.array_equal(self.to_pixels(other.to_crs(corners)), corners)
        return (self.width, self.height, self.crs) == (other.width, other.height, other.crs) and is_aligned

    def covering(self, other: "Grid") -> Any:
        """The window of this grid that holds all of the other that it has, or None if they do not meet."""
        if self.crs == other.crs:
            return self._window(other.bounds)
        return self._window(rasterio.warp.transform_bounds(other.crs, self.crs, *other.bounds))

    def window_of(self, box: list[float]) -> Any:
        """The window that a `bbox` option asks for."""
        west, south, east, north = box
        is_in_degrees = self.is_on_earth and max(abs(west), abs(east)) <= 180 and max(abs(south), abs(north)) <= 90
        own = rasterio.warp.transform_bounds(self.crs, LON_LAT, *self.bounds) if self.is_on_earth else self.bounds
        if not is_in_degrees:
            window = self._window((west, south, east, north))
        elif common := _common_degrees(own, (west, south, east, north)):  # a projection fails far from its zone
            window = self._window(rasterio.warp.transform_bounds(LON_LAT, self.crs, *common))
        else:
            window = None
        if window is None:
            covered = ",".join(f"{side:.4f}" for side in own)
            message = f"bbox lies outside the scene, which covers {covered}: give west, south, east and north in that."
            raise InvalidInputError(message, "bbox")
        return window

    def part(self, window: Any) -> "Grid":
        return self._mapped(window.width, window.height, (window.col_off, window.row_off), (1, 1))

    def coarser(self, across: int, down: int) -> "Grid":
        """The grid whose pixels are this many of these across and down."""
        return self._mapped(-(-self.width // across), -(-self.height // down), (0, 0), (across, down))

    def centre(self) -> tuple[float, float] | None:
        """The longitude and latitude of the centre, or None if they cannot be known."""
        longitude, latitude = self._degrees(np.array([[self.width, self.height]]) / 2)[:, 0].tolist()
        return (longitude, latitude) if abs(longitude) <= 360 and abs(latitude) <= 90 else None

    def pixel_areas(self, points: NDArray[Any]) -> NDArray[np.float64]:
        """The square metres of the pixels at these columns and rows, or NaN if the grid is not on Earth.

        Where a projection is true to 1%, as UTM is, this is its nominal area, which a GIS would give. Elsewhere, as in
        degrees or Web Mercator, it is the area on the ellipsoid.
        """
        corner, right, below = (np.radians(self._degrees(points + step)) for step in ((0, 0), (1, 0), (0, 1)))
        across, down = ((side - corner + math.pi) % math.tau - math.pi for side in (right, below))
        latitude = (right[1] + below[1]) / 2
        flattening = (1 - ECCENTRICITY_SQUARED) / (1 - ECCENTRICITY_SQUARED * np.sin(latitude) ** 2) ** 2
        areas = abs(across[0] * down[1] - across[1] * down[0]) * EQUATOR_RADIUS**2 * flattening * np.cos(latitude)
        if not (self.is_on_earth and self.crs.is_projected):
            return np.asarray(areas)
        nominal = abs(self.transform.determinant) * self.crs.linear_units_factor[1] ** 2
        return np.asarray(np.where(abs(areas / nominal - 1) > 0.01, areas, nominal))

    def _degrees(self, points: NDArray[Any]) -> NDArray[np.float64]:
        """`[2, points]`: longitudes and latitudes, or NaN."""
        with contextlib.suppress(CPLE_BaseError):  # a point is outside the projection
            if self.is_on_earth:
                return np.array(rasterio.warp.transform(self.crs, LON_LAT, *self.to_crs(points).T), np.float64)
        return np.full((2, len(points)), np.nan)

    def _window(self, bounds: Bounds) -> Any:
        if not (np.isfinite(bounds).all() and bounds[0] < bounds[2]):
            return None
        corners, size = self.to_pixels(_corners(bounds)), (self.width, self.height)
        (left, top), (right, bottom) = np.floor(corners.min(0)).clip(0, size), np.ceil(corners.max(0)).clip(0, size)
        return (
            Window(int(left), int(top), int(right - left), int(bottom - top)) if left < right and top < bottom else None
        )

    def _mapped(self, width: int, height: int, origin: tuple[int, int], step: tuple[int, int]) -> "Grid":
        """The grid of this size that starts at pixel `origin`, and whose pixels are `step` of these."""
        (a, b, _, d, e, _), ((x, y),) = tuple(self.transform)[:6], self.to_crs(np.array([origin]))
        transform = Affine(a * step[0], b * step[1], x, d * step[0], e * step[1], y)
        points, crs = self.control_points
        moved = [
            GroundControlPoint((own.row - origin[1]) / step[1], (own.col - origin[0]) / step[0], own.x, own.y, own.z)
            for own in points
        ]
        return Grid(width, height, transform, self.crs, (moved, crs))


def _applied(transform: Any, points: NDArray[Any]) -> NDArray[np.float64]:
    matrix = np.reshape(tuple(transform)[:6], (2, 3))
    return np.asarray(points @ matrix[:, :2].T + matrix[:, 2])


def _corners(bounds: Bounds) -> NDArray[np.float64]:
    return np.array([(x, y) for x in bounds[::2] for y in bounds[1::2]], np.float64)


def _common_degrees(scene: Bounds, box: Bounds) -> Bounds | None:
    """What two boxes in degrees share. Either may cross the antimeridian, with its east below its west."""
    (west, east), (start, stop) = ((w, e + 360 * (e < w)) for w, _, e, _ in (scene, box))
    shared = ((max(west, start + turn), min(east, stop + turn)) for turn in (0, -360, 360))
    west, east = max(shared, key=lambda sides: sides[1] - sides[0])
    south, north = max(scene[1], box[1]), min(scene[3], box[3])
    return (west, south, east, north) if west < east and south < north else None
