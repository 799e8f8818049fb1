"""Describes each band of a file by what the file, its name and its product declare."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import RasterioIOError

from spanwise.geo import metadata
from spanwise.geo.band_names import TERRAIN_BANDS, band_name, declared_sensor, only_counts
from spanwise.geo.grid import Grid
from spanwise.geo.metadata import Products, Scaling
from spanwise.geo.opening import read_vrt, vrt_source
from spanwise.utils import checks

NAME_TAGS = ("BANDNAME", "BAND_NAME", "COMMON_NAME", "LONG_NAME", "NAME", "DESCRIPTION")
USUAL_NODATA = -9999
MAX_LABEL = 40
UNNAMED = "unnamed"


@dataclass(frozen=True, eq=False)
class Band:
    file: Any
    path: Path
    index: int
    """Counted from 1, as GDAL does."""
    alpha: int | None
    """The index of the file's alpha band."""
    grid: Grid
    pixel_size: float
    was_listed: bool
    """Whether its file was found in a folder, and not named by the user."""
    label: str
    """Its name as the file spells it, for messages."""
    name: str | None
    """Its normalised name, if it has one that is known."""
    sensor: str | None
    date: datetime.date | None
    scaling: Scaling
    nodata: float | None

    def read(self, window: Any, nodata: float | None, zero_is_data: bool) -> NDArray[np.float32]:
        """The stored values in a window of the band's own grid, with NaN where there are none.

        `nodata` replaces the declared value. With `zero_is_data`, a no-data value of 0 is left for the caller to judge.
        """
        file, value = self.file, self.nodata if nodata is None else nodata
        try:
            stored = file.read(self.index, window=window)
        except RasterioIOError as error:  # on a server, GDAL knows the file by another name
            problem = f"{checks.quoted(self.path.name)} cannot be read as a whole GeoTIFF, JPEG 2000 or VRT file"
            remedy = "download it again, as it may be cut off"
            raise checks.refusal("data", f"{problem} ({error.__cause__ or error})", remedy) from error
        missing = ~np.isfinite(stored) | (stored == USUAL_NODATA)
        flags, skips_value = file.mask_flag_enums[self.index - 1], value == 0 and zero_is_data
        is_declared_mask = MaskFlags.nodata in flags and nodata is None and not skips_value
        if is_declared_mask or not {MaskFlags.all_valid, MaskFlags.nodata} & set(flags):
            missing |= file.read_masks(self.index, window=window) == 0
        with np.errstate(over="ignore"):
            if value is not None and not is_declared_mask and not skips_value:  # GDAL's mask does not know of it
                missing |= stored == value
            if self.alpha:  # GDAL's mask heeds it only in files of two or four bands
                missing |= file.read(self.alpha, window=window) == 0
            return np.where(missing, np.float32(np.nan), stored.astype(np.float32))


def describe_bands(file: Any, path: Path, was_listed: bool, products: Products, wanted: int) -> list[Band]:
    """A file's bands, but for its alpha band. `wanted` is the number of bands that the model takes."""
    shared = _upper(file.tags())
    tags = {index: _upper(file.tags(index)) for index in file.indexes}
    texts = {
        index: description or next((tags[index][key] for key in NAME_TAGS if key in tags[index]), "")
        for index, description in zip(file.indexes, file.descriptions, strict=True)
    }
    is_flagged = file.colorinterp[-1] == ColorInterp.alpha and file.count not in (1, wanted)
    is_data_mask = file.count == 2 and band_name(path.stem)  # as the Copernicus Browser adds to each band's file
    alpha = file.count if (is_flagged or is_data_mask) and not band_name(texts[file.count]) else None
    texts = {index: text for index, text in texts.items() if index != alpha}
    if only_counts(list(texts.values()), wanted):
        texts = dict.fromkeys(texts, "")
    origins, grid, bands = _origins(path, list(texts)), Grid.of(file), []
    pixel_size = grid.pixel_size
    for index, text in texts.items():
        origin, is_as_delivered = origins.get(index, (None, False))
        name, own = band_name(text, origin.stem if origin else ""), shared | tags[index]
        is_delivered_band = is_as_delivered and np.issubdtype(file.dtypes[index - 1], np.integer)
        product = products.of(origin) if origin and is_delivered_band and band_name(origin.stem) else None
        scaling = metadata.tagged_scaling(file.scales[index - 1], file.offsets[index - 1], own)
        if product and not scaling.source:
            scaling = product.scalings.get(name or "", scaling)
        names = [path.name, *([origin.name, metadata.product_folder(origin).name] if origin else [])]
        date = metadata.first_date([text, *(own.get(key, "") for key in metadata.DATE_TAGS)])
        date = date or (product and product.date) or metadata.first_date(names)
        nodata = file.nodatavals[index - 1]
        bands.append(
            Band(
                *(file, path, index, alpha, grid, pixel_size, was_listed),
                label=_label(text, name),
                name=name,
                sensor=declared_sensor(*(own.get(key, "") for key in metadata.SENSOR_TAGS), *names),
                date=None if name in TERRAIN_BANDS else date,
                scaling=scaling,
                nodata=0 if product and nodata is None else nodata,
            )
        )
    return bands


def _origins(path: Path, indexes: list[int]) -> dict[int, tuple[Path, bool]]:
    """For each band that came from a file of its own: that file, and whether the values are still that file's."""
    if (vrt := read_vrt(path)) is None:
        return {indexes[0]: (path, True)} if len(indexes) == 1 else {}
    origins = {}
    for index, band in enumerate(vrt.findall("VRTRasterBand"), 1):
        if (source := band.find("*/SourceFilename")) is not None:
            is_rescaled = any(element.tag in ("ScaleRatio", "ScaleOffset", "LUT") for element in band.iter())
            origins[index] = vrt_source(path, source), not is_rescaled
    return origins if len({origin for origin, _ in origins.values()}) == len(indexes) else {}


def _label(text: str, name: str | None) -> str:
    if text.isprintable() and 0 < len(text) <= MAX_LABEL and "," not in text and band_name(text) == name:
        return text
    return name or UNNAMED


def _upper(tags: Mapping[str, str]) -> dict[str, str]:
    return {key.upper(): value for key, value in tags.items()}
