"""What a Prithvi checkpoint was trained on: its bands, their statistics and units, its classes and its tile size."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from spanwise.utils import checks

Settings = Mapping[str, Any]

HLS_BANDS = ("BLUE", "GREEN", "RED", "NIR_NARROW", "SWIR_1", "SWIR_2")
REFLECTANCE_SCALE = 10000.0  # satellite products store reflectance times this
MAX_REFLECTANCE, MAX_BYTE = 2, 255  # the largest band mean of reflectance, and of an 8-bit picture


class DataModule(NamedTuple):
    """One of terratorch's data modules, whose statistics are in its code and so in no config."""

    dataset: str
    statistics: dict[str, tuple[float, float]]
    """Each band's mean and standard deviation, in the order of the module's default bands."""
    stored_unit: float | None
    """What a reflectance of 1 is in the data set's files, or None if they do not hold reflectance."""
    tile: int
    class_names: tuple[str, ...]
    constant_scale: float = 1
    """The module's default for what stored values are multiplied by before they are normalised."""


FLOODS = DataModule(
    "Sen1Floods11",
    {
        "COASTAL_AEROSOL": (0.16450718, 0.06977374),
        "BLUE": (0.1412956, 0.07406382),
        "GREEN": (0.13795798, 0.07370365),
        "RED": (0.12353792, 0.08692279),
        "RED_EDGE_1": (0.1481099, 0.07778555),
        "RED_EDGE_2": (0.23991728, 0.09105416),
        "RED_EDGE_3": (0.28587557, 0.10690993),
        "NIR_BROAD": (0.26345379, 0.10096586),
        "NIR_NARROW": (0.30902815, 0.11798815),
        "WATER_VAPOR": (0.04911151, 0.03380113),
        "CIRRUS": (0.00652506, 0.01463465),
        "SWIR_1": (0.2044958, 0.09772074),
        "SWIR_2": (0.11912015, 0.07659938),
    },
    REFLECTANCE_SCALE,
    512,
    ("land", "water"),
    constant_scale=1 / REFLECTANCE_SCALE,
)
BURN_SCARS = DataModule(
    "HLS Burn Scars",
    {
        "BLUE": (0.033349706741586264, 0.02269135568823774),
        "GREEN": (0.05701185520536176, 0.026807560223070237),
        "RED": (0.05889748132001316, 0.04004109844362779),
        "NIR_NARROW": (0.2323245113436119, 0.07791732423672691),
        "SWIR_1": (0.1972854853760658, 0.08708738838140137),
        "SWIR_2": (0.11944914225186566, 0.07241979477437814),
    },
    1.0,
    512,
    ("Not burned", "Burn scar"),
)
CROPS = DataModule(
    "the multi-temporal crop data set",
    {
        "BLUE": (494.905781, 284.925432),
        "GREEN": (815.239594, 357.84876),
        "RED": (924.335066, 575.566823),
        "NIR_NARROW": (2968.881459, 896.601013),
        "SWIR_1": (2634.621962, 951.900334),
        "SWIR_2": (1739.579917, 921.407808),
    },
    REFLECTANCE_SCALE,
    224,
    (
        "Natural Vegetation",
        "Forest",
        "Corn",
        "Soybeans",
        "Wetlands",
        "Developed / Barren",
        "Open Water",
        "Winter Wheat",
        "Alfalfa",
        "Fallow / Idle Cropland",
        "Cotton",
        "Sorghum",
        "Other",
    ),
)
LANDSLIDES = DataModule(
    "Landslide4Sense",
    {
        "COASTAL AEROSOL": (-0.4914, 0.9325),
        "BLUE": (-0.3074, 0.8775),
        "GREEN": (-0.1277, 0.886),
        "RED": (-0.0625, 0.8869),
        "RED_EDGE_1": (0.0439, 0.8857),
        "RED_EDGE_2": (0.0803, 0.8418),
        "RED_EDGE_3": (0.0644, 0.8354),
        "NIR_BROAD": (0.0802, 0.8491),
        "WATER_VAPOR": (0.3, 0.9061),
        "CIRRUS": (0.4082, 1.6072),
        "SWIR_1": (0.0823, 0.8848),
        "SWIR_2": (0.0516, 0.9232),
        "SLOPE": (0.3338, 0.9018),
        "DEM": (0.7819, 1.2913),
    },
    None,
    128,
    ("no landslide", "landslide"),
)
DATA_MODULES = {
    "Sen1Floods11NonGeoDataModule": FLOODS,
    "FireScarsNonGeoDataModule": BURN_SCARS,
    "FireScarsDataModule": BURN_SCARS,
    "MultiTemporalCropClassificationDataModule": CROPS,
    "Landslide4SenseNonGeoDataModule": LANDSLIDES,
}


