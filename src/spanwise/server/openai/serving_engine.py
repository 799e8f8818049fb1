"""The base of every response that runs requests on the engine, as `OpenAIServing` is in vLLM."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from spanwise.engine.generation_request import GenerationRequest
from spanwise.engine.output_stream import OutputStream
from spanwise.engine.request import Request
from spanwise.outputs import RequestOutput
from spanwise.server.http.errors import ApiError
from spanwise.server.http.json_writer import Json, json_pieces
from spanwise.server.http.responses import PiecesResponse, StreamSender
from spanwise.server.service import Service
from spanwise.utils.logs import logger

R = TypeVar("R", bound=Request)

LIGHT_TOKENS = 32  # an output of up to this many tokens is encoded on the event loop, and not on a thread


class EngineResponse(Response, ABC, Generic[R]):
    """Submits its requests when it is sent, and sends their results in one body or as a stream of events.

    A subclass gives a route's format. Nothing is queued before the response is sent, so nothing can be left running.
    """

    stream_type = b"text/event-stream; charset=utf-8"
    closing = b"data: [DONE]\n\n"

    def __init__(self, service: Service, requests: list[R], stream: bool = False) -> None:
        super().__init__()
        self.service, self.requests, self._streams = service, requests, stream
        self._index_of = {request.id: index for index, request in enumerate(requests)}

    @abstractmethod
    def full_body(self, results: list[Any]) -> Json:
        """The body of a response that is not streamed. Its large parts are `Deferred`."""

    def respond(self, results: list[Any]) -> Response:
        return PiecesResponse(json_pieces(self.full_body(results)))

    def events(self, prompt_index: int, result: RequestOutput) -> Iterable[Json]:
        """The streaming events for one output of the prompt at `prompt_index`."""
        return ()

    def last_events(self) -> Iterable[Json]:
        """The events that end a successful stream."""
        return ()

    def error_events(self, error: ApiError) -> Iterable[Json]:
        """The events that end a failed stream."""
        return [error.body()]

    def frame(self, event: Json) -> Iterator[bytes]:
        """Encodes one event, by default as a server-sent event."""
        yield b"data: "
        yield from json_pieces(event)
        yield b"\n\n"

    def keep_alive(self) -> Iterator[bytes]:
        """What a silent stream sends, so that proxies and clients go on waiting. By default it is a comment."""
        yield b": keep-alive\n\n"

    def is_light(self, prompt_index: int, result: RequestOutput) -> bool:
        """Whether an output's events are quick enough to encode on the event loop."""
        if any(own.hidden_states_array is not None or own.attentions_array is not None for own in result.outputs):
            return False
        return sum(len(output.token_ids) or 1 for output in result.outputs) <= LIGHT_TOKENS

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.service.admitted(len(self.requests)), self.service.llm.submit(self.requests) as outputs:
            if self._streams:
                return await self._send_stream(outputs, send)
            results = {result.request_id: self._checked(result) async for result in outputs}
            response = await asyncio.to_thread(self.respond, [results[request.id] for request in self.requests])
            await response(scope, receive, send)

    async def _send_stream(self, outputs: OutputStream, send: Send) -> None:
        headers = [(b"content-type", self.stream_type), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async with StreamSender(self.service.args.sse_keep_alive_interval, self.keep_alive, send) as stream:
            try:
                async for result in outputs:
                    index = self._index_of[result.request_id]
                    events = self.events(index, self._checked(result))
                    await self._send_events(events, stream, self.is_light(index, result))
                await self._send_events(self.last_events(), stream, is_light=False)
            except Exception as error:
                if ApiError.of(error).status == 500:
                    logger.exception("A stream failed.")
                await self._send_events(self.error_events(ApiError.of(error)), stream, is_light=True)
        await send({"type": "http.response.body", "body": self.closing})

    async def _send_events(self, events: Iterable[Json], stream: StreamSender, is_light: bool) -> None:
        if events:  # an empty list needs no trip to a thread
            await stream.send((piece for event in events for piece in self.frame(event)), is_light)

    def _checked(self, result: Any) -> Any:
        """Logs a finished generation if the operator asked for that, and raises if it failed."""
        request = self.requests[self._index_of[result.request_id]]
        if not isinstance(request, GenerationRequest):
            return result
        if result.finished and (output_logger := self.service.output_logger):
            for choice in request.choices:
                output_logger.log_outputs(
                    request.id, choice.text, choice.sequence.output_ids, choice.sequence.finish_reason
                )
        for output in result.outputs:
            if output.finish_reason == "error":  # its own logits processors or grammar failed, not the server
                raise ApiError(400, f"The request failed while it ran: {output.stop_reason}")
        return result
