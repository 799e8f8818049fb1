"""Divides a scene into tiles."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Stretch(NamedTuple):
    """A tile's extent along one axis. It reads from pixel `start`, and its result is kept for `[first, stop)`."""

    start: int
    first: int
    stop: int

    @property
    def kept(self) -> slice:
        """The pixels whose result is kept, counted from the tile's start."""
        return slice(self.first - self.start, self.stop - self.start)

    def pixels(self, tile: int, side: int) -> NDArray[np.intp]:
        """The indices of the pixels that the tile reads, `[tile]`. Past its last pixel, the scene is mirrored."""
        period = max(1, 2 * side - 2)
        places = np.arange(self.start, self.start + tile) % period
        return np.minimum(places, period - places)


class SceneTile(NamedTuple):
    """A tile's place in its scene, and what the writers need of its pixels."""

    down: Stretch
    across: Stretch
    valid: NDArray[np.bool_]
    cloudy: NDArray[np.bool_]
    colours: NDArray[np.float32]
    """The last date's red, green and blue reflectance, `[3, tile, tile]`."""

    @property
    def kept(self) -> tuple[Any, slice, slice]:
        """Indexes the part of `[..., tile, tile]` that its neighbours do not cover."""
        return ..., self.down.kept, self.across.kept


def stretches(side: int, tile: int, overlap: int) -> list[Stretch]:
    """The tiles along an axis of `side` pixels. Where two overlap, each keeps the half nearer its own middle."""
    starts = range(0, max(1, side - overlap), tile - overlap)
    cuts = [0, *(start + overlap // 2 for start in starts[1:]), side]
    return [Stretch(start, cuts[at], cuts[at + 1]) for at, start in enumerate(starts)]
