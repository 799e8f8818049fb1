"""Matches a scene's bands to those that a checkpoint lists, for each date."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from spanwise.core.errors import InvalidInputError
from spanwise.geo.band_names import (
    CLOUD_BANDS,
    PRETRAINING_BANDS,
    SENTINEL_2,
    SENTINEL_STACKS,
    SPECTRA,
    TERRAIN_BANDS,
    band_name,
    guessed_sensor,
    spectrum,
)
from spanwise.geo.bands import UNNAMED, Band
from spanwise.geo.frames import Frame, dated_frames, finest, split_by_date
from spanwise.geo.options import SceneOptions
from spanwise.utils import checks

MAX_NAMES_SHOWN = 40
Image = list[Band]
"""The model's bands for one date, in its order."""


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
        given = self.options.bands or []
        if positions := [band for band in given if isinstance(band, int)]:
            images = self._by_position(bands, positions)
        else:
            asked = [_normalised(str(name)) for name in given]
            if len(asked) == len(bands) and not any(band.name for band in bands):  # they name the file's bands
                bands, asked, self.how = _named(bands, asked), [], "as given"
            aside = {*CLOUD_BANDS, *TERRAIN_BANDS} - {*self.wanted, *asked}
            groups = split_by_date([band for band in bands if band.name not in aside] or bands)
            images = [image for group in groups for image in self._images(group, asked)]
        if self.dates not in (None, len(images)):
            days = sorted({str(band.date) for band in bands if band.date})
            found = f"The scene has {_count(len(images), 'date')}" + (f" ({_listed(days)})" if days else "")
            message = f"{found}, and the model takes {self.dates}: give it {_listed(self.wanted)} for each of"
            raise InvalidInputError(f"{message} {_count(self.dates, 'date')}.", "data")
        return dated_frames(images, [band for band in bands if band.name in CLOUD_BANDS], self.options.dates)

    def _by_position(self, bands: list[Band], positions: list[int]) -> list[Image]:
        """Positions count the bands of each date's files, or of all of them if there are enough for several dates."""
        count, self.how = len(self.wanted), "as given"
        groups = [bands] if _is_one_file(bands) or len(positions) > count else split_by_date(bands)
        last = min(map(len, groups)) - 1
        if len(positions) % count or max(positions) > last:
            each = "" if self.dates == 1 else " for each date"
            raise checks.invalid("bands (indices)", f"{count} numbers{each} from 0 to {last}", positions)
        for start in range(0, len(positions), count):
            self._check_distinct([str(position) for position in positions[start : start + count]])
        return [image for group in groups for image in _runs([group[at] for at in positions], count)]

    def _images(self, group: list[Band], asked: list[str]) -> list[Image]:
        """The images in one date's files. A stack may hold several."""
        if asked:
            if len(asked) != len(self.wanted):
                message = f"bands has {_count(len(asked), 'name')}, and the model takes {len(self.wanted)}"
                raise InvalidInputError(f"{message}: name the scene's bands for {_listed(self.wanted)}.", "bands")
            self._check_distinct(asked)
            self.how = "as given"
        if not any(band.name for band in group):
            return self._by_count(group, asked)
        if not asked and self.wanted[0] == UNNAMED and len(group) == len(self.wanted) and _is_one_file(group):
            self.how = "in their order (a guess, as the checkpoint names none)"
            return [group]
        return self._by_name(_with_australian_names(group), asked)

    def _by_count(self, group: list[Band], asked: list[str]) -> list[Image]:
        """Takes unnamed bands for the model's own, date after date, or for one of Sentinel-2's usual stacks."""
        count, size, files = len(group), len(self.wanted), len({band.path for band in group})
        if files > 1 and (files < count or any(band.was_listed for band in group)):
            names = _listed(dict.fromkeys(checks.quoted(band.path.name) for band in group))
            remedy = f"name a file for each of {_listed(self.wanted)}, in that order"
            raise InvalidInputError(f"The names of {names} do not tell their bands: {remedy}.", "bands")
        is_models_own = count in (size, size * (self.dates or len(self.options.dates or [None])))
        if count in SENTINEL_STACKS and (asked or not is_models_own):
            images = self._by_name(_named(group, SENTINEL_STACKS[count]), asked)
            self.how = f"by their count, as Sentinel-2's usual {count} (a guess, as they have no names)"
            return images
        if not asked and (is_models_own or (self.dates != 1 and count % size == 0)):
            self.how = "by their count, in the model's order (a guess, as they have no names)"
            return _runs(group, size)
        found = f"The scene has {_count(count, 'band')} with no name, and the model takes {_listed(self.wanted)}"
        remedy = f"set bands to the positions of those, counted from 0, or to the names of all {count}"
        raise InvalidInputError(f"{found}: {remedy if count > size else 'give a file or files with each'}.", "bands")

    def _by_name(self, group: list[Band], asked: list[str]) -> list[Image]:
        names, sensor = asked or self.wanted, self._sensor(group, bool(asked))
        matches = [finest(_matching(group, name, sensor)) for name in names]
        if not all(matches) and not asked and self._is_made_for_the_model(group, sensor):
            return [group]
        if missing := [name for name, found in zip(names, matches, strict=True) if not found]:
            raise self._refusal(f"lacks {_listed(_with_number(name, sensor) for name in missing)}", group, sensor)
        repeats = {len(found) for found in matches}
        is_stack_of_dates = len(repeats) == 1 and _is_one_file(group) and self.dates in (None, *repeats)
        if repeats != {1} and not is_stack_of_dates:
            repeated = (found[0].label for found in matches if len(found) > 1)
            raise self._refusal(f"has {_listed(repeated)} more than once", group, sensor)
        return [list(image) for image in zip(*matches, strict=True)]

    def _sensor(self, group: list[Band], is_asked: bool) -> str:
        """The satellite whose numbers the bands have. Only Sentinel-2 has a B8A or a B12, whatever a file is called."""
        names = {band.name for band in group}
        if names & {"B8A", "B12"}:
            return SENTINEL_2
        if declared := next((band.sensor for band in group if band.sensor), None):
            return declared
        if (sensor := guessed_sensor(names)) != SENTINEL_2 and not is_asked:
            self.how = f"by their names, as those of {sensor} (a guess)"
            if not any(band.label.upper().startswith("SR_") for band in group):  # those leave no doubt
                self.warnings.append(f"The bands' numbers are taken for those of {sensor}: if they are not, set bands.")
        return sensor

    def _is_made_for_the_model(self, group: list[Band], sensor: str) -> bool:
        """Whether a stack has just the model's number of bands, and no name far from its place. If so, warns."""
        if len(group) != len(self.wanted) or not _is_one_file(group):
            return False
        for own in (sensor, guessed_sensor({band.name for band in group})):
            words = (band.name and spectrum(band.name, own) for band in group)
            pairs = zip(words, self.wanted, strict=True)
            if all(word in (None, wanted) or str(word)[:3] == wanted[:3] == "NIR" for word, wanted in pairs):
                self.how = "in their order (a guess, as not all their names are the model's)"
                found, wanted = _listed(band.label for band in group), _listed(self.wanted)
                self.warnings.append(f"The model takes {wanted}, and gets {found} in their place.")
                return True
        return False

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


