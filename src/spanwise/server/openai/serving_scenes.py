"""The form of /pooling that segments or embeds a satellite scene."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from spanwise.core.errors import InvalidInputError
from spanwise.geo import require_extra
from spanwise.geo.request import SceneFiles
from spanwise.geo.running import in_thread, run_async
from spanwise.prompts.media.sources import confined, read_url
from spanwise.server.http import limits
from spanwise.server.http.json_writer import PIECE, Deferred, Json, base64_json, json_pieces
from spanwise.server.http.responses import PiecesResponse
from spanwise.server.openai.pooling_protocol import PoolingBody
from spanwise.server.openai.scene_protocol import SceneData
from spanwise.server.service import Service
from spanwise.utils import preparation


class SceneResponse(Response):
    def __init__(self, service: Service, response_id: str, body: PoolingBody, data: SceneData) -> None:
        super().__init__()
        require_extra()
        from spanwise.geo.job import Job

        self._service, self._id, self._data, self._priority = service, response_id, data, body.priority
        self._adapter, self._folder, args = service.adapters.find(body.model), None, service.args
        if data.out_data_format == "path":
            self._folder = confined(data.out_path or ".", args.allowed_output_path, "--allowed-output-path", "out_path")
            if not os.path.isdir(self._folder):
                raise InvalidInputError("out_path must be a folder that exists.", "out_path")
        preparation.mark_heavy()
        with contextlib.ExitStack() as closing:
            self._files = files = SceneFiles(data, body.task, closing, max_pixels=limits.MAX_SCENE_PIXELS)
            sources = files.sources(self._local, self._fetch)
            readable = Path(args.allowed_local_media_path) if data.data_format == "path" else files.uploads
            self._job = Job(service.input_processor.pooler, sources, files.outputs["data"], files.options, readable)
            closing.callback(self._job.close)
            preparation.hold(self._job.memory_needed, "data")
            self._closing = closing.pop_all()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._closing:
            with self._service.admitted(1):
                result = await run_async(self._job, self._encode)
            result.warnings += self._data.warnings
            outputs = await in_thread(self._files.move_outputs, self._folder) if self._folder else self._inline()
            form = self._data.out_data_format
            data = {"data_format": form, "type": form, "format": "tiff", **outputs, "request_id": self._id}
            content = {
                "request_id": self._id,
                "created_at": int(time.time()),
                "data": data | dataclasses.asdict(result),
            }
            await (await in_thread(PiecesResponse, json_pieces(content)))(scope, receive, send)

    def _local(self, path: str) -> Path:
        """A link is checked by where it leads, and keeps its own name, which may tell its band."""
        folder = self._service.args.allowed_local_media_path
        resolved = confined(path, folder, "--allowed-local-media-path", "data")
        return resolved if path.startswith("file://") else Path(folder, path)

    def _fetch(self, url: str, copy: Path) -> None:
        args = self._service.args
        copy.write_bytes(read_url(url, args.allowed_media_domains, args.max_body_bytes, "data"))

    async def _encode(self, prompts: list[Any]) -> list[Any]:
        service, build = self._service, self._service.input_processor.pooling_request
        names = [service.request_id(self._id, index) for index in range(len(prompts))]
        settings = self._job.params, self._priority, None, self._adapter
        requests = await in_thread(
            lambda: [build(name, own, *settings) for name, own in zip(names, prompts, strict=True)]
        )
        with service.llm.submit(requests) as outputs:
            results = {output.request_id: output async for output in outputs}
        return [results[name] for name in names]

    def _inline(self) -> Json:
        """The output files as JSON values, which are read as they are sent."""

        def pieces(path: Path) -> Iterator[bytes]:
            file = self._closing.enter_context(path.open("rb"))
            return iter(lambda: file.read(PIECE), b"")

        outputs = self._files.outputs.items()
        return {name: (Deferred if name == "polygons" else base64_json)(pieces(path)) for name, path in outputs}
