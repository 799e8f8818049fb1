"""Segment a satellite scene into a mask, such as a flood map."""

import argparse
import contextlib
import signal
import sys
from pathlib import Path

from spanwise.cli.flags import add_engine_flags, add_flags, engine_options, given
from spanwise.geo.options import SceneOptions
from spanwise.utils.declarations import options_of
from spanwise.utils.logs import logger

USAGE = "MODEL SCENE MASK [options]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add = parser.add_argument
    add("scene", type=Path, metavar="SCENE", help="a GeoTIFF of 6, 12 or 13 bands")
    add("mask", type=Path, metavar="MASK", help="the GeoTIFF to write: class numbers, and 255 where there is no data")
    add_flags(
        parser,
        "scene",
        options_of(SceneOptions).values(),
        bands={"nargs": "+", "type": band_numbers, "metavar": "N,N,..."},
        probabilities={"nargs": "?", "const": True, "type": Path, "metavar": "TIF"},
    )


def band_numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if number.strip()]


def run(options: argparse.Namespace) -> None:
    from spanwise.geo import require_extra

    require_extra()
    scene = given(options, options_of(SceneOptions))
    if scene.get("probabilities") is True:  # the flag was given without a file name
        scene["probabilities"] = options.mask.with_suffix(".probabilities.tif")
    if "bands" in scene:
        scene["bands"] = [band for group in scene["bands"] for band in group]
    settings, engine = SceneOptions(**scene), engine_options(options)

    from tqdm import tqdm

    from spanwise.geo.job import Job
    from spanwise.geo.output_files import check_destinations
    from spanwise.llm import LLM

    check_destinations(options.scene, options.mask, settings)
    with contextlib.ExitStack() as stack:
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that partial outputs are removed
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
