"""Finds a scene's raster files in what a user names: files, folders, and the archives that products come in."""

import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from spanwise.core.errors import InvalidInputError
from spanwise.geo.band_names import band_name
from spanwise.geo.opening import WORLD_FILES, Opener
from spanwise.geo.options import MAX_FILES

RASTERS = (".tif", ".tiff", ".jp2")
ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")
SIDECARS = (".xml", ".json", ".geojson", ".txt", ".msk", ".ovr", ".jpg", ".jpeg", ".png", *WORLD_FILES)
MAX_ENTRIES = 20_000
MAX_UNPACKED_BYTES = 8 << 30
_METADATA = re.compile(r"MTD_MSIL..\.xml|manifest\.safe|.*_MTL\.(?:txt|xml|json)")
_NOT_IMAGERY = re.compile(r"\..*|__MACOSX|QI_DATA|MSK_.*")  # Sentinel-2 names its quality masks after bands


class Finder:
    """Searches one scene's sources. Its limits hold for all of them together."""

    def __init__(self, opener: Opener) -> None:
        self._opener, self._entries, self._unpacked_bytes = opener, 0, 0

    def rasters(self, sources: Sequence[Path]) -> dict[Path, bool]:
        """The files to read bands from, each with whether it came from a listing, whose order means nothing."""
        rasters: dict[Path, bool] = {}
        for source in (source.absolute() for source in sources):
            if not os.path.isdir(source) and not os.path.isfile(source):
                raise InvalidInputError(f"{source} is not a file or a folder: check the path.", "data")
            if source.is_dir() or _ends_with(source, ARCHIVES):
                rasters |= dict.fromkeys(self._within(source), True)
            elif _METADATA.fullmatch(source.name):  # other programs open a product by this file
                product = re.sub(r"_MTL\..*|^MTD_.*|^manifest.*", "", source.name)
                rasters |= {path: True for path in self._within(source.parent) if product in path.name}
            elif len(sources) == 1 or not _ends_with(source, SIDECARS):  # a shell's * brings those along
                rasters[source] = False
        if not 0 < len(rasters) <= MAX_FILES:
            raise InvalidInputError(f"The scene has {len(rasters)} raster files: give from 1 to {MAX_FILES}.", "data")
        return rasters

    def _within(self, source: Path) -> list[Path]:
        """The rasters that are named after bands, or else all of them, or else those in a folder's archives."""
        files = list(self._walk(source if source.is_dir() else self._unpacked(source)))
        rasters = [path for path in files if _ends_with(path, RASTERS)]
        if not rasters and source.is_dir():
            archives = (path for path in files if _ends_with(path, ARCHIVES) and self._opener.may_read(path))
            rasters = [path for archive in archives for path in self._within(archive)]
        if not rasters:
            raise InvalidInputError(f"{source.name} holds no GeoTIFF or JPEG 2000 file: name a scene's folder.", "data")
        named = {path: name for path in rasters if (name := band_name(path.stem))}
        return list(named) if len(set(named.values())) > 1 else rasters  # one name alone may be a place's

    def _walk(self, folder: Path) -> Iterator[Path]:
        for parent, folders, files in os.walk(folder, followlinks=True):
            self._count(len(folders) + len(files), 0)
            kept = (each for each in folders if not _NOT_IMAGERY.fullmatch(each))
            folders[:] = sorted(each for each in kept if self._opener.may_read(Path(parent, each)))
            yield from (Path(parent, each) for each in sorted(files) if not _NOT_IMAGERY.fullmatch(each))

    def _unpacked(self, archive: Path) -> Path:
        """Unpacks an archive, since each window of a compressed member would be read from the member's first byte."""
        folder = self._opener.scratch() / archive.name
        try:
            if archive.suffix.lower() == ".zip":
                with zipfile.ZipFile(archive) as zipped:
                    self._count(len(zipped.infolist()), sum(member.file_size for member in zipped.infolist()))
                    zipped.extractall(folder)
            else:
                with tarfile.open(archive) as tarred:
                    for member in tarred:
                        self._count(1, member.size)
                        if member.isfile():
                            tarred.extract(member, folder, filter="data")
        except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else str(error).replace(str(folder.parent), "")
            message = f"{archive.name} cannot be unpacked ({cause or error}): download it again."
            raise InvalidInputError(message, "data") from error
        return folder

    def _count(self, entries: int, unpacked_bytes: int) -> None:
        self._entries += entries
        self._unpacked_bytes += unpacked_bytes
        if self._entries > MAX_ENTRIES:
            message = f"The scene's folders and archives hold over {MAX_ENTRIES} entries: name those of one place."
            raise InvalidInputError(message, "data")
        if self._unpacked_bytes > MAX_UNPACKED_BYTES:
            message = f"The archives unpack to over {MAX_UNPACKED_BYTES >> 30} GiB: unpack them, and name the folders."
            raise InvalidInputError(message, "data")


def _ends_with(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)
