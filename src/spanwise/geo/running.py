"""Runs a job to its end, on `LLM` or on an event loop."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from spanwise.geo import require_extra
from spanwise.geo.options import SceneOptions, path_of, paths_of
from spanwise.geo.result import SceneResult
from spanwise.loading.pooler import Pooler
from spanwise.pooling_params import PoolingParams
from spanwise.utils.logs import logger

if TYPE_CHECKING:
    from spanwise.geo.job import Job

T = TypeVar("T")

_THREADS = ThreadPoolExecutor(4, "spanwise-scenes")  # a pool of their own, as one call may read a whole scene


def map_scene(
    pooler: Pooler,
    scene: Any,
    output: Any,
    options: SceneOptions,
    encode: Callable[[list[Any], PoolingParams], list[Any]],
    use_tqdm: bool = False,
) -> SceneResult:
    """Runs a job on `LLM.encode`. `scene` is one path or several."""
    require_extra()
    from spanwise.geo.job import Job

    with contextlib.closing(Job(pooler, paths_of("scene", scene), path_of("mask", output), options)) as job:
        return _run(job, encode, use_tqdm)


def _run(job: "Job", encode: Callable[[list[Any], PoolingParams], list[Any]], use_tqdm: bool) -> SceneResult:
    """The summary and each warning are logged as soon as they are known, since a scene can take an hour."""
    from tqdm import tqdm

    job.start()
    logger.info("%s", job.result.summary)
    logged = 0
    with tqdm(total=job.total, unit="tile", disable=not use_tqdm) as bar:
        while True:
            prompts = job.next_prompts()
            for warning in job.result.warnings[logged:]:
                logger.warning("%s", warning)
                logged += 1
            job.write([result.outputs.data for result in encode(prompts, job.params)] if prompts else [])
            bar.update(job.done - bar.n)
            if not prompts:
                break
    job.commit()
    return job.result


async def run_async(job: "Job", encode: Callable[[list[Any]], Awaitable[list[Any]]]) -> SceneResult:
    await in_thread(job.start)
    while prompts := await in_thread(job.next_prompts):
        await in_thread(job.write, [result.outputs.data for result in await encode(prompts)])
    await in_thread(job.commit)
    return job.result


async def in_thread(work: Callable[..., T], *arguments: Any) -> T:
    """Runs `work` on a thread. If cancelled, it still waits for the work, so that no file is closed while in use."""
    running = asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            await running
        raise
