"""Writes a scene's mask of classes, and on request its probabilities, preview and polygons."""

import colorsys
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from rasterio.windows import Window
from torch import Tensor
from torch.nn import functional

from spanwise.core.errors import InvalidInputError
from spanwise.geo.grid import Grid
from spanwise.geo.options import SceneOptions
from spanwise.geo.output_files import SOFTWARE, OutputFiles
from spanwise.geo.polygons import write_polygons
from spanwise.geo.result import ClassArea, SceneResult
from spanwise.geo.tiling import SceneTile

CLOUD, NO_DATA = 254, 255
PREVIEW_SIDE = 1024
BRIGHT_REFLECTANCE = 0.3
Colour = tuple[int, int, int]
BACKGROUND, WATER, HAZARD, WHITE = (222, 218, 200), (0, 110, 255), (235, 60, 20), (255, 255, 255)


class MaskWriter:
    """Takes each tile's logits. Of two classes, the first is the background, which is not drawn or outlined."""

    def __init__(
        self, files: OutputFiles, mask: Path, grid: Grid, class_names: Sequence[str], options: SceneOptions
    ) -> None:
        if len(class_names) > CLOUD:
            message = f"The model has over {CLOUD} classes, which a mask cannot hold: send tiles as tensors instead."
            raise InvalidInputError(message, "model")
        if options.polygons and not grid.is_on_earth:
            raise InvalidInputError("The scene has no CRS, which GeoJSON needs: leave polygons out.", "polygons")
        self._files, self._path, self._grid, self._options = files, mask, grid, options
        self._names = dict(enumerate(class_names)) | ({CLOUD: "cloud"} if options.clouds else {})
        self._shown = [value for value in range(len(class_names)) if value or len(class_names) != 2]
        self._colours = np.zeros((256, 3), np.uint8)
        self._colours[: len(class_names)], self._colours[CLOUD] = _colours(class_names), WHITE
        self._pixels, self._square_metres = np.zeros(256, np.int64), np.zeros(256)
        self._mask = files.draft(mask, grid, 1, "uint8", NO_DATA)
        self._mask.write_colormap(1, {value: (*self._colours[value], 255) for value in self._names})
        self._mask.update_tags(**{f"CLASS_{value}": name for value, name in self._names.items()})
        self._mask.set_band_description(1, "class")
        self._vllm_mask = files.draft(mask, grid, 1, "uint8", 0) if options.vllm_encoding else None
        self._probabilities: Any = None
        if options.probabilities:
            self._probabilities = files.draft(options.probabilities, grid, len(class_names), "float32", math.nan)
            self._probabilities.descriptions = tuple(class_names)
        self._stride = math.ceil(max(grid.height, grid.width) / PREVIEW_SIDE)
        self._preview = np.zeros((-(-grid.height // self._stride), -(-grid.width // self._stride), 3), np.uint8)

    def write(self, tile: SceneTile, result: Tensor | None) -> None:
        """Writes the kept part of a tile. `result` is its logits, `[1, classes, h, w]`, or None if it has no data."""
        valid, cloudy = tile.valid[tile.kept], tile.cloudy[tile.kept]
        window, clear = Window(tile.across.first, tile.down.first, *valid.shape[::-1]), valid & ~cloudy
        if result is None:
            logits = np.zeros((len(self._names) - self._options.clouds, *valid.shape), np.float32)
        else:
            logits = functional.interpolate(result, tile.valid.shape, mode="nearest")[0].numpy()[tile.kept]
        classes = np.where(clear, logits.argmax(0), np.where(cloudy, CLOUD, NO_DATA)).astype(np.uint8)
        self._mask.write(classes, 1, window=window)
        self._add_areas(window, classes)
        if self._vllm_mask is not None:
            self._vllm_mask.write(np.where(clear & (classes > 0), 255, 0).astype(np.uint8), 1, window=window)
        if self._probabilities is not None:
            probabilities = np.exp(logits - np.logaddexp.reduce(logits, 0))
            self._probabilities.write(np.where(clear, probabilities, np.nan).astype(np.float32), window=window)
        if self._options.preview:
            self._draw(window, classes, tile.colours[tile.kept])

    def finish(self, result: SceneResult) -> None:
        """Completes the files, and adds each class's area to the result and to the mask's tags."""
        files, options = self._files, self._options
        for value, name in self._names.items():
            area = float(self._square_metres[value]) / 1e6 if np.isfinite(self._square_metres).all() else None
            colour = "#" + bytes(self._colours[value]).hex()
            result.classes.append(ClassArea(value, name, colour, int(self._pixels[value]), area))
        areas = {f"CLASS_{own.value}_SQUARE_KM": own.square_km for own in result.classes if own.square_km is not None}
        self._mask.update_tags(**areas)
        if options.preview:
            tags = PngInfo()
            tags.add_text("Software", SOFTWARE)
            Image.fromarray(self._preview).save(files.temporary(options.preview), "PNG", pnginfo=tags)
        if options.polygons:
            names = {value: self._names[value] for value in self._shown}
            seams = files.draft(options.polygons, self._grid, 1, "uint8", None)
            write_polygons(files.temporary(options.polygons), self._mask, seams, self._grid, names)
        if self._vllm_mask is None:
            files.finish(self._mask, self._path, {"compress": "deflate", "overview_resampling": "mode"})
        else:
            files.finish(self._vllm_mask, self._path, None)
        if options.probabilities:
            layout = {"compress": "deflate", "level": "1", "predictor": "yes", "overview_resampling": "average"}
            files.finish(self._probabilities, options.probabilities, layout)

    def _add_areas(self, window: Any, classes: NDArray[np.uint8]) -> None:
        middle = window.col_off + window.width / 2
        areas = self._grid.pixel_areas(np.array([(middle, window.row_off + row) for row in range(window.height)]))
        self._pixels += np.bincount(classes.ravel(), minlength=256)
        self._square_metres += np.bincount(classes.ravel(), np.repeat(areas, window.width), minlength=256)

    def _draw(self, window: Any, classes: NDArray[np.uint8], colours: NDArray[np.float32]) -> None:
        """Draws every `stride`th pixel. `colours` is the red, green and blue reflectance, `[3, h, w]`."""
        top, left, stride = window.row_off, window.col_off, self._stride
        picked = np.s_[..., -top % stride :: stride, -left % stride :: stride]
        classes, scene = classes[picked], 255 * np.sqrt(np.clip(colours[picked] / BRIGHT_REFLECTANCE, 0, 1))
        scene, is_tinted = np.moveaxis(scene, 0, 2), np.isin(classes, [*self._shown, CLOUD])[..., None]
        shown = np.where(is_tinted, 0.4 * scene + 0.6 * self._colours[classes], scene) * (classes != NO_DATA)[..., None]
        self._preview[-(-top // stride) :, -(-left // stride) :][: shown.shape[0], : shown.shape[1]] = shown


def _colours(class_names: Sequence[str]) -> list[Colour]:
    """Water is blue. Among many classes, steps of the golden ratio keep the others' hues apart."""
    colours = []
    for value, name in enumerate(class_names):
        is_water = any(word in name.lower() for word in ("water", "flood"))
        if len(class_names) == 2:
            colours.append(BACKGROUND if value == 0 else WATER if is_water else HAZARD)
        else:
            hue = (0.78 + 0.72 * (value * 0.618034 % 1)) % 1  # all but the blues
            red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.8, 0.95 - 0.2 * (value % 3)))
            colours.append(WATER if is_water and WATER not in colours else (red, green, blue))
    return colours
