"""Segments one scene tile by tile. The caller runs each tile through the model, offline or in a server."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import torch
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from torch import Tensor
from torch.nn import functional

from spanwise.core.errors import InvalidInputError
from spanwise.geo.options import SceneOptions
from spanwise.geo.output_files import OutputFiles
from spanwise.geo.scene import Scene
from spanwise.geo.tiling import Stretch, stretches
from spanwise.loading.pooler import Pooler
from spanwise.models.vision.prithvi import LONGEST_SIDE, Prithvi

TILES_PER_BATCH = 2
WORKING_BYTES = 96 << 20  # for one window of the scene and one batch of tiles
GDAL_SETTINGS = {"GDAL_CACHEMAX": 64 << 20}  # by default its cache grows to 5% of the machine's memory
SEALED_SETTINGS = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_PAM_ENABLED": "NO"}  # read no sidecar files

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)  # `Job.decisions` reports it instead


class Job:
    """The segmentation of one scene into a mask.

    Call `open`. Then, until `next_prompts` returns none, encode those prompts and pass the results to `write`. Finish
    with `commit`, and always call `close`. `done` and `total` count tiles.
    """

    def __init__(
        self, pooler: Pooler, source: Path, mask: Path, options: SceneOptions, name: str | None = None
    ) -> None:
        if not isinstance(pooler.model, Prithvi):
            raise InvalidInputError(f"{pooler.name} does not segment scenes: use a Prithvi checkpoint.", "model")
        self._config, self._options, self._paths = pooler.model.config, options, (source, mask)
        self._name = name or str(source)
        self._closing = contextlib.ExitStack()
        self._pending: list[tuple[Stretch, Stretch, Any, Any]] = []
        self.done = 0

    def memory_needed(self) -> int:
        """The job's peak memory in bytes, from the scene's header. GDAL holds a TIFF block both compressed and not."""
        with self._gdal():
            scene = Scene(self._paths[0], self._name, self._options, self._config.bands)
            scene.file.close()
        return WORKING_BYTES + 2 * scene.block_bytes

    def open(self) -> None:
        """Opens the scene, decides its bands and scale, creates the outputs, and describes all that in `decisions`."""
        options, config = self._options, self._config
        if len(config.means) != config.bands:
            raise InvalidInputError("The checkpoint gives no means and stds for its bands.", "model")
        if options.tile > LONGEST_SIDE:
            raise InvalidInputError(f"tile is too large: make it at most {LONGEST_SIDE}.", "tile")
        with self._gdal():
            self._scene = scene = Scene(self._paths[0], self._name, options, config.bands)
            self._closing.callback(scene.file.close)
            self._scale, why = scene.decide_scale()
            self._centre = scene.centre() if config.located else None
            self._outputs = OutputFiles(scene, options)
            self._closing.callback(self._outputs.discard)
            self._outputs.open(self._paths[1], config.classes)
        axes = [stretches(side, options.tile, options.overlap) for side in (scene.height, scene.width)]
        self._tiles, self.total = itertools.product(*axes), len(axes[0]) * len(axes[1])
        place = (
            "centre at longitude {:.3f}, latitude {:.3f}".format(*self._centre) if self._centre else "no location used"
        )
        self.decisions = (
            f"{scene.width} × {scene.height} pixels in {self.total} tiles; bands {','.join(map(str, scene.bands))}; "
            f"scale {self._scale:g}, {why}; offset {options.offset:g}; {place}"
        )

    def next_prompts(self) -> list[Any]:
        """Prompts for the next tiles that hold data, or none at the end. Empty tiles are written without the model."""
        scene, tile, self._pending = self._scene, self._options.tile, []
        with self._gdal():
            for down, across in self._tiles:
                values, valid = scene.read(down.pixels(tile, scene.height), across.pixels(tile, scene.width))
                reflectance = values * np.float32(self._scale) + np.float32(self._options.offset)
                if valid[down.kept, across.kept].any():
                    self._pending.append((down, across, reflectance, valid))
                else:
                    self._write_tile(
                        down, across, reflectance, valid, np.zeros((self._config.classes, tile, tile), np.float32)
                    )
                if len(self._pending) == TILES_PER_BATCH:
                    break
        return [
            {"multi_modal_data": self._model_inputs(reflectance, valid)} for _, _, reflectance, valid in self._pending
        ]

    def write(self, results: list[Tensor]) -> None:
        """Writes the model's logits, `[1, classes, height, width]` for each of the last `next_prompts`."""
        with self._gdal():
            for waiting, logits in zip(self._pending, results, strict=True):
                if not logits.isfinite().all():
                    raise InvalidInputError(
                        f"{self._name} holds values too large for the model: check the scale.", "scale"
                    )
                self._write_tile(
                    *waiting, functional.interpolate(logits, self._options.tile, mode="nearest")[0].numpy()
                )

    def commit(self) -> None:
        """Moves the finished outputs to their destinations."""
        with self._gdal("The mask cannot be written"):
            self._outputs.commit()

    def close(self) -> None:
        """Closes the scene, and removes any outputs that were not committed."""
        self._closing.close()

    def _model_inputs(self, reflectance: Any, valid: Any) -> dict[str, Tensor]:
        """Normalises a tile's reflectance, `[bands, tile, tile]`, and adds the scene's location."""
        config = self._config
        means, deviations = (
            np.array(values, np.float32)[:, None, None] for values in (config.means, config.deviations)
        )
        pixels = torch.from_numpy((reflectance - means) / deviations * valid)  # missing pixels get the mean
        if config.resize:
            pixels = functional.interpolate(pixels[None], config.resize, mode="bilinear")
        # Longitude first, in float16, as the publishers' inference code sends it.
        location = {"location_coords": torch.tensor([self._centre], dtype=torch.float16)} if self._centre else {}
        return {"pixel_values": pixels, **location}

    def _write_tile(self, down: Stretch, across: Stretch, reflectance: Any, valid: Any, logits: Any) -> None:
        """Writes the part of a tile that its neighbours do not cover. `logits` is `[classes, tile, tile]`."""
        kept = np.s_[..., down.kept, across.kept]
        self._outputs.write(down.first, across.first, logits[kept], valid[kept], reflectance[kept])
        self.done += 1

    @contextlib.contextmanager
    def _gdal(self, failure: str | None = None) -> Iterator[None]:
        """Applies GDAL's settings and turns its errors into `InvalidInputError`. A server reads no sidecar files."""
        try:
            with rasterio.Env(**GDAL_SETTINGS, **(SEALED_SETTINGS if self._options.max_pixels else {})):
                yield
        except (RasterioError, OSError) as error:
            cause = str(error.__cause__ or error).replace(str(self._paths[0].resolve()), self._paths[0].name)
            raise InvalidInputError(
                f"{failure or f'{self._name} cannot be read as a whole GeoTIFF'}: {cause}", "data"
            ) from error
