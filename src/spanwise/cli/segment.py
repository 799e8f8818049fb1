"""Draw a mask of a satellite scene, such as a flood map."""

import argparse
import contextlib
import signal
import sys
from pathlib import Path

from spanwise.cli.options import add_engine_flags, engine_options, field_names, given
from spanwise.geo.options import SceneOptions
from spanwise.utils.logs import logger

USAGE = "MODEL SCENE MASK [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add = parser.add_argument
    add("scene", type=Path, metavar="SCENE", help="a GeoTIFF of 6, 12 or 13 bands")
    add("mask", type=Path, metavar="MASK", help="the GeoTIFF to write: class numbers, and 255 where there is no data")
    add("--preview", type=Path, metavar="PNG", help="also draw the mask over the scene")
    add("--probabilities", nargs="?", const=True, type=Path, metavar="TIF", help="also write a band for each class")
    add("--overwrite", action="store_true", help="replace existing files even if they are not earlier outputs")
    add("--bands", nargs="+", type=band_numbers, metavar="N,N,...", help="the bands to use, counted from 0")
    add(
        "--scale",
        type=float,
        metavar="X",
        help="reflectance is value × scale + offset (default: decided from the scene)",
    )
    add("--offset", type=float, default=0.0, metavar="X", help="default: 0")
    add("--nodata", type=float, metavar="X", help="the value that means no data (default: the file's)")
    add("--tile", type=int, default=512, metavar="N", help="a tile's side in pixels (default: 512)")
    add("--overlap", type=int, default=0, metavar="N", help="pixels that tiles share, which softens seams (default: 0)")


def band_numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if number.strip()]


def run(options: argparse.Namespace) -> None:
    from spanwise.geo import require_extra

    require_extra()
    if options.probabilities is True:
        options.probabilities = options.mask.with_suffix(".probabilities.tif")
    options.bands = options.bands and [band for group in options.bands for band in group]
    settings, engine = SceneOptions(**given(options, field_names(SceneOptions))), engine_options(options)

    from tqdm import tqdm

    from spanwise.geo.job import Job
    from spanwise.geo.products import check_destinations
    from spanwise.llm import LLM

    check_destinations(options.scene, options.mask, settings)
    with contextlib.ExitStack() as stack:
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that drafts are removed then too
        stack.callback(signal.signal, signal.SIGTERM, previous)
        llm = stack.enter_context(LLM(**engine))
        job = stack.enter_context(
            contextlib.closing(Job(llm._engine.input_processor.pooler, options.scene, options.mask, settings))
        )
        job.open()
        logger.info("%s", job.decisions)
        with tqdm(total=job.total, unit="tile") as bar:
            while prompts := job.next_prompts():
                job.write([result.outputs.data for result in llm.encode(prompts, use_tqdm=False)])
                bar.update(job.done - bar.n)
            bar.update(job.done - bar.n)
        job.commit()
