"""Opens rasters with GDAL: freely for a user's own files, and within one folder for a server's requests."""

import contextlib
import math
import os
import re
import tempfile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio
from rasterio.errors import RasterioIOError
from rasterio.io import DatasetReader

from spanwise.core.errors import InvalidInputError
from spanwise.geo.metadata import MAX_METADATA_BYTES
from spanwise.geo.options import MAX_FILES
from spanwise.geo.output_files import is_output
from spanwise.utils import checks

MAX_BLOCK_BYTES = 1 << 30
WORLD_FILES = (".tfw", ".tifw", ".j2w", ".wld")
_VRT_NAMES = frozenset(  # what gdalbuildvrt and gdal_translate write. GDAL reads an attribute as it does an element.
    """VRTDataset rasterXSize rasterYSize SRS dataAxisToSRSAxisMapping coordinateEpoch GeoTransform Metadata MDI key
    domain VRTRasterBand dataType band blockXSize blockYSize Description NoDataValue HideNoDataValue ColorInterp Offset
    Scale UnitType MaskBand SimpleSource ComplexSource AveragedSource resampling SourceFilename relativeToVRT shared
    SourceBand SourceProperties SrcRect DstRect xOff yOff xSize ySize NODATA UseMaskBand ScaleOffset ScaleRatio
    ColorTable Entry c1 c2 c3 c4 CategoryNames Category OverviewList name""".lower().split()
)


class Opener:
    """Opens a user's own rasters, in any format that GDAL reads. `closing` closes them."""

    def __init__(self, closing: contextlib.ExitStack) -> None:
        self._closing = closing
        self.paths: list[Path] = []
        """The user's files that the scene is read from, with a VRT's sources. No output may replace one."""

    def may_read(self, path: Path) -> bool:
        return True

    def open(self, path: Path) -> Any:
        file = self._closing.enter_context(self._open(path))
        if not file.count or any(dtype.startswith("complex") for dtype in file.dtypes):
            held = "complex numbers" if file.count else "no bands of its own"
            raise InvalidInputError(f"{path.name} holds {held}: use a raster of reflectances.", "data")
        return file

    def scratch(self) -> Path:
        """A new temporary folder, which lasts as long as the files are open."""
        return Path(self._closing.enter_context(tempfile.TemporaryDirectory(prefix="spanwise-"))).resolve()

    def _open(self, path: Path) -> Any:
        file = rasterio.open(path)
        self.paths += [] if is_output(file) else map(Path, file.files)
        return file


