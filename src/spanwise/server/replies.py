"""Runs a body's requests and sends their results, whole or as a stream, for as long as the client stays."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterable
from typing import Any, Generic, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from spanwise.core.logs import logger
from spanwise.core.outputs import RequestOutput
from spanwise.engine.background import OutputStream
from spanwise.engine.generation import GenerationRequest
from spanwise.engine.request import Request
from spanwise.server.errors import ApiError, encode_json, json_response
from spanwise.server.service import Service

Json = dict[str, Any]
R = TypeVar("R", bound=Request)


class Reply(Response, ABC, Generic[R]):
    """A route's format. Nothing is queued until it is sent, so nothing can be left running."""

    stream_type = b"text/event-stream; charset=utf-8"
    closing = b"data: [DONE]\n\n"

    def __init__(self, service: Service, requests: list[R], stream: bool = False) -> None:
        super().__init__()
        self.service, self.requests, self._streams = service, requests, stream
        self._index_of = {request.id: index for index, request in enumerate(requests)}

    @abstractmethod
    def whole(self, results: list[Any]) -> Json: ...

    def respond(self, results: list[Any]) -> Response:
        return json_response(self.whole(results))

    def events(self, prompt_index: int, result: RequestOutput) -> Iterable[Json]:
        return ()

    def last_events(self) -> Iterable[Json]:
        return ()

    def error_events(self, error: ApiError) -> Iterable[Json]:
        return [error.body()]

    def frame(self, event: Json) -> bytes:
        return b"data: " + encode_json(event) + b"\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self.service
        service.check_room()
        outputs = service.llm._submit(self.requests)
        service.open_requests += len(self.requests)
        sending = self._send_stream(outputs, send) if self._streams else self._send_whole(outputs, scope, receive, send)
        try:
            await while_connected(receive, sending)
        finally:
            service.open_requests -= len(self.requests)
            service.background.release(outputs)

    async def _send_whole(self, outputs: OutputStream, scope: Scope, receive: Receive, send: Send) -> None:
        results = {result.request_id: self._checked(result) async for result in outputs}
        ordered = [results[request.id] for request in self.requests]
        response = await asyncio.to_thread(self.respond, ordered)
        await response(scope, receive, send)

    async def _send_stream(self, outputs: OutputStream, send: Send) -> None:
        headers = [(b"content-type", self.stream_type), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for result in outputs:
                is_large = result.prompt_logprobs or result.outputs[0].hidden_states is not None
                data = await asyncio.to_thread(self._frames, result) if is_large else self._frames(result)
                await send({"type": "http.response.body", "body": data, "more_body": True})
            last = self.last_events()
        except Exception as error:
            if ApiError.of(error).status == 500:
                logger.exception("A stream failed.")
            last = self.error_events(ApiError.of(error))
        await send({"type": "http.response.body", "body": b"".join(map(self.frame, last)) + self.closing})

    def _frames(self, result: RequestOutput) -> bytes:
        return b"".join(map(self.frame, self.events(self._index_of[result.request_id], self._checked(result))))

    def _checked(self, result: Any) -> Any:
        request = self.requests[self._index_of[result.request_id]]
        if not isinstance(request, GenerationRequest):
            return result
        if result.finished and (output_logger := self.service.output_logger):
            for choice in request.choices:
                output_logger.log_outputs(
                    request.id, choice.text, choice.sequence.output_ids, choice.sequence.finish_reason
                )
        for output in result.outputs:
            if output.finish_reason == "error":  # its own processors or masks did it, so the server is not at fault
                raise ApiError(400, f"The request failed while it ran: {output.stop_reason}")
        return result


async def while_connected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Does the work, or cancels it when the client leaves."""
    tasks = [asyncio.create_task(work), asyncio.create_task(_disconnection(receive))]
    try:
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
    finally:
        for task in tasks:
            task.cancel()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