def _matching(group: list[Band], name: str, sensor: str) -> list[Band]:
    """The bands of this number or word. Plain "NIR" matches the narrow or the broad band, where no exact one is."""

    def called(word: str) -> list[Band]:
        spelled = ((band, band.name or _normalised(band.label)) for band in group)
        return [band for band, own in spelled if word in (own, spectrum(own, sensor))]

    word = spectrum(name, sensor)
    alike = ("NIR_NARROW", "NIR_BROAD") if word == "NIR" else ("NIR",) * word.startswith("NIR_")
    return next(filter(None, map(called, (name, word, *alike))), [])


def _with_australian_names(group: list[Band]) -> list[Band]:
    """Digital Earth Australia calls Sentinel-2's infrareds nir_1, nir_2, swir_2 and swir_3."""
    if not any(band.name == "SWIR_3" for band in group):
        return group
    words = {"nir1": "NIR_BROAD", "nir2": "NIR_NARROW", "swir2": "SWIR_1", "swir3": "SWIR_2"}
    found = (re.search(r"(nir|swir)\W?_?(\d)", f"{band.label} {band.path.name}".lower()) for band in group)
    names = (words.get("".join(own.groups())) if own else None for own in found)
    return [replace(band, name=name or band.name) for band, name in zip(group, names, strict=True)]


def _is_one_file(bands: list[Band]) -> bool:
    return len({band.path for band in bands}) == 1


def _named(bands: list[Band], names: list[str]) -> list[Band]:
    return [replace(band, name=name, label=name) for band, name in zip(bands, names, strict=True)]


def _runs(bands: list[Band], size: int) -> list[Image]:
    return [bands[start : start + size] for start in range(0, len(bands), size)]


def _normalised(name: str) -> str:
    return band_name(name) or checks.quoted(name.upper())[1:-1]


def _with_number(word: str, sensor: str) -> str:
    return next((f"{word} ({number})" for number, own in SPECTRA[sensor].items() if own == word), word)


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    hidden = len(names) - MAX_NAMES_SHOWN
    return ", ".join(names[:MAX_NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
