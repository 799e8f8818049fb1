"""What a band's tags, its product's metadata and its file's name declare: how it is scaled, and when it was taken."""

import contextlib
import datetime
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from spanwise.core.errors import InvalidInputError
from spanwise.geo.band_names import SENTINEL_STACKS

MAX_METADATA_BYTES = 16 << 20
DATE_TAGS = (
    *("PRODUCT_START_TIME", "DATATAKE_1_DATATAKE_SENSING_START", "SENSING_TIME", "SENSING_DATE"),
    *("DATE_ACQUIRED", "ACQUISITION_DATE", "ACQUISITIONDATETIME", "DATETIME", "DATE"),
)
"""TIFFTAG_DATETIME is not among them, as it tells when the file was written."""
SENSOR_TAGS = ("DATATAKE_1_SPACECRAFT_NAME", "SPACECRAFT_NAME", "SPACECRAFT_ID", "PLATFORM", "LANDSAT_PRODUCT_ID")
_SAFE_FOLDER = re.compile(r"R\d\dm|IMG_DATA|GRANULE")
_DATES = {
    "%Y%m%d": re.compile(r"(?<!\d)((?:19[7-9]|20\d)\d)([-_./]?)(\d\d)\2(\d\d)(?:\d{6})?(?!\d)"),
    "%Y%j": re.compile(r"(?:\.T\d\d[A-Z]{3}\.|doy|(?<!\d)(?=\d{7}T\d{6}))(20\d\d)()(\d{3})()(?!\d)"),  # as in HLS
}


class Scaling(NamedTuple):
    """Reflectance is value × scale + offset. Without a scale, the offset is in the units of the values."""

    scale: float | None = None
    offset: float = 0.0
    source: str = ""
    """What declares it, in words."""


class Product(NamedTuple):
    """A product's metadata file. In all such products, a stored 0 means no data."""

    scalings: dict[str, Scaling]
    """By normalised band name."""
    date: datetime.date | None


def tagged_scaling(scale: float, offset: float, tags: Mapping[str, str]) -> Scaling:
    """From GDAL's scale and offset, or else from the tags that NetCDF tools and GDAL's Sentinel-2 driver leave."""
    if (scale, offset) == (1, 0):
        if counts := _number(tags, "BOA_QUANTIFICATION_VALUE", "QUANTIFICATION_VALUE"):
            scale, offset = 1 / counts, _number(tags, "BOA_ADD_OFFSET", "RADIO_ADD_OFFSET") / counts
        else:
            scale, offset = _number(tags, "SCALE_FACTOR") or 1, _number(tags, "ADD_OFFSET")
    return Scaling() if (scale, offset) == (1, 0) else Scaling(None if scale == 1 else scale, offset, "its tags")


def first_date(texts: Iterable[str]) -> datetime.date | None:
    """The first date in these tags or names, as in 2023-01-05, 20230105T101401 or HLS's 2023005T101401."""
    for text in texts:
        for form, pattern in _DATES.items():
            for year, _, first, second in pattern.findall(text[:256]):
                with contextlib.suppress(ValueError):
                    return datetime.datetime.strptime(year + first + second, form).date()
    return None


def product_folder(path: Path) -> Path:
    """The top of the Sentinel-2 `.SAFE` tree that a file lies in, or else the file's own folder."""
    folder = path.parent
    while _SAFE_FOLDER.fullmatch(folder.name) or folder.parent.name == "GRANULE":
        folder = folder.parent
    return folder


class Products:
    """Finds the metadata of the product that a band's file was delivered in, and reads each such file once."""

    def __init__(self, may_read: Callable[[Path], bool]) -> None:
        self._may_read = may_read
        self.read: dict[Path, Product] = {}

    def of(self, band: Path) -> Product | None:
        for own in (band, Path(os.path.realpath(band))):
            landsat_id = re.sub(r"(?:_SR)?_B\d+$", "", own.stem)
            candidates = [own.with_name(f"{landsat_id}_MTL.{suffix}") for suffix in ("txt", "xml", "json")]
            candidates += [product_folder(own) / f"MTD_MSIL{level}.xml" for level in ("2A", "1C")]
            for path in (path for path in candidates if self._may_read(path) and os.path.isfile(path)):
                self.read[path] = self.read.get(path) or _read_product(path)
                return self.read[path]
        return None


def _read_product(path: Path) -> Product:
    try:
        if path.stat().st_size > MAX_METADATA_BYTES:
            raise ValueError(f"it is over {MAX_METADATA_BYTES >> 20} MiB")
        return _landsat(path) if "_MTL." in path.name else _sentinel(path)
    except (ValueError, LookupError, ArithmeticError, ElementTree.ParseError) as error:
        message = f"The product's metadata, {path.name}, is damaged ({error}): download it again, or remove it."
        raise InvalidInputError(message, "data") from error


def _sentinel(path: Path) -> Product:
    """Since processing baseline 04.00, each band has an offset in counts. `band_id` counts all 13 bands from 0."""
    root = ElementTree.parse(path).getroot()
    counts = root.findtext(".//{*}BOA_QUANTIFICATION_VALUE") or root.findtext(".//{*}QUANTIFICATION_VALUE")
    scale = 1 / float(counts or root.findtext(".//{*}L2A_BOA_QUANTIFICATION_VALUE") or "no quantification value")
    elements = [*root.iterfind(".//{*}BOA_ADD_OFFSET"), *root.iterfind(".//{*}RADIO_ADD_OFFSET")]
    offsets = {int(element.attrib["band_id"]): float(element.text or "") for element in elements}
    scalings = {
        name: Scaling(scale, offsets.get(band_id, 0) * scale, path.name)
        for band_id, name in enumerate(SENTINEL_STACKS[13])
    }
    return Product(scalings, first_date([root.findtext(".//{*}PRODUCT_START_TIME") or ""]))


def _landsat(path: Path) -> Product:
    """The text, XML and JSON forms differ only in the marks between a key and its value."""
    text = path.read_bytes().decode("latin-1")

    def values(key: str, within: str = text) -> list[str]:
        return re.findall(rf'\b{key}[\s=>":]+([-+\d][-+.\dEe]*)', within)

    # A Level 2 product repeats the keys of Level 1, whose values still need dividing by the sun's elevation.
    _, is_level_2, level_2 = text.partition("LEVEL2_SURFACE_REFLECTANCE_PARAMETERS")
    sun = 1 if is_level_2 else math.sin(math.radians(float(values("SUN_ELEVATION")[0])))
    scalings = {}
    for number in range(1, 10):
        scale, offset = (values(f"REFLECTANCE_{key}_BAND_{number}", level_2 or text) for key in ("MULT", "ADD"))
        if scale:
            scalings[f"B{number}"] = Scaling(float(scale[0]) / sun, float(offset[0]) / sun, path.name)
    if not scalings:
        raise ValueError("it gives no REFLECTANCE_MULT_BAND values")
    return Product(scalings, first_date(values("DATE_ACQUIRED")))


def _number(tags: Mapping[str, str], *names: str) -> float:
    """The first of these tags that holds a number, or 0."""
    for name in names:
        with contextlib.suppress(KeyError, ValueError):
            return float(tags[name])
    return 0.0
