"""The GeoTIFF form of /pooling."""

import asyncio
import base64
import binascii
import contextlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from spanwise.core.adapters import LoRARequest
from spanwise.core.errors import InvalidInputError
from spanwise.core.scene_options import SceneOptions
from spanwise.geo import require_extra
from spanwise.prompts.sources import confined
from spanwise.server import limits
from spanwise.server.errors import json_response
from spanwise.server.replies import while_connected
from spanwise.server.schemas import SceneData
from spanwise.server.service import Service

if TYPE_CHECKING:
    from spanwise.geo.job import Job

T = TypeVar("T")


class SceneReply(Response):
    def __init__(
        self, service: Service, reply_id: str, data: SceneData, priority: int, adapter: LoRARequest | None
    ) -> None:
        super().__init__()
        require_extra()
        self._service, self._id, self._data, self._priority = service, reply_id, data, priority
        self._adapter = adapter
        args, self._path, self._folder = service.args, None, None
        if data.data_format == "path":
            self._path = confined(data.data, args.allowed_local_media_path, "--allowed-local-media-path", "data")
        if data.out_data_format == "path":
            self._folder = confined(data.out_path or ".", args.allowed_output_path, "--allowed-output-path", "out_path")
            if not os.path.isdir(self._folder):
                raise InvalidInputError("out_path must be a folder that exists.", "out_path")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            with tempfile.TemporaryDirectory(prefix="spanwise-") as scratch:
                result = await self._segment(Path(scratch))
            form = self._data.out_data_format
            data = {"data_format": form, "type": form, "format": "tiff", "data": result, "request_id": self._id}
            await json_response({"request_id": self._id, "created_at": int(time.time()), "data": data})(
                scope, receive, send
            )

        self._service.check_room()
        self._service.open_requests += 1
        try:
            await while_connected(receive, answer())
        finally:
            self._service.open_requests -= 1

    async def _segment(self, scratch: Path) -> str:
        from spanwise.geo.job import Job

        source, mask = self._path or await self._received(scratch / "scene.tif"), scratch / "mask.tif"
        options = SceneOptions(bands=self._data.indices, most_pixels=limits.MOST_SCENE_PIXELS, vllm_encoding=True)
        job = Job(self._service.intake.pooler, source, mask, options, name="The scene in data")
        try:
            await _in_thread(job.open)
            while prompts := await _in_thread(job.next_prompts):
                await self._run(job, prompts)
            await _in_thread(job.commit)
        finally:
            job.close()
        if self._folder is None:
            return await _in_thread(lambda: base64.b64encode(mask.read_bytes()).decode())
        return str(await _in_thread(shutil.move, mask, self._folder / f"{uuid.uuid4().hex}.tiff"))

    async def _received(self, path: Path) -> Path:
        from spanwise.prompts.fetching import fetch

        args = self._service.args
        try:
            if self._data.data_format == "url":
                content = await fetch(self._data.data, args.allowed_media_domains, args.max_body_bytes, "data")
            else:
                content = await _in_thread(base64.b64decode, self._data.data.encode())
        except binascii.Error as error:
            raise InvalidInputError(f"data is not base64 ({error}): send a GeoTIFF's bytes.", "data") from None
        await _in_thread(path.write_bytes, content)
        return path

    async def _run(self, job: "Job", prompts: list[Any]) -> None:
        service, build = self._service, self._service.intake.pooling_request
        names = [service.request_id(self._id, index) for index in range(len(prompts))]
        requests = await _in_thread(
            lambda: [
                build(n, p, None, self._priority, None, self._adapter) for n, p in zip(names, prompts, strict=True)
            ]
        )
        outputs = service.llm._submit(requests)
        try:
            logits = {output.request_id: output.outputs.data async for output in outputs}
        finally:
            service.background.release(outputs)
        await _in_thread(job.write, [logits[name] for name in names])


async def _in_thread(work: Callable[..., T], *arguments: Any) -> T:
    """If cancelled, it still waits for the work, so that files are not closed under it."""
    running = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            await running
        raise
