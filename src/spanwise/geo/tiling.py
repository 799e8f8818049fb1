"""Divides one axis of a scene into tiles."""

from typing import NamedTuple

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


def stretches(side: int, tile: int, overlap: int) -> list[Stretch]:
    """The tiles along an axis of `side` pixels. Where two overlap, each keeps the half nearer its own middle."""
    starts = range(0, max(1, side - overlap), tile - overlap)
    cuts = [0, *(start + overlap // 2 for start in starts[1:]), side]
    return [Stretch(start, cuts[at], cuts[at + 1]) for at, start in enumerate(starts)]
