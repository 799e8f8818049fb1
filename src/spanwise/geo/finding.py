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
from spanwise.geo.opening import Opener
from spanwise.geo.options import MAX_FILES

RASTERS = (".tif", ".tiff", ".jp2")
ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")
MAX_ENTRIES = 20_000
MAX_UNPACKED_BYTES = 8 << 30
_METADATA = re.compile(r"MTD_MSIL..\.xml|manifest\.safe|.*_MTL\.(?:txt|xml|json)")
_NOT_IMAGERY = re.compile(r"\..*|__MACOSX|QI_DATA|MSK_.*")  # Sentinel-2 names its quality masks after bands


def find_rasters(sources: Sequence[Path], opener: Opener) -> list[Path]:
    """The files to read bands from. Of a folder or an archive, those named after bands, or else all its rasters."""
    rasters = []
    for source in (source.absolute() for source in sources):
        if os.path.isdir(source):
            rasters += _rasters_in(source, source.name)
        elif not os.path.isfile(source):
            raise InvalidInputError(f"{source} is not a file or a folder: check the path.", "data")
        elif source.name.lower().endswith(ARCHIVES):
            rasters += _rasters_in(_unpacked(source, opener.scratch() / source.name), source.name)
        elif _METADATA.fullmatch(source.name):  # other programs open a product by this file
            product = re.sub(r"_MTL\..*|^MTD_.*|^manifest.*", "", source.name)
            rasters += [path for path in _rasters_in(source.parent, source.name) if product in path.name]
        elif len(sources) == 1 or not _is_sidecar(source):  # a shell's * brings those along
            rasters.append(source)
    if not 0 < len(rasters := list(dict.fromkeys(rasters))) <= MAX_FILES:
        raise InvalidInputError(f"The scene has {len(rasters)} raster files: give from 1 to {MAX_FILES}.", "data")
    return rasters


def _is_sidecar(path: Path) -> bool:
    return path.suffix.lower() in (".xml", ".json", ".txt", ".msk", ".ovr", ".tfw", ".j2w", ".wld", ".jpg", ".jpeg")


def _rasters_in(folder: Path, name: str) -> list[Path]:
    rasters = [path for path in _walk(folder, name) if path.suffix.lower() in RASTERS]
    if not (found := [path for path in rasters if band_name(path.stem)] or rasters):
        raise InvalidInputError(f"{name} holds no GeoTIFF or JPEG 2000 file: name a scene's folder.", "data")
    return found


def _walk(folder: Path, name: str) -> Iterator[Path]:
    count = 0
    for parent, folders, files in os.walk(folder):
        if (count := count + len(folders) + len(files)) > MAX_ENTRIES:
            raise _too_many(name)
        folders[:] = sorted(each for each in folders if not _NOT_IMAGERY.fullmatch(each))
        yield from (Path(parent, each) for each in sorted(files) if not _NOT_IMAGERY.fullmatch(each))


def _unpacked(archive: Path, folder: Path) -> Path:
    """Unpacks an archive, since reading windows from a compressed member would start at its first byte each time."""
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                _check_sizes(archive.name, (member.file_size for member in zipped.infolist()))
                zipped.extractall(folder)
        else:
            with tarfile.open(archive) as tarred:
                _check_sizes(archive.name, (member.size for member in tarred))
                tarred.extractall(folder, [member for member in tarred if member.isfile()], filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
        raise InvalidInputError(f"{archive.name} cannot be unpacked ({error}): download it again.", "data") from error
    return folder


def _check_sizes(name: str, sizes: Iterator[int]) -> None:
    total = 0
    for count, size in enumerate(sizes):
        if count >= MAX_ENTRIES:
            raise _too_many(name)
        if (total := total + size) > MAX_UNPACKED_BYTES:
            message = f"{name} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB: unpack it, and name the folder."
            raise InvalidInputError(message, "data")


def _too_many(name: str) -> InvalidInputError:
    return InvalidInputError(f"{name} holds over {MAX_ENTRIES} files: name the folder of one scene.", "data")
