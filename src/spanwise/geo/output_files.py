"""Writes a scene's mask, probabilities and preview, which replace their destinations only once all are complete."""

import contextlib
import math
import os
import secrets
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from rasterio.crs import CRS
from rasterio.errors import RasterioError
from rasterio.windows import Window

from spanwise.core.errors import InvalidInputError
from spanwise.geo.options import SceneOptions
from spanwise.geo.scene import Scene

NO_DATA = 255
SOFTWARE = "spanwise segment"
"""The Software tag of every output, by which a later run knows that it may replace the file."""
SIDECARS = (".aux.xml", ".ovr", ".msk")
PREVIEW_SIDE = 1024
BRIGHT_REFLECTANCE = 0.3
TINTS = np.array([(0, 110, 255), (255, 140, 0), (230, 0, 160), (0, 200, 90)])  # for classes from 1 on


def check_destinations(source: Path, mask: Path, options: SceneOptions) -> None:
    """Refuses an output that cannot be written, or that would replace the scene, another output or a user's file."""
    taken = {source.resolve()}
    for path in filter(None, (mask, options.probabilities, options.preview)):
        if path.resolve() in taken or (path.exists() and source.exists() and path.samefile(source)):
            raise InvalidInputError(f"{path} is also the scene or another output: choose another name.", "output")
        if (path.exists() and not path.is_file()) or not os.access(path.resolve().parent, os.W_OK | os.X_OK):
            raise InvalidInputError(f"{path} cannot be written: name a file in a folder that exists.", "output")
        if not options.overwrite and path.exists() and path.stat().st_size and not _is_earlier_output(path):
            message = (
                f"{path} exists, and is not marked as an earlier output: choose another name, or pass --overwrite."
            )
            raise InvalidInputError(message, "output")
        taken.add(path.resolve())


def _is_earlier_output(path: Path) -> bool:
    with contextlib.suppress(RasterioError), rasterio.open(path.resolve(), driver="GTiff") as file:
        return bool(file.tags().get("TIFFTAG_SOFTWARE") == SOFTWARE)
    with contextlib.suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as picture:
        return picture.info.get("Software") == SOFTWARE
    return False


class OutputFiles:
    """One scene's outputs, each written to a temporary file beside its destination."""

    def __init__(self, scene: Scene, options: SceneOptions) -> None:
        self._scene, self._options = scene, options
        self._temporaries: dict[Path, Path] = {}
        self._mask: Any = None
        self._probabilities: Any = None
        self._stride = math.ceil(max(scene.height, scene.width) / PREVIEW_SIDE)
        self._preview = np.zeros((-(-scene.height // self._stride), -(-scene.width // self._stride), 3), np.uint8)

    def open(self, mask: Path, classes: int) -> None:
        self._mask = self._create(mask, 1, "uint8", 0 if self._options.vllm_encoding else NO_DATA)
        if self._options.probabilities:
            self._probabilities = self._create(self._options.probabilities, classes, "float32", math.nan)

    def write(
        self,
        top: int,
        left: int,
        logits: NDArray[np.float32],
        valid: NDArray[np.bool_],
        reflectance: NDArray[np.float32],
    ) -> None:
        """Writes one window: `logits` is `[classes, h, w]`, `valid` `[h, w]` and `reflectance` `[bands, h, w]`."""
        window, classes = Window(left, top, *valid.shape[::-1]), logits.argmax(0)
        coded = (
            np.where(valid & (classes > 0), 255, 0)
            if self._options.vllm_encoding
            else np.where(valid, classes, NO_DATA)
        )
        self._mask.write(coded.astype(np.uint8), 1, window=window)
        if self._probabilities is not None:
            probabilities = np.exp(logits - np.logaddexp.reduce(logits, 0))
            self._probabilities.write(np.where(valid, probabilities, np.nan).astype(np.float32), window=window)
        if self._options.preview:
            stride = self._stride
            picked = np.s_[-top % stride :: stride, -left % stride :: stride]
            colours = 255 * np.sqrt(np.clip(np.dstack(list(reflectance[[2, 1, 0]]))[picked] / BRIGHT_REFLECTANCE, 0, 1))
            tinted = 0.4 * colours + 0.6 * TINTS[(classes[picked] - 1) % len(TINTS)]
            shown = np.where(classes[picked][..., None] > 0, tinted, colours) * valid[picked][..., None]
            self._preview[-(-top // stride) :, -(-left // stride) :][: shown.shape[0], : shown.shape[1]] = shown

    def commit(self) -> None:
        """Finishes every file, checks that it reads back, and moves it to its destination."""
        if self._options.preview:
            tags = PngInfo()
            tags.add_text("Software", SOFTWARE)
            Image.fromarray(self._preview).save(self._temporary(self._options.preview), "PNG", pnginfo=tags)
        for file in filter(None, (self._mask, self._probabilities)):
            file.close()
            _read_back(Path(file.name))  # GDAL only logs a write that fails at closing, as on a full disk
        for destination, temporary in self._temporaries.items():
            temporary.replace(destination)
            for suffix in SIDECARS:  # GDAL keeps some CRSs in a sidecar, so a stale one must not remain
                beside, own = (path.with_name(path.name + suffix) for path in (destination, temporary))
                own.replace(beside) if own.exists() else beside.unlink(missing_ok=True)

    def discard(self) -> None:
        """Removes the temporary files that remain."""
        for file in filter(None, (self._mask, self._probabilities)):
            with contextlib.suppress(Exception):
                file.close()
        for temporary in self._temporaries.values():
            for suffix in ("", *SIDECARS):
                temporary.with_name(temporary.name + suffix).unlink(missing_ok=True)

    def _temporary(self, destination: Path) -> Path:
        destination = destination.resolve()
        self._temporaries[destination] = destination.with_name(f".spanwise-{secrets.token_hex(8)}.part")
        return self._temporaries[destination]

    def _create(self, path: Path, bands: int, dtype: str, nodata: float) -> Any:
        """Opens a temporary GeoTIFF with the scene's size and georeferencing."""
        source = self._scene.file
        points, points_crs = source.gcps
        place = (
            {"gcps": points, "crs": points_crs or CRS()}
            if points
            else {"transform": source.transform, "crs": source.crs}
        )
        layout = {"tiled": True, "compress": "lzw", "bigtiff": "if_safer"}
        size = {"width": source.width, "height": source.height, "count": bands}
        file = rasterio.open(
            self._temporary(path), "w", driver="GTiff", dtype=dtype, nodata=nodata, **size, **place, **layout
        )
        file.update_tags(TIFFTAG_SOFTWARE=SOFTWARE)
        return file


def _read_back(path: Path) -> None:
    with rasterio.open(path, driver="GTiff") as file:
        for _, window in file.block_windows():
            file.read(window=window)
