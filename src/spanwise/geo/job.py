"""Maps one scene tile by tile. The caller runs each tile through the model, offline or in a server."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import torch
from numpy.typing import NDArray
from rasterio._err import CPLE_BaseError
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from torch import Tensor
from torch.nn import functional

from spanwise.core.errors import InvalidInputError
from spanwise.geo.bands import describe_bands
from spanwise.geo.embeddings import EmbeddingWriter
from spanwise.geo.finding import Finder
from spanwise.geo.mask import MaskWriter
from spanwise.geo.metadata import Products
from spanwise.geo.opening import ConfinedOpener, Opener
from spanwise.geo.options import OUTPUT_FILES, SceneOptions
from spanwise.geo.output_files import OutputFiles, check_destinations, is_output
from spanwise.geo.reflectance import Reflectance
from spanwise.geo.result import SceneResult
from spanwise.geo.scene import Scene
from spanwise.geo.selection import Selector, wanted_bands
from spanwise.geo.tiling import SceneTile, stretches
from spanwise.loading.pooler import Pooler
from spanwise.models.vision.prithvi import Prithvi
from spanwise.models.vision.prithvi_config import PrithviConfig
from spanwise.pooling_params import PoolingParams
from spanwise.utils import checks

TILES_PER_BATCH = 2
WORKING_BYTES = 64 << 20  # beside the tiles
COPIES_OF_A_TILE = 4
GDAL_SETTINGS = {"GDAL_CACHEMAX": 96 << 20}  # by default its cache grows to 5% of the machine's memory
TYPICAL_REFLECTANCE = 0.1

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)  # the summary reports it instead


class Job:
    """One scene on its way to a mask or to embeddings. Making it reads only headers, and it must be closed.

    Call `start`. Then, until `next_prompts` returns none, encode those with `params` and pass the results to `write`.
    Finish with `commit`. `done` and `total` count tiles. A server passes the one `folder` that GDAL may read in.
    """

    def __init__(
        self, pooler: Pooler, sources: Sequence[Path], output: Path, options: SceneOptions, folder: Path | None = None
    ) -> None:
        if not isinstance(pooler.model, Prithvi):
            raise InvalidInputError(f"{pooler.name} does not take scenes: use a Prithvi checkpoint.", "model")
        self._config = config = pooler.model.config
        self._options = options = _settled(options, config)
        self._output, self._tile = output, options.tile or config.tile
        self.params = PoolingParams(task=options.pooling_task and "token_embed")
        self._wanted = wanted_bands(config.band_names, config.bands)
        self._selector = Selector(self._wanted, config.dates, options)
        self._pending: list[SceneTile] = []
        with contextlib.ExitStack() as closing, _gdal():
            opener = ConfinedOpener(closing, folder, options.max_pixels or 0) if folder else Opener(closing)
            self._scene = self._open(sources, opener)
            self._files = OutputFiles()
            closing.callback(self._files.discard)
            self._plan_tiles()
            self._closing = closing.pop_all()

    @property
    def memory_needed(self) -> int:
        """The job's peak memory in bytes. GDAL holds a file's block both compressed and not."""
        planes = len(self._scene.frames) * self._config.bands + self._config.classes
        return WORKING_BYTES + COPIES_OF_A_TILE * 4 * planes * self._tile**2 + 2 * self._scene.block_bytes

    def start(self) -> None:
        """Decides the scale, creates the outputs, and describes all that was decided in `result.summary`."""
        config, options, scene = self._config, self._options, self._scene
        with _gdal():
            self._reflectance = Reflectance(scene, options, config)
            self._coordinates, words = self._where_and_when()
        with _gdal(f"{self._output.name} cannot be written"):
            where, per_patch = (self._files, self._output, scene.grid), options.pooling_task == "token_embed"
            self._writer = (
                EmbeddingWriter(*where, config, len(scene.frames), per_patch)
                if options.pooling_task
                else MaskWriter(*where, config.class_names, options)
            )
        warned = [*self._selector.warnings, *self._reflectance.doubts]
        self.result = SceneResult("; ".join([*self._layout(), *words]), list(dict.fromkeys(warned)))
        self._has_warned = False

    def next_prompts(self) -> list[Any]:
        """Prompts for the next tiles that hold data, or none at the end. Empty tiles are written without the model."""
        grid, prompts, self._pending = self._scene.grid, [], []
        for down, across in self._tiles:
            with _gdal():
                pixels = self._scene.read(down.pixels(self._tile, grid.height), across.pixels(self._tile, grid.width))
            reflectance = self._reflectance.of(pixels)
            tile = SceneTile(down, across, pixels.valid, pixels.cloudy, self._colours(reflectance[-1]))
            if not (tile.valid & ~tile.cloudy)[tile.kept].any():
                self._write(tile, None)
                continue
            self._pending.append(tile)
            prompts.append({"multi_modal_data": {"pixel_values": self._input(reflectance, tile), **self._coordinates}})
            if len(prompts) == TILES_PER_BATCH:
                break
        if not self._has_warned and (warning := self._reflectance.warning(is_final=not prompts)):
            self.result.warnings.append(warning)
            self._has_warned = True
        return prompts

    def write(self, results: list[Tensor]) -> None:
        """Writes the model's result for each of the last `next_prompts`."""
        for tile, result in zip(self._pending, results, strict=True):
            _check_finite(result)
            self._write(tile, result)

    def commit(self) -> None:
        """Completes `result` and the outputs, and moves those to their destinations."""
        with _gdal(f"{self._output.name} cannot be written"):
            self._writer.finish(self.result)
            self._files.commit()

    def close(self) -> None:
        """Closes the scene, and removes any outputs that were not committed."""
        self._closing.close()

    def _open(self, sources: Sequence[Path], opener: Opener) -> Scene:
        rasters, products, bands = Finder(opener).rasters(sources), Products(opener.may_read), []
        for path, was_listed in rasters.items():
            if not (is_output(file := opener.open(path)) and len(rasters) > 1):  # an earlier run left it in the folder
                bands += describe_bands(file, path, was_listed, products, self._config.bands)
        if not bands:
            raise InvalidInputError("The scene's files are all earlier outputs: name a scene's bands.", "data")
        check_destinations([*sources, *opener.paths, *products.read], self._output, self._options)
        return Scene(self._selector.frames(bands), self._options)

    def _plan_tiles(self) -> None:
        grid, options, tile = self._scene.grid, self._options, self._tile
        axes = [stretches(side, tile, options.overlap) for side in (grid.height, grid.width)]
        self._tiles, self.done, self.total = itertools.product(*axes), 0, len(axes[0]) * len(axes[1])
        if options.max_pixels and self.total * tile**2 * len(self._scene.frames) > options.max_pixels:
            message = f"The scene is too large: send at most {options.max_pixels} pixels, in whole tiles of all dates."
            raise InvalidInputError(message, "data")

    def _layout(self) -> list[str]:
        """What is read and how it is scaled, in words."""
        grid, frames = self._scene.grid, self._scene.frames
        first, clouds = frames[0].bands, frames[0].clouds
        by_place = (str(band.index - 1) if band.file.count > 1 else checks.quoted(band.path.name) for band in first)
        labels = (band.label if band.name else place for band, place in zip(first, by_place, strict=True))
        parts = [
            f"{grid.width} × {grid.height} pixels in {self.total} tile{'s' * (self.total > 1)}",
            f"bands {','.join(labels)} {self._selector.how}",
            self._reflectance.decisions,
            f"statistics {self._config.statistics_source}",
        ]
        if len(files := dict.fromkeys(frame.bands[0].path.name for frame in frames)) > 1:
            parts.append("images in the order " + ", ".join(map(checks.quoted, files)))
        if clouds:
            parts.append(f"clouds masked by {clouds.label}" if self._options.clouds else "clouds not masked")
        return parts

    def _where_and_when(self) -> tuple[dict[str, Tensor], list[str]]:
        """The coordinates that every tile gets, as the publishers' inference code sends them, and the same in words."""
        config, coordinates = self._config, {}
        words = ["no location used", "no date known" if config.dated else "no date used by this model"]
        if config.located and (centre := self._scene.grid.centre()):
            coordinates["location_coords"] = torch.tensor([centre], dtype=torch.float16)  # longitude first
            words[0] = "centre at longitude {:.3f}, latitude {:.3f}".format(*centre)
        dates = [frame.date for frame in self._scene.frames if frame.date]
        if config.dated and len(dates) == len(self._scene.frames):
            days = [(date.year, date.timetuple().tm_yday) for date in dates]
            coordinates["temporal_coords"] = torch.tensor([days], dtype=torch.float32)
            words[1] = "taken on " + ", ".join(map(str, dates))
        return coordinates, words

    def _input(self, reflectance: NDArray[np.float32], tile: SceneTile) -> Tensor:
        """Normalises a tile's reflectance, `[dates, bands, tile, tile]`, into `[1, bands, dates, height, width]`."""
        config = self._config
        means, deviations = (np.array(own, np.float32)[:, None, None] for own in (config.means, config.deviations))
        with np.errstate(over="ignore", invalid="ignore"):
            normalised = (reflectance * np.float32(config.reflectance_unit or 1) - means) / deviations
        _check_finite(pixels := torch.from_numpy(normalised * tile.valid))  # missing pixels get the mean
        if config.resize and not self._options.pooling_task:
            pixels = functional.interpolate(pixels, config.resize, mode="bilinear")
        return pixels.transpose(0, 1)[None].contiguous()

    def _colours(self, reflectance: NDArray[np.float32]) -> NDArray[np.float32]:
        """The bands to draw a preview in. Values that are not reflectance are scaled by their means."""
        wanted, config = self._wanted, self._config
        shown = [wanted.index(name) if name in wanted else 0 for name in ("RED", "GREEN", "BLUE")]
        if config.reflectance_unit is not None:
            return reflectance[shown]
        means = np.abs(np.array(config.means, np.float32))[shown, None, None]
        return np.asarray(reflectance[shown] * TYPICAL_REFLECTANCE / np.maximum(means, 1e-6))

    def _write(self, tile: SceneTile, result: Tensor | None) -> None:
        with _gdal(f"{self._output.name} cannot be written"):
            self._writer.write(tile, result)
        self.done += 1


