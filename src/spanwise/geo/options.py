"""How to segment a scene."""

from dataclasses import dataclass
from pathlib import Path

from spanwise.utils import checks


@dataclass(frozen=True, kw_only=True)
class SceneOptions:
    """See docs/prithvi.md."""

    bands: list[int] | None = None
    """Counted from 0."""
    scale: float | None = None
    offset: float = 0.0
    """Reflectance is `value * scale + offset`."""
    nodata: float | None = None
    tile: int = 512
    overlap: int = 0
    probabilities: Path | None = None
    preview: Path | None = None
    overwrite: bool = False
    """Whether an output may replace a file that is not an earlier output."""

    max_pixels: int | None = None
    vllm_encoding: bool = False
    """255 for any class but 0, and 0 for the rest and for no data."""

    def __post_init__(self) -> None:
        checks.choice("overwrite", self.overwrite, (True, False))
        checks.integer("tile", self.tile, 32)
        checks.integer("overlap", self.overlap, 0, self.tile - 1)
        checks.number("offset", self.offset, -1e30, 1e30)
        if self.scale is not None:
            checks.number("scale", self.scale, 0, 1e30, above_low=True)
