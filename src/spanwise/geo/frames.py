"""Splits a scene's bands by date, and gives each date its day and its cloud flags."""

import datetime
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from spanwise.core.errors import InvalidInputError
from spanwise.geo.bands import Band
from spanwise.geo.metadata import product_folder


@dataclass
class Frame:
    """The bands of one date, in the model's order, and its band of cloud flags."""

    bands: list[Band]
    date: datetime.date | None = None
    clouds: Band | None = None


def split_by_date(bands: list[Band]) -> list[list[Band]]:
    """Groups bands by their dates. Undated ones stay together, unless several files or folders repeat them."""
    stacks = [path for path, count in Counter(band.path for band in bands).items() if count > 1]
    kinds = Counter((band.name or band.index, band.pixel_size) for band in bands if band.name or band.path in stacks)
    is_dated, is_repeated = all(band.date for band in bands), max(kinds.values(), default=1) > 1

    def key(band: Band) -> Hashable:
        if is_dated or not is_repeated:
            return band.date if is_dated else None
        return band.path if len(stacks) > 1 and band.path in stacks else product_folder(band.path)

    groups = defaultdict[Hashable, list[Band]](list)
    for band in bands:
        groups[key(band)].append(band)
    return list(groups.values())


def dated_frames(images: list[list[Band]], flags: list[Band], given: list[datetime.date] | None) -> list[Frame]:
    """A frame for each image, earliest first if their dates are known. `given` are in the order of the images."""
    dates = [next((band.date for band in image if band.date), None) for image in images]
    if len(set(dates)) < len(dates):  # the one date in a stack's name is not that of all its images
        dates = [None] * len(dates)
    if None in dates and len({image[0].path for image in images}) > 1 and any(own[0].was_listed for own in images):
        message = "The folder holds several images with no dates, so their order is unknown: name each, earliest first."
        raise InvalidInputError(message, "data")
    if given and len(given) != len(images):
        raise InvalidInputError(f"dates has {len(given)}, and the scene has {len(images)}: give one for each.", "dates")
    if given and set(given) != set(dates):
        dates = list(given)
    frames = [Frame(image, dates[at], _cloud_band(flags, images, at)) for at, image in enumerate(images)]
    return frames if None in dates else sorted(frames, key=lambda frame: str(frame.date))


def finest(bands: list[Band]) -> list[Band]:
    """Those of the highest resolution, as a Level 2A product holds most bands at two or three."""
    size = min((band.pixel_size for band in bands), default=0)
    return [band for band in bands if band.pixel_size == size]


def _cloud_band(flags: list[Band], images: list[list[Band]], at: int) -> Band | None:
    """The cloud flags that belong to an image: those of its date, and among several those of its file or folder."""
    own = images[at][0]
    flags = [band for band in flags if None in (own.date, band.date) or band.date == own.date]
    if len(images) > 1 and not (own.date and all(band.date for band in flags)):
        in_folder = [band for band in flags if product_folder(band.path) == product_folder(own.path)]
        flags = [band for band in flags if band.path == own.path] or in_folder
    flags = finest([band for band in flags if band.name == flags[0].name])
    return flags[at] if len(flags) == len(images) else flags[0] if len(flags) == 1 else None
