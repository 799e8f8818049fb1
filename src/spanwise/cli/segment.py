"""Map a satellite scene into classes, such as a flood map, or into embeddings."""

import argparse
import contextlib
import re
import signal
import sys
from pathlib import Path

from spanwise.cli.flags import add_engine_flags, add_flags, engine_options, given
from spanwise.geo.options import SceneOptions
from spanwise.geo.result import ClassArea
from spanwise.utils.declarations import options_of

USAGE = "MODEL SCENE [SCENE ...] MASK [options]"
DEFAULT_SUFFIXES = {"probabilities": ".probabilities.tif", "preview": ".png", "polygons": ".geojson"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # as in Python 3.14, so that --bbox -70.1,48,... parses
    add_engine_flags(parser)
    add = parser.add_argument
    scenes = "a GeoTIFF, JPEG 2000 or VRT file, a file for each band, or a product's folder, .zip or .tar"
    add("scene", type=Path, nargs="+", metavar="SCENE", help=scenes)
    add("mask", type=Path, metavar="MASK", help="the GeoTIFF to write: class numbers, and 255 where there is no data")
    lists = {"bands": "B2,B3,...", "dates": "DATE,...", "bbox": "W,S,E,N"}
    add_flags(
        parser,
        "scene",
        options_of(SceneOptions).values(),
        **{name: {"nargs": "+", "metavar": shown} for name, shown in lists.items()},
        **{name: {"nargs": "?", "const": True, "type": Path, "metavar": "FILE"} for name in DEFAULT_SUFFIXES},
    )


def run(options: argparse.Namespace) -> None:
    from spanwise.geo import require_extra

    require_extra()
    if options.model and options.named_model:  # the model came as a flag, so this is the first of several files
        options.scene, options.named_model = [Path(options.named_model), *options.scene], None
    settings, engine = given(options, options_of(SceneOptions)), engine_options(options)
    for name, suffix in DEFAULT_SUFFIXES.items():
        if settings.get(name) is True:  # the flag was given without a file name
            settings[name] = options.mask.with_suffix(suffix)

    from spanwise.geo.output_files import check_destinations
    from spanwise.llm import LLM

    check_destinations(options.scene, options.mask, SceneOptions(**settings))  # before the model takes time to load
    with contextlib.ExitStack() as stack:
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that partial outputs are removed
        stack.callback(signal.signal, signal.SIGTERM, previous)
        result = stack.enter_context(LLM(**engine)).segment(options.scene, options.mask, **settings)
    if result.classes:
        print(area_table(result.classes))


def area_table(classes: list[ClassArea]) -> str:
    """Each class's pixels, share of the pixels with data, and area."""
    names = [own.name if own.name.isprintable() else repr(own.name) for own in classes]
    total, width = sum(own.pixels for own in classes) or 1, max(map(len, [*names, "class"]))
    lines = [f"value  {'class':{width}}  {'pixels':>13}   share  {'km²':>14}"]
    for own, name in zip(classes, names, strict=True):
        area = "unknown" if own.square_km is None else f"{own.square_km:,.4f}"
        lines.append(f"{own.value:5}  {name:{width}}  {own.pixels:13,}  {own.pixels / total:6.1%}  {area:>14}")
    return "\n".join(lines)
