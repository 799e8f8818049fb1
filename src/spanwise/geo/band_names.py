"""Band names as files spell them, and the part of the spectrum that each means on its satellite.

A name is normalised to a number (`B8A`) or a word (`NIR_NARROW`). The words are terratorch's, which checkpoints list.
"""

import re
from collections.abc import Collection

SENTINEL_2, LANDSAT_8, LANDSAT_5 = "Sentinel-2", "Landsat 8 or 9", "Landsat 4, 5 or 7"
SPECTRA = {
    SENTINEL_2: {
        **{"B1": "COASTAL_AEROSOL", "B2": "BLUE", "B3": "GREEN", "B4": "RED"},
        **{"B5": "RED_EDGE_1", "B6": "RED_EDGE_2", "B7": "RED_EDGE_3", "B8": "NIR_BROAD", "B8A": "NIR_NARROW"},
        **{"B9": "WATER_VAPOR", "B10": "CIRRUS", "B11": "SWIR_1", "B12": "SWIR_2"},
    },
    LANDSAT_8: {
        **{"B1": "COASTAL_AEROSOL", "B2": "BLUE", "B3": "GREEN", "B4": "RED"},
        **{"B5": "NIR_NARROW", "B6": "SWIR_1", "B7": "SWIR_2", "B9": "CIRRUS"},
    },
    LANDSAT_5: {"B1": "BLUE", "B2": "GREEN", "B3": "RED", "B4": "NIR", "B5": "SWIR_1", "B7": "SWIR_2"},
}
SENTINEL_STACKS = {13: list(SPECTRA[SENTINEL_2]), 12: [name for name in SPECTRA[SENTINEL_2] if name != "B10"]}
"""The usual order of a Level 1C stack, and of a Level 2A one, which lacks the cirrus band."""
PRETRAINING_BANDS = ("BLUE", "GREEN", "RED", "NIR_NARROW", "SWIR_1", "SWIR_2")
CLOUD_BANDS = ("SCL", "FMASK", "QA_PIXEL")
TERRAIN_BANDS = ("DEM", "SLOPE")

_NUMBER = re.compile(r"(?<!\bst )\b(?:sr)?b(?:and)? ?0?(8a|\d\d?)\b")  # ST_B6 is a temperature, and no reflectance
_INFRARED = "(?:nir|near ?(?:ir|infra ?red))"
_SHORT_WAVE = "(?:swir|short ?wave ?(?:ir|infra ?red))"
_WORDS = {  # of two that end at the same place, the first wins
    "NIR_NARROW": f"{_INFRARED} ?(?:narrow|0?8a?)|narrow ?{_INFRARED}|red ?edge ?4",
    "NIR_BROAD": f"{_INFRARED} ?broad|broad ?{_INFRARED}",
    "WATER_VAPOR": "water ?vapou?r|nir ?09",
    "NIR": _INFRARED,
    "SWIR_3": f"{_SHORT_WAVE} ?3",
    "SWIR_2": f"{_SHORT_WAVE} ?22?",
    "SWIR_1": f"{_SHORT_WAVE}(?: ?16?)?",
    **{f"RED_EDGE_{number}": f"(?:red ?edge|re) ?{number}" for number in (1, 2, 3)},
    "RED_EDGE": "red ?edge",
    "COASTAL_AEROSOL": "coastal(?: ?aerosol)?|ultra ?blue",
    **{name: f"{name.lower()}|^{name[0].lower()}$" for name in ("BLUE", "GREEN", "RED")},
    **{name: name.lower() for name in ("CIRRUS", "SLOPE", "FMASK")},
    "DEM": "dem|elevation",
    "SCL": "scl|scene ?classification",
    "QA_PIXEL": "qa ?pixel",
}
_SENSORS = {
    SENTINEL_2: re.compile(r"\b(?:s2[a-d]|s30|sentinel ?2[a-d]?|t\d\d[a-z]{3} \d{8}t\d{6})\b"),
    LANDSAT_8: re.compile(r"\b(?:l[co]0[89]|l30|landsat ?[89])\b"),
    LANDSAT_5: re.compile(r"\b(?:lt0[45]|le07|landsat ?[457])\b"),
}


def band_name(*texts: str) -> str | None:
    """The normalised name that the first of these texts spells. A number is preferred, as "NIR" may mean two bands."""
    spelled = [_words(text) for text in texts]
    for text in spelled:
        if numbers := _NUMBER.findall(text):
            return f"B{numbers[-1].upper()}"
    for text in spelled:
        ends = {name: found.end() for name, own in _WORDS.items() for found in re.finditer(rf"\b(?:{own})\b", text)}
        if ends:  # the last word, as in red_river_blue.tif
            return max(ends, key=ends.__getitem__)
    return None


def only_counts(descriptions: list[str], wanted: int) -> bool:
    """Whether a file's band descriptions are all the same or only count its bands, as those that GIS programs make up.

    "Band 1, Band 2, ..." always does. "B1, B2, ..." could be a satellite's, unless the count says otherwise.
    """
    count, spelled = len(descriptions), [_words(text).replace(" ", "") for text in descriptions]
    if count > 1 and len(set(spelled)) == 1:
        return True
    if not (first := re.fullmatch(r"(.*?)([01])", spelled[0])) or (count == 1 and first[1] not in ("b", "band")):
        return False
    prefix, start = first[1], int(first[2])
    may_be_a_satellites = prefix.endswith("b") and start == 1 and count not in (1, wanted) and count <= 12
    return spelled == [f"{prefix}{start + number}" for number in range(count)] and not may_be_a_satellites


def declared_sensor(*texts: str) -> str | None:
    """The satellite that the first of these file names or tags tells, if any does."""
    found = (sensor for text in texts for sensor, pattern in _SENSORS.items() if pattern.search(_words(text)))
    return next(found, None)


def guessed_sensor(names: Collection[str | None]) -> str:
    """The satellite that a set of band numbers suggests. It is Landsat only if all six of the usual bands are there."""
    names = set(names)
    if not {"B8A", "B12"} & names and (not {"B8", "B11"} & names or {"B10", "B11"} <= names):
        if {"B2", "B3", "B4", "B5", "B6", "B7"} <= names:
            return LANDSAT_8
        if set(SPECTRA[LANDSAT_5]) <= names:
            return LANDSAT_5
    return SENTINEL_2


def spectrum(name: str, sensor: str) -> str:
    """The word for a normalised name on this satellite. A word, or a number that has none, stays as it is."""
    return SPECTRA[sensor].get(name, name)


def _words(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", " ", text[-256:].lower()).strip()
