"""Matches a scene's bands to those that a checkpoint lists, for each date."""

import datetime
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from spanwise.core.errors import InvalidInputError
from spanwise.geo.band_names import (
    CLOUD_BANDS,
    PRETRAINING_BANDS,
    SENTINEL_2,
    SENTINEL_STACKS,
    SPECTRA,
    band_name,
    guessed_sensor,
    spectrum,
)
from spanwise.geo.bands import UNNAMED, Band
from spanwise.geo.metadata import product_folder
from spanwise.geo.options import SceneOptions
from spanwise.utils import checks

MAX_LISTED = 40  # names in a message


@dataclass
class Frame:
    """The bands of one date, in the model's order, and its band of cloud flags."""

    bands: list[Band]
    date: datetime.date | None = None
    clouds: Band | None = None


@dataclass
class Selector:
    """Chooses a scene's frames. `wanted` are the checkpoint's bands, and `dates` its count of dates, if fixed."""

    wanted: list[str]
    dates: int | None
    options: SceneOptions
    how: str = "by their names"
    """How the bands were chosen, in words."""
    warnings: list[str] = field(default_factory=list)

    def frames(self, bands: list[Band]) -> list[Frame]:
        flags = [band for band in bands if band.name in CLOUD_BANDS]
        if positions := [band for band in self.options.bands or () if isinstance(band, int)]:
            frames = self._by_position(bands, positions)
        else:
            groups = _by_date([band for band in bands if band not in flags] or bands)
            frames = [Frame(chosen) for group in groups for chosen in self._by_name(group)]
        if self.dates not in (None, len(frames)):
            days = sorted({str(band.date) for band in bands if band.date})
            found = f"The scene has {_count(len(frames), 'date')}" + (f" ({_listed(days)})" if days else "")
            message = f"{found}, and the model takes {self.dates}: give it {_listed(self.wanted)} for each of"
            raise InvalidInputError(f"{message} {_count(self.dates, 'date')}.", "data")
        self._add_dates(frames)
        for at, frame in enumerate(frames):
            frame.clouds = _cloud_band(flags, frames, at)
        return frames

    def _by_position(self, bands: list[Band], positions: list[int]) -> list[Frame]:
        """Positions count the bands of each date's files, or of all of them if there are enough for several dates."""
        count, self.how = len(self.wanted), "as given"
        is_stack = len({band.path for band in bands}) == 1
        groups = [bands] if is_stack or len(positions) > count else _by_date(bands)
        last = min(map(len, groups)) - 1
        if len(positions) % count or max(positions) > last:
            each = "" if self.dates == 1 else " for each date"
            raise checks.invalid("bands (indices)", f"{count} numbers{each} from 0 to {last}", positions)
        for start in range(0, len(positions), count):
            self._check_distinct([str(position) for position in positions[start : start + count]])
        return [Frame(chosen) for group in groups for chosen in _runs([group[at] for at in positions], count)]

    def _by_name(self, group: list[Band]) -> list[list[Band]]:
        """The model's bands from one date's files. A stack that repeats its names gives several dates."""
        asked = [_normalised(str(name)) for name in self.options.bands or ()]
        if not any(band.name for band in group):
            if len(asked) == len(group):  # they name the file's bands
                group, asked, self.how = _named(group, asked), [], "as given"
            elif usual := self._usual_names(len(group), bool(asked)):
                group = _named(group, usual)
            else:
                return _runs(group, len(self.wanted))
        if not asked and self.wanted[0] == UNNAMED and len(group) == len(self.wanted):
            self.how = "in their order (a guess, as the checkpoint names none)"
            return [group]
        if asked and len(asked) != len(self.wanted):
            message = f"bands has {_count(len(asked), 'name')}, and the model takes {len(self.wanted)}"
            raise InvalidInputError(f"{message}: name the scene's bands for {_listed(self.wanted)}.", "bands")
        if asked:
            self._check_distinct(asked)
            self.how = "as given"
        declared = next((band.sensor for band in group if band.sensor), None)
        sensor = declared or guessed_sensor([band.name for band in group])
        if not declared and not asked and sensor != SENTINEL_2:
            self.how = f"by their names, as those of {sensor} (a guess)"
        matches = [_finest(self._matching(group, name, sensor)) for name in asked or self.wanted]
        if missing := [name for name, found in zip(asked or self.wanted, matches, strict=True) if not found]:
            raise self._refusal(f"lacks {_listed(_with_number(name, sensor) for name in missing)}", group, sensor)
        repeats = {len(found) for found in matches}
        is_stack = len({band.path for found in matches for band in found}) == 1
        if repeats != {1} and not (len(repeats) == 1 and is_stack and self.dates in (None, *repeats)):
            repeated = (found[0].label for found in matches if len(found) > 1)
            raise self._refusal(f"has {_listed(repeated)} more than once", group, sensor)
        return [list(chosen) for chosen in zip(*matches, strict=True)]

    def _usual_names(self, count: int, is_asked_by_name: bool) -> list[str] | None:
        """The names that unnamed bands usually have, or None if they are the model's own, date after date."""
        size, dates = len(self.wanted), self.dates or (self.options.dates and len(self.options.dates))
        is_models_own = count in (size, size * (dates or 1))
        if count in SENTINEL_STACKS and (is_asked_by_name or not is_models_own):
            self.how = f"by their count, as Sentinel-2's usual {count} (a guess, as they have no names)"
            return SENTINEL_STACKS[count]
        if not is_asked_by_name and (is_models_own or (self.dates != 1 and count % size == 0)):
            self.how = "by their count, in the model's order (a guess, as they have no names)"
            return None
        found = f"The scene has {_count(count, 'band')} with no name, and the model takes {_listed(self.wanted)}"
        remedy = f"set bands to the positions of those, counted from 0, or to the names of all {count}"
        raise InvalidInputError(f"{found}: {remedy if count > size else 'give a file or files with each'}.", "bands")

    def _matching(self, group: list[Band], name: str, sensor: str) -> list[Band]:
        def called(word: str) -> list[Band]:
            spelled = ((band, band.name or _normalised(band.label)) for band in group)
            return [band for band, own in spelled if word in (own, spectrum(own, sensor))]

        word = spectrum(name, sensor)
        if found := called(name) or called(word):
            return found
        if word == "NIR":
            return called("NIR_NARROW") or called("NIR_BROAD")
        if word.startswith("NIR_") and (found := called("NIR")):
            return found
        # Whoever stacked just the model's number of bands chose this one for it.
        if word == "NIR_NARROW" and group[0].file.count == len(self.wanted) and (found := called("NIR_BROAD")):
            self.warnings.append(f"The model takes narrow near infrared (B8A), and gets the broad {found[0].label}.")
        return found

    def _add_dates(self, frames: list[Frame]) -> None:
        dates = [next((band.date for band in frame.bands if band.date), None) for frame in frames]
        if given := self.options.dates:
            if len(given) != len(frames):
                message = f"dates has {len(given)}, and the scene has {_count(len(frames), 'date')}: give one for each."
                raise InvalidInputError(message, "dates")
            dates = list(given)
        if given or len(set(dates)) == len(dates):  # the one date in a stack's name is not that of all its images
            for frame, date in zip(frames, dates, strict=True):
                frame.date = date

    def _check_distinct(self, bands: list[str]) -> None:
        if repeated := [band for band, count in Counter(bands).items() if count > 1]:
            message = f"bands has {_listed(repeated)} more than once: give one band for each of {_listed(self.wanted)}."
            raise InvalidInputError(message, "bands")

    def _refusal(self, fault: str, group: list[Band], sensor: str) -> InvalidInputError:
        dates = {band.date for band in group}
        subject = f"The scene of {group[0].date}" if len(dates) == 1 and group[0].date else "The scene"
        wanted = _listed(_with_number(name, sensor) for name in self.wanted)
        return InvalidInputError(
            f"{subject} {fault}. It has {_listed(band.label for band in group)}, and the model takes {wanted}: "
            "give one of each, or set bands to those to use.",
            "bands",
        )


