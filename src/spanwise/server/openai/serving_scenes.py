"""The form of /pooling that segments a GeoTIFF scene."""

import asyncio
import contextlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from spanwise.core.errors import InvalidInputError
from spanwise.geo import require_extra
from spanwise.geo.options import SceneOptions
from spanwise.lora.request import LoRARequest
from spanwise.prompts.media.base64_text import decode_base64
from spanwise.prompts.media.sources import confined, read_url
from spanwise.server.http import limits
from spanwise.server.http.json_writer import PIECE, base64_json, json_pieces
from spanwise.server.http.responses import PiecesResponse
from spanwise.server.openai.pooling_protocol import SceneData
from spanwise.server.service import Service
from spanwise.utils import preparation

T = TypeVar("T")

_THREADS = ThreadPoolExecutor(4, "spanwise-scenes")  # a pool of their own, as one call may read a whole scene


class SceneResponse(Response):
    def __init__(
        self, service: Service, response_id: str, data: SceneData, priority: int, adapter: LoRARequest | None
    ) -> None:
        super().__init__()
        require_extra()
        from spanwise.geo.job import Job

        self._service, self._id, self._data, self._priority = service, response_id, data, priority
        self._adapter, self._folder = adapter, None
        if data.out_data_format == "path":
            allowed = service.args.allowed_output_path
            self._folder = confined(data.out_path or ".", allowed, "--allowed-output-path", "out_path")
            if not os.path.isdir(self._folder):
                raise InvalidInputError("out_path must be a folder that exists.", "out_path")
        with contextlib.ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="spanwise-")))
            source, self._mask = self._source(scratch / "scene.tif"), scratch / "mask.tif"
            options = SceneOptions(bands=data.indices, max_pixels=limits.MAX_SCENE_PIXELS, vllm_encoding=True)
            self._job = Job(service.input_processor.pooler, source, self._mask, options, name="The scene in data")
            preparation.hold(self._job.memory_needed(), "data")
            self._closing = stack.pop_all()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._closing as closing:
            await self._segment()
            if self._folder is None:
                file = closing.enter_context(self._mask.open("rb"))
                result: Any = base64_json(iter(lambda: file.read(PIECE), b""))
            else:
                result = str(await _in_thread(shutil.move, self._mask, self._folder / f"{uuid.uuid4().hex}.tiff"))
            form = self._data.out_data_format
            data = {"data_format": form, "type": form, "format": "tiff", "data": result, "request_id": self._id}
            content = {"request_id": self._id, "created_at": int(time.time()), "data": data}
            await (await _in_thread(PiecesResponse, json_pieces(content)))(scope, receive, send)

    def _source(self, copy: Path) -> Path:
        """The path of the scene: a local file that the server may read, or else `copy`, which this writes."""
        data, args = self._data, self._service.args
        if data.data_format == "path":
            return confined(data.data, args.allowed_local_media_path, "--allowed-local-media-path", "data")
        if data.data_format == "url":
            copy.write_bytes(read_url(data.data, args.allowed_media_domains, args.max_body_bytes, "data"))
            return copy
        try:
            copy.write_bytes(decode_base64("data", data.data))
        except InvalidInputError:
            raise
        except ValueError as error:
            raise InvalidInputError(f"data is not base64 ({error}): send a GeoTIFF's bytes.", "data") from None
        return copy

    async def _segment(self) -> None:
        service, job = self._service, self._job
        with service.admitted(1), contextlib.closing(job):
            await _in_thread(job.open)
            while prompts := await _in_thread(job.next_prompts):
                await self._run(prompts)
            await _in_thread(job.commit)

    async def _run(self, prompts: list[Any]) -> None:
        service, build = self._service, self._service.input_processor.pooling_request
        names = [service.request_id(self._id, index) for index in range(len(prompts))]
        requests = await _in_thread(
            lambda: [
                build(n, p, None, self._priority, None, self._adapter) for n, p in zip(names, prompts, strict=True)
            ]
        )
        with service.llm.submit(requests) as outputs:
            logits = {output.request_id: output.outputs.data async for output in outputs}
        await _in_thread(self._job.write, [logits[name] for name in names])


async def _in_thread(work: Callable[..., T], *arguments: Any) -> T:
    """Runs `work` on a thread. If cancelled, it still waits for the work, so that no file is closed while in use."""
    running = asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            await running
        raise
