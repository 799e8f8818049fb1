"""The options for mapping a scene, which Python, HTTP, Ray and the command share."""

import contextlib
import datetime
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.utils import checks
from spanwise.utils.declarations import check_options, option

EMBEDDING_TASKS = ("embed", "token_embed")
OUTPUT_FILES = ("probabilities", "preview", "polygons")
MAX_FILES = 512
MAX_LISTED = 1024  # bands or dates


@dataclass(frozen=True, kw_only=True)
class SceneOptions:
    """The flags of `spanwise segment`, and the keywords of `LLM.segment` and `ray.segment`. See docs/prithvi.md."""

    bands: list[int] | list[str] | None = option(
        None, "the bands to use, in the model's order: names such as B2, or positions counted from 0"
    )
    scale: float | None = option(
        None, "reflectance is value × scale + offset; if unset, the scene's own, or else a guess", above=0, high=1e30
    )
    offset: float | None = option(None, "added after scaling; if unset, the scene's own, or 0", low=-1e30, high=1e30)
    nodata: float | None = option(None, "the value that means no data; if unset, the file's")
    dates: list[datetime.date] | None = option(
        None, "the day that each image was taken, as YYYY-MM-DD; if unset, from the metadata or the file's name"
    )
    bbox: list[float] | None = option(
        None, "map only west,south,east,north: in degrees, or in the scene's own units if they cannot be degrees"
    )
    clouds: bool = option(
        False, "mask clouds and their shadows, by the scene's SCL, Fmask or QA_PIXEL band", choices=(True, False)
    )
    tile: int | None = option(None, "a tile's side in pixels; if unset, the checkpoint's", low=32)
    overlap: int = option(0, "pixels that neighbouring tiles share, which softens seams", low=0)
    pooling_task: str | None = option(
        None,
        "write the scene's embedding, or one for each patch, in place of classes; a bare backbone does the latter",
        choices=EMBEDDING_TASKS,
    )
    probabilities: Path | None = option(None, "also write a GeoTIFF with a band of probabilities for each class")
    preview: Path | None = option(None, "also draw the mask over the scene, as a PNG")
    polygons: Path | None = option(None, "also write the mask's regions as GeoJSON")
    overwrite: bool = option(
        False, "replace existing files even if they are not earlier outputs", choices=(True, False)
    )

    max_pixels: int | None = option(None, has_flag=False, low=1)
    """A limit on a scene's size, counted in whole tiles over all its dates."""
    vllm_encoding: bool = option(False, has_flag=False)
    """Writes the mask as vLLM does: 255 for any class but 0, and 0 for class 0 and for no data."""

    def __post_init__(self) -> None:
        check_options(self, SceneOptions)
        if self.tile is not None:
            checks.integer("overlap", self.overlap, 0, self.tile - 1)
        parsers = {"bands": _bands, "dates": _dates, "bbox": _bbox, "nodata": _nodata}
        for name in (*parsers, *OUTPUT_FILES):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, parsers[name](value) if name in parsers else path_of(name, value))


def path_of(field: str, value: Any) -> Path:
    with contextlib.suppress(TypeError):
        if "\0" not in str(path := Path(value)):
            return path
    raise checks.invalid(field, "a path", value)


def paths_of(field: str, value: Any) -> list[Path]:
    """Accepts one path or several."""
    is_one = isinstance(value, str | os.PathLike)
    return [path_of(field, path) for path in ([value] if is_one else checks.items(field, value, "paths"))]


def _listed(field: str, value: Any) -> list[Any]:
    """The items of a list, or of a text with commas between them. One item alone counts as a list."""
    given = [value] if isinstance(value, str | datetime.date) else checks.items(field, value, "values")
    split = (item.split(",", MAX_LISTED) if isinstance(item, str) else [item] for item in given[: MAX_LISTED + 1])
    items = [item.strip() if isinstance(item, str) else item for group in split for item in group]
    if not 0 < len(items := [item for item in items if item != ""]) <= MAX_LISTED:
        raise checks.invalid(field, f"a list of 1 to {MAX_LISTED} values", value)
    return items


def _bands(value: Any) -> list[int] | list[str]:
    items = _listed("bands", value)
    bands = [int(item) if isinstance(item, str) and re.fullmatch(r"-?[0-9]{1,9}", item) else item for item in items]
    if all(isinstance(band, str) for band in bands):
        return [str(band) for band in bands]
    if any(isinstance(band, str) for band in bands):
        raise InvalidInputError("bands mixes names and positions: use one kind, as in B2,B3 or 1,2.", "bands")
    return [checks.integer("bands", band, 0) for band in bands]


def _dates(value: Any) -> list[datetime.date]:
    dates = []
    for item in _listed("dates", value):
        try:
            dates.append(datetime.datetime.fromisoformat(str(item)).date())
        except ValueError:
            raise InvalidInputError(f"{checks.quoted(item)} is not a date: write it as 2024-05-31.", "dates") from None
    return dates


def _bbox(value: Any) -> list[float]:
    items = _listed("bbox", value)
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        west, south, east, north = box = [float(item) for item in items]
        crosses_antimeridian = -180 <= east < west - 180 <= 0
        if all(abs(side) < 1e12 for side in box) and south < north and (west < east or crosses_antimeridian):
            return box
    raise checks.invalid("bbox", "four numbers, in the order west, south, east, north", value)


def _nodata(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return float(value)
    raise checks.invalid("nodata", "a number", value)