def wanted_bands(listed: Sequence[str] | None, count: int) -> list[str]:
    """The words for a checkpoint's bands. Six that it does not name are those that Prithvi was pretrained on."""
    if listed is None:
        return list(PRETRAINING_BANDS) if count == len(PRETRAINING_BANDS) else [UNNAMED] * count
    return [spectrum(_normalised(name), SENTINEL_2) for name in listed]


def _by_date(bands: list[Band]) -> list[list[Band]]:
    """Splits bands by their dates, earliest first. Undated ones stay together, unless several files repeat them."""
    per_file = Counter(band.path for band in bands)
    stacks = [path for path, count in per_file.items() if count > 1]
    kinds = Counter((band.name or band.index, band.grid.width) for band in bands if band.name or band.path in stacks)
    is_dated, is_repeated = all(band.date for band in bands), max(kinds.values(), default=1) > 1

    def key(band: Band) -> Hashable:
        if is_dated or not is_repeated:
            return band.date if is_dated else None
        return band.path if len(stacks) > 1 and band.path in stacks else product_folder(band.path)

    groups = defaultdict[Hashable, list[Band]](list)
    for band in sorted(bands, key=lambda band: str(band.date)) if is_dated else bands:
        groups[key(band)].append(band)
    return list(groups.values())


def _cloud_band(flags: list[Band], frames: list[Frame], at: int) -> Band | None:
    """The cloud flags that belong to a frame: those of its date, its file or its folder."""
    own = frames[at].bands[0]
    if len(frames) > 1:
        by_date = [band for band in flags if own.date and band.date == own.date]
        by_file = [band for band in flags if band.path == own.path]
        flags = by_date or by_file or [band for band in flags if product_folder(band.path) == product_folder(own.path)]
    flags = _finest([band for band in flags if band.name == flags[0].name])
    return flags[at] if len(flags) == len(frames) else flags[0] if len(flags) == 1 else None


def _finest(bands: list[Band]) -> list[Band]:
    """Those of the highest resolution, as a Level 2A product holds most bands at two or three."""
    widest = max((band.grid.width for band in bands), default=0)
    finest = [band for band in bands if band.grid.width == widest]
    return finest if all(band.grid.bounds == finest[0].grid.bounds for band in bands) else bands


def _named(bands: list[Band], names: list[str]) -> list[Band]:
    return [replace(band, name=name, label=name) for band, name in zip(bands, names, strict=True)]


def _runs(bands: list[Band], size: int) -> list[list[Band]]:
    return [bands[start : start + size] for start in range(0, len(bands), size)]


def _normalised(name: str) -> str:
    return band_name(name) or checks.quoted(name.upper())[1:-1]


def _with_number(word: str, sensor: str) -> str:
    return next((f"{word} ({number})" for number, own in SPECTRA[sensor].items() if own == word), word)


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:MAX_LISTED]) + (f" and {len(names) - MAX_LISTED} more" if names[MAX_LISTED:] else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