class Statistics(NamedTuple):
    """What bands are normalised with. `PrithviConfig` describes the fields."""

    means: tuple[float, ...] | None
    deviations: tuple[float, ...] | None
    reflectance_unit: float | None
    source: str


def section(parent: Settings, *path: str) -> Settings:
    """The dictionary at this path of a config, or an empty one."""
    for name in path:
        if not isinstance(parent := parent.get(name) or {}, Mapping):
            raise checks.invalid(name, "a dictionary", parent)
    return parent


def entries(parent: Settings, name: str) -> list[Settings]:
    """A config's list of dictionaries, such as necks or transforms."""
    listed = checks.items(name, parent.get(name) or (), "dictionaries")
    return [section({name: entry}, name) for entry in listed]


def class_of(entry: Settings) -> str:
    """The last part of a `class_path`, which Lightning lets a config write with or without its module."""
    return str(entry.get("class_path") or "").rpartition(".")[2]


def band_names_of(data: Settings, module: DataModule | None, listed: list[Any]) -> tuple[str, ...] | None:
    """The names of the model's bands, if known: those that the data module fed it, or else the backbone's `listed`."""
    fed = next(filter(None, map(data.get, ("output_bands", "bands", "dataset_bands"))), None)
    for names in (fed or (list(module.statistics) if module else None), listed):
        if isinstance(names, list | tuple) and len(names) == len(listed) and all(isinstance(n, str) for n in names):
            return tuple(names)
    return None


def statistics_of(
    overrides: Settings, data: Settings, module: DataModule | None, names: tuple[str, ...] | None, bands: int
) -> Statistics:
    """The statistics in `overrides`, else in the config's `data`, else those of a known data module."""
    if overrides.get("means") is not None or overrides.get("stds") is not None:
        return _from_lists(overrides, bands, 1, "from hf_overrides")
    scale = data.get("constant_scale") or (module.constant_scale if module else 1)
    scale = checks.number("constant_scale", scale, 0, math.inf, above_low=True)
    if own := [data[name] for name in ("means", "stds") if data.get(name)]:
        if len(own) == 2 and all(isinstance(values, list | tuple) and len(values) == bands for values in own):
            return _from_lists(data, bands, scale, "from the checkpoint's config")
        return Statistics(None, None, 1.0, f"its config's means and stds are not lists of {bands} numbers each")
    if module is None:
        return Statistics(None, None, 1.0, "its config gives no means and stds, and names no known data module")
    if names is None or not set(names) <= module.statistics.keys():
        return Statistics(None, None, 1.0, f"its bands are not all among those of {module.dataset}")
    means, deviations = zip(*(module.statistics[name] for name in names), strict=True)
    return Statistics(means, deviations, module.stored_unit and module.stored_unit * scale, f"of {module.dataset}")


def _from_lists(settings: Settings, bands: int, scale: float, source: str) -> Statistics:
    """The `means` and `stds` in `settings`, which describe stored values times `scale`.

    The size of the means tells which unit the files stored.
    """
    means, deviations = (_numbers(name, settings.get(name), bands) for name in ("means", "stds"))
    if min(deviations) <= 0:
        raise checks.invalid("stds", "above 0", list(deviations))
    largest = max(means) / scale
    if min(means) < 0 or MAX_REFLECTANCE < largest <= MAX_BYTE:  # such as radar in decibels, or 8-bit pictures
        return Statistics(tuple(own / scale for own in means), tuple(own / scale for own in deviations), None, source)
    return Statistics(means, deviations, scale * (1 if largest <= MAX_REFLECTANCE else REFLECTANCE_SCALE), source)


def _numbers(name: str, values: Any, bands: int) -> tuple[float, ...]:
    if len(listed := checks.items(name, values, f"{bands} numbers, one for each band")) != bands:
        raise checks.invalid(name, f"a list of {bands} numbers, one for each band", values)
    return tuple(checks.number(name, value, -1e30, 1e30) for value in listed)


def transform_size(data: Settings, name: str, *classes: str) -> tuple[int, int] | None:
    """The height and width of the first step of one of these `classes` in the transform called `name`."""
    for step in _steps(data, name):
        if class_of(step) in classes:
            args = section(step, "init_args")
            sides = checks.items("size", args.get("size") or (args.get("height"), args.get("width")), "two sides")
            if len(sides) != 2:
                raise checks.invalid("size", "a height and a width", sides)
            return checks.integer("height", sides[0], 1), checks.integer("width", sides[1], 1)
    return None


def _steps(data: Settings, name: str) -> list[Settings]:
    """A transform's steps. terratorch takes a list of them, an albumentations `Compose`, or a list with one in it."""
    listed = [data[name]] if isinstance(data.get(name), Mapping) else entries(data, name)
    return [
        step
        for entry in listed
        for step in (entries(section(entry, "init_args"), "transforms") if class_of(entry) == "Compose" else [entry])
    ]
