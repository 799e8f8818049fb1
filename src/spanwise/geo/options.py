"""The options for segmenting a scene."""

from dataclasses import dataclass
from pathlib import Path

from spanwise.utils import checks
from spanwise.utils.declarations import check_options, option


@dataclass(frozen=True, kw_only=True)
class SceneOptions:
    """The flags of `spanwise segment`, which are also keywords of `spanwise.ray.segment`. See docs/prithvi.md."""

    bands: list[int] | None = option(None, "the bands to use, counted from 0")
    scale: float | None = option(
        None, "reflectance is value × scale + offset; if unset, it is decided from the scene", above=0, high=1e30
    )
    offset: float = option(0.0, "added to each value after scaling", low=-1e30, high=1e30)
    nodata: float | None = option(None, "the value that means no data; if unset, the file's")
    tile: int = option(512, "a tile's side in pixels", low=32)
    overlap: int = option(0, "pixels that neighbouring tiles share, which softens seams", low=0)
    probabilities: Path | None = option(None, "also write a GeoTIFF with a band of probabilities for each class")
    preview: Path | None = option(None, "also draw the mask over the scene, as a PNG")
    overwrite: bool = option(
        False, "replace existing files even if they are not earlier outputs", choices=(True, False)
    )

    max_pixels: int | None = option(None, has_flag=False)
    """A server's limit on a scene's size. With it, GDAL also reads no file beside the scene."""
    vllm_encoding: bool = option(False, has_flag=False)
    """Writes the mask as vLLM does: 255 for any class but 0, and 0 for class 0 and for no data."""

    def __post_init__(self) -> None:
        check_options(self, SceneOptions)
        checks.integer("overlap", self.overlap, 0, self.tile - 1)