def _settled(options: SceneOptions, config: PrithviConfig) -> SceneOptions:
    """The options with the checkpoint's task and tile size in place of any that are unset. Refuses what cannot be."""
    if config.means is None:
        raise InvalidInputError(
            f"The statistics that the model was trained with are unknown, as {config.statistics_source}"
            ': pass them in hf_overrides, as {"means": [...], "stds": [...]}.',
            "model",
        )
    task = options.pooling_task or (None if config.classes else "token_embed")
    options = replace(options, pooling_task=task, tile=options.tile or config.tile)
    if (options.tile or 0) > config.longest_side:
        raise InvalidInputError(f"tile is too large: make it at most {config.longest_side}.", "tile")
    if task is None:
        return options
    for name in (name for name in OUTPUT_FILES if getattr(options, name)):
        raise InvalidInputError(f"{name} needs classes, and this run gives embeddings: leave it out.", name)
    for name, unit in (("tile", config.side_unit), ("overlap", 2 * config.patch)):
        if getattr(options, name) % unit:
            raise InvalidInputError(f"{name} would cut patches in two: make it a multiple of {unit}.", name)
    return options


def _check_finite(tensor: Tensor) -> None:
    if not tensor.isfinite().all():
        raise InvalidInputError("The scene holds values too large for the model: check scale and nodata.", "scale")


@contextlib.contextmanager
def _gdal(failure: str = "The scene cannot be read as a whole GeoTIFF, JPEG 2000 or VRT file") -> Iterator[None]:
    """Applies GDAL's settings, and turns its errors into `InvalidInputError`."""
    try:
        with rasterio.Env(**GDAL_SETTINGS):
            yield
    except (RasterioError, CPLE_BaseError, OSError, UnicodeError) as error:
        raise InvalidInputError(f"{failure}: {error.__cause__ or error}", "data") from error
