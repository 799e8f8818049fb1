"""Turns a scene's stored values into reflectance, and warns if the result is implausible."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from spanwise.geo.bands import Band
from spanwise.geo.metadata import Scaling
from spanwise.geo.options import SceneOptions
from spanwise.geo.scene import Pixels, Scene
from spanwise.models.vision.prithvi_config import PrithviConfig

SAMPLE_PIXELS = 1 << 20
USUAL_SCALE = 1e-4
LANDSAT_SCALE, LANDSAT_OFFSET = 2.75e-5, -0.2  # of Collection 2's surface reflectance, where 0 is stored as 7,273
LEAST_LANDSAT_MEAN = 6500
PLAUSIBLE = (-0.05, 1.6)  # atmospheric correction overshoots a little, and snow and cloud can pass 1
MOST_IMPLAUSIBLE = 0.1
LEAST_MEAN = 0.002
MOST_DEVIATIONS = 5
DARK, FEWEST_DARK = 0.09, 1e-4  # with Sentinel-2's offset left in, nothing is darker than 0.1


class Reflectance:
    """The scale and offset of each band of each date: as given, else as declared, else by the size of the values.

    Some models take another quantity than reflectance. For those, no scale is guessed.
    """

    def __init__(self, scene: Scene, options: SceneOptions, config: PrithviConfig) -> None:
        self._scene, self._options, self._config = scene, options, config
        self._is_reflectance = config.reflectance_unit is not None
        self.doubts: list[str] = []
        """Warnings about the choice of scale, which are known before any tile is read."""
        chosen = [[self._scaling(band, at) for band in frame.bands] for at, frame in enumerate(scene.frames)]
        numbers = np.array([[(own.scale, own.offset) for own in frame] for frame in chosen], np.float32)
        self._scales, self._offsets = np.moveaxis(numbers, 2, 0)[..., None, None]
        words = (f"scale {own.scale:g}, offset {own.offset:g}, {own.source}" for frame in chosen for own in frame)
        self.decisions = "; ".join(dict.fromkeys(words))
        self._is_declared = any(band.scaling.source for frame in scene.frames for band in frame.bands)
        self._count = self._implausible = self._dark = 0
        self._total = 0.0

    def of(self, pixels: Pixels) -> NDArray[np.float32]:
        """The pixels' reflectance, `[dates, bands, height, width]`. It is also tallied for `warning`."""
        with np.errstate(over="ignore"):
            reflectance: NDArray[np.float32] = pixels.values * self._scales + self._offsets
        seen = reflectance[..., pixels.valid]
        self._count += seen.size
        self._total += float(seen.sum(dtype=np.float64))
        self._implausible += int(np.count_nonzero((seen < PLAUSIBLE[0]) | (seen > PLAUSIBLE[1])))
        self._dark += int(np.count_nonzero(seen < DARK))
        return reflectance

    def warning(self, is_final: bool) -> str | None:
        """What is implausible about the reflectance so far. Before the end, a few bright tiles prove nothing."""
        if self._count < (1 if is_final else SAMPLE_PIXELS):
            return None
        share, mean = self._implausible / self._count, self._total / self._count
        if not self._is_reflectance:
            return self._units_warning(mean)
        may_lack_offset = self._options.offset is None and not self._is_declared and (self._scales < 1).all()
        if share > MOST_IMPLAUSIBLE:
            fault = f"{share:.0%} of it is outside {PLAUSIBLE[0]} to {PLAUSIBLE[1]}"
        elif is_final and not LEAST_MEAN < mean < 1:
            fault = f"it averages {mean:.2g}"
        elif is_final and may_lack_offset and self._dark < FEWEST_DARK * self._count:
            return (
                f"The reflectance is implausible for a clear scene, as no band goes below {DARK}. Sentinel-2 products "
                "since 2022 add 1000 to each value: give the product's folder, or set offset to -0.1."
            )
        else:
            return None
        return f"The reflectance is implausible, as {fault} ({self.decisions}): check scale and offset."

    def _units_warning(self, mean: float) -> str | None:
        usual, deviation = np.mean(self._config.means or 0), np.max(self._config.deviations or 1)
        if abs(mean - usual) < MOST_DEVIATIONS * deviation and not (self._is_declared and not self._options.scale):
            return None
        return (
            f"The model takes values in its data set's own units, which average {usual:.3g}, and not reflectance. "
            f"The scene's average {mean:.3g}: convert it, or set scale and offset."
        )

    def _scaling(self, band: Band, date: int) -> Scaling:
        """The band's own scaling, with a guess for what it lacks, and then whatever was given in its place."""
        given, (scale, offset, source) = self._options, band.scaling
        if scale is not None:
            source = f"from {source}"
            if given.scale and offset and given.offset is None and not math.isclose(given.scale, scale, rel_tol=1e-3):
                self.doubts.append(f"The scale is given, and the offset {offset:g} is still {source}: set it too.")
        elif given.scale or not self._is_reflectance:
            offset, source = offset * (given.scale or 1), "as stored"
        else:
            scale, guessed_offset, source = self._guess(band, self._means[date])
            offset = offset * (scale or 1) or guessed_offset
        if given.scale and given.offset is not None:
            source = "as given"
        elif given.scale or given.offset is not None:
            source = f"the {'scale' if given.scale else 'offset'} as given, and otherwise {source}"
        return Scaling(given.scale or scale or 1.0, offset if given.offset is None else given.offset, source)

    def _guess(self, band: Band, mean: float) -> Scaling:
        why = f"guessed as the values average {mean:.4g}" if np.isfinite(mean) else "as no pixel holds data"
        dtype = np.dtype(band.file.dtypes[band.index - 1])
        if dtype.kind == "u" and "(Raw)" in band.path.name:  # the Copernicus Browser stretches 0 to 1 over the type
            self.doubts.append(f"The Browser's {dtype} files declare no scale: for exact values, download floats.")
            return Scaling(1 / np.iinfo(dtype).max, 0.0, "guessed from the Copernicus Browser's name")
        if dtype.itemsize == 1:
            self.doubts.append("The scene has 8-bit values, which may be a picture's, and declares no scale: set it.")
        if mean > LEAST_LANDSAT_MEAN and (band.label.upper().startswith("SR_B") or "_SR_B" in band.path.name):
            return Scaling(LANDSAT_SCALE, LANDSAT_OFFSET, f"Landsat's, {why}")
        return Scaling(USUAL_SCALE if mean > 1 else 1.0, 0.0, why)

    @functools.cached_property
    def _means(self) -> NDArray[np.float64]:
        """Each date's mean stored value, over the scene's first million valid pixels."""
        totals, count = np.zeros(len(self._scene.frames)), 0
        for pixels in self._scene.strips():
            totals += pixels.values.sum((2, 3), dtype=np.float64).mean(1)
            if (count := count + int(pixels.valid.sum())) >= SAMPLE_PIXELS:
                break
        return totals / count if count else totals + np.nan