class ConfinedOpener(Opener):
    """Opens GeoTIFF, JPEG 2000 and plain VRT files, such that GDAL reads nothing outside `folder`.

    GDAL follows names in VRTs, sidecars and even a TIFF's tags, and those can be any file or URL. So it is given a link
    to the raster in a private folder, beside links to the few sidecars that were checked, and a VRT is rewritten to
    name such links.
    """

    def __init__(self, closing: contextlib.ExitStack, folder: Path, max_pixels: int) -> None:
        super().__init__(closing)
        self._folders, self._max_pixels = [folder.resolve()], max_pixels
        self._private = super().scratch()
        self._links: dict[Path, Path] = {}

    def may_read(self, path: Path) -> bool:
        return any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in self._folders)

    def scratch(self) -> Path:
        self._folders.append(super().scratch())
        return self._folders[-1]

    def _open(self, path: Path) -> Any:
        if (vrt := read_vrt(self._allowed(path))) is None:
            return self._checked(self._link(path), path.name)
        for element in vrt.iter():
            for name in (element.tag, *element.attrib):
                if name.lower() not in _VRT_NAMES or (name != "SourceFilename" and name.lower() == "sourcefilename"):
                    raise _refusal(path.name, f"uses {checks.quoted(name)}")
            if "SourceFilename" in element.attrib or element.get("domain", "").lower() == "overviews":
                raise _refusal(path.name, "names a file in an unusual way")
        for element in vrt.iter("SourceFilename"):
            link = self._link(vrt_source(path, element))
            element.clear()
            element.text = str(link)
        return self._checked(ElementTree.tostring(vrt, "unicode"), path.name, ["VRT"])

    def _link(self, path: Path) -> Path:
        """A link to a raster in the private folder, with its sidecars beside it."""
        if path not in self._links:
            if len(self._links) >= MAX_FILES:
                raise InvalidInputError(f"The scene has over {MAX_FILES} files: send those of one place.", "data")
            link = self._private / f"{len(self._links)}{re.sub(r'[^.a-zA-Z0-9]', '', path.suffix)}"
            link.symlink_to(self._allowed(path))
            beside = [(Path(f"{path}{suffix}"), Path(f"{link}{suffix}")) for suffix in (".aux.xml", ".msk")]
            beside += [(path.with_suffix(suffix), link.with_suffix(suffix)) for suffix in WORLD_FILES]
            for sidecar, own in beside:
                if os.path.lexists(sidecar) and own != link:
                    own.symlink_to(self._allowed(sidecar))
                    if own.suffix == ".msk":
                        self._checked(own, sidecar.name).close()
            self._checked(link, path.name).close()
            self._links[path] = link
        return self._links[path]

    def _allowed(self, path: Path) -> Path:
        if not self.may_read(path) or not os.path.isfile(path):
            message = f"{checks.quoted(path.name)} is not a file that the server may use: it must lie in the scene's"
            raise InvalidInputError(f"{message} upload, or under --allowed-local-media-path.", "data")
        return path.resolve()

    def _checked(self, source: Path | str, name: str, drivers: list[str] | None = None) -> Any:
        try:
            file = DatasetReader(str(source), driver=drivers or ["GTiff", "JP2OpenJPEG"])
        except RasterioIOError as error:
            message = f"{checks.quoted(name)} cannot be read as a whole GeoTIFF, JPEG 2000 or VRT file: send one."
            raise InvalidInputError(message, "data") from error
        with contextlib.ExitStack() as closing:
            closing.callback(file.close)
            if file.tags(ns="OVERVIEWS"):
                raise _refusal(name, "names another file for its overviews")
            if file.width * file.height > self._max_pixels or block_bytes(file) > MAX_BLOCK_BYTES:
                message = (
                    f"{checks.quoted(name)} is too large: send at most {self._max_pixels} pixels, in blocks of 1 GiB."
                )
                raise InvalidInputError(message, "data")
            closing.pop_all()
        return file


def block_bytes(file: Any) -> int:
    """The decoded size of one of a file's blocks (a strip or an internal tile), in all its bands."""
    sizes = (16 if dtype.startswith("complex") else np.dtype(dtype).itemsize for dtype in file.dtypes)
    return sum(math.prod(shape) * size for shape, size in zip(file.block_shapes, sizes, strict=True))


def read_vrt(path: Path) -> ElementTree.Element | None:
    """A VRT's XML, or None if the file is not one."""
    with path.open("rb") as file:
        if b"<VRTDataset" not in file.read(1024).partition(b"\0")[0]:  # as GDAL tells them
            return None
    try:
        if path.stat().st_size <= MAX_METADATA_BYTES:
            return ElementTree.parse(path).getroot()
        cause = f"it is over {MAX_METADATA_BYTES >> 20} MiB"
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        cause = str(error)
    raise InvalidInputError(f"{path.name} cannot be read as a VRT ({cause}): make it again.", "data")


def vrt_source(vrt: Path, element: ElementTree.Element) -> Path:
    """The path in a VRT's `SourceFilename` element."""
    return (vrt.parent if element.get("relativeToVRT") == "1" else Path.cwd()) / (element.text or "")


def _refusal(name: str, reason: str) -> InvalidInputError:
    remedy = "send a GeoTIFF, or a VRT as gdalbuildvrt writes it"
    return InvalidInputError(f"{checks.quoted(name)} {reason}, which the server does not allow: {remedy}.", "data")
