"""A scene's output files, which replace their destinations only once all of them are complete."""

import contextlib
import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import rasterio
import rasterio.shutil
from PIL import Image
from rasterio.errors import RasterioError

from spanwise.core.errors import InvalidInputError
from spanwise.geo.grid import Grid
from spanwise.geo.options import OUTPUT_FILES, SceneOptions

SOFTWARE = "spanwise segment"
"""The Software tag of every output, by which a later run knows that it may replace the file."""
GEOJSON_START = f'{{"type": "FeatureCollection", "software": "{SOFTWARE}"'
SIDECARS = (".aux.xml", ".ovr", ".msk")


def check_destinations(sources: Iterable[Path], mask: Path, options: SceneOptions) -> None:
    """Refuses an output that cannot be written, or that would replace the scene, another output or a user's file."""
    taken = [Path(os.path.realpath(source)) for source in sources]
    for path in filter(None, (mask, *(getattr(options, name) for name in OUTPUT_FILES))):
        if os.path.islink(os.path.realpath(path)):
            raise InvalidInputError(f"{path} cannot be written, as it is a loop of links: remove it.", "output")
        if path.resolve() in taken or (path.exists() and any(own.exists() and path.samefile(own) for own in taken)):
            raise InvalidInputError(f"{path} is also the scene or another output: choose another name.", "output")
        if (path.exists() and not path.is_file()) or not os.access(path.resolve().parent, os.W_OK | os.X_OK):
            raise InvalidInputError(f"{path} cannot be written: name a file in a folder that exists.", "output")
        if not options.overwrite and path.exists() and path.stat().st_size and not _is_earlier_output(path):
            message = (
                f"{path} exists, and is not marked as an earlier output: choose another name, or pass --overwrite."
            )
            raise InvalidInputError(message, "output")
        taken.append(path.resolve())


def is_output(raster: Any) -> bool:
    return bool(raster.tags().get("TIFFTAG_SOFTWARE") == SOFTWARE)


def _is_earlier_output(path: Path) -> bool:
    with contextlib.suppress(RasterioError), rasterio.open(path.resolve(), driver="GTiff") as file:
        return is_output(file)
    with contextlib.suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as picture:
        return picture.info.get("Software") == SOFTWARE
    with contextlib.suppress(OSError), path.open("rb") as text:
        return text.read(len(GEOJSON_START)) == GEOJSON_START.encode()
    return False


class OutputFiles:
    """Temporary files beside their destinations. `commit` moves them there, and `discard` removes what is left."""

    def __init__(self) -> None:
        self._closing = contextlib.ExitStack()
        self._finished: dict[Path, Path] = {}

    def temporary(self, destination: Path) -> Path:
        """The path to write a finished file to."""
        self._finished[destination.resolve()] = path = self._scratch(destination)
        return path

    def draft(self, beside: Path, grid: Grid, count: int, dtype: str, nodata: float | None, **layout: Any) -> Any:
        """Opens a tiled GeoTIFF that can be written in any order, and read."""
        layout = {"tiled": True, "compress": "lzw", "bigtiff": "if_safer", "interleave": "band"} | layout
        file = rasterio.open(
            self._scratch(beside),
            "w+",
            driver="GTiff",
            count=count,
            dtype=dtype,
            nodata=nodata,
            **grid.profile,
            **layout,
        )
        self._closing.callback(_close_quietly, file)
        file.update_tags(TIFFTAG_SOFTWARE=SOFTWARE)
        return file

    def finish(self, draft: Any, destination: Path, cloud_optimised: Mapping[str, str] | None) -> None:
        """Closes a draft. It is the finished file, or is copied to a COG with these creation options."""
        draft.close()
        path = self._finished[destination.resolve()] = Path(draft.name)
        if cloud_optimised is not None:
            path = self.temporary(destination)
            rasterio.shutil.copy(draft.name, path, driver="COG", bigtiff="if_safer", **cloud_optimised)
        with rasterio.open(path, driver="GTiff") as file:  # GDAL only logs a write that fails at closing
            for _, window in file.block_windows():
                file.read(window=window)

    def commit(self) -> None:
        for destination, temporary in self._finished.items():
            temporary.replace(destination)
            for suffix in SIDECARS:  # GDAL keeps some CRSs in a sidecar, so a stale one must not remain
                beside, own = (path.with_name(path.name + suffix) for path in (destination, temporary))
                own.replace(beside) if own.exists() else beside.unlink(missing_ok=True)

    def discard(self) -> None:
        self._closing.close()

    def _scratch(self, beside: Path) -> Path:
        path = beside.resolve().with_name(f".spanwise-{secrets.token_hex(8)}.part")
        self._closing.callback(_remove, path)
        return path


def _close_quietly(file: Any) -> None:
    with contextlib.suppress(Exception):
        file.close()


def _remove(path: Path) -> None:
    for own in path.parent.glob(f"{path.name}*"):  # with GDAL's sidecars and temporary overviews
        own.unlink(missing_ok=True)
