"""Sends large bodies a piece at a time, so that they are never in memory whole."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Self

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from spanwise.server.http.json_writer import PIECE, join_pieces


class AwaitedResponse(Response):
    """A response that is made only when it is sent, by a coroutine that may wait for the engine."""

    def __init__(self, make: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._make = make

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (await self._make())(scope, receive, send)


class PiecesResponse(Response):
    """A response whose body is encoded on other threads, no faster than its client reads it."""

    def __init__(
        self, pieces: Iterator[bytes], media_type: str = "application/json", headers: dict[str, str] | None = None
    ) -> None:
        """Encodes the first piece, so call this off the event loop."""
        super().__init__(join_pieces(pieces), headers=headers, media_type=media_type)
        self._rest = pieces if len(self.body) >= PIECE else None
        if self._rest is not None:
            del self.headers["content-length"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._rest is None:
            return await super().__call__(scope, receive, send)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        await send_pieces(self._rest, send)
        await send({"type": "http.response.body"})


class StreamSender:
    """Sends the pieces of a stream. Within `async with`, it also sends `keep_alive()` after each silent `interval`."""

    def __init__(self, interval: float, keep_alive: Callable[[], Iterator[bytes]], send: Send) -> None:
        self._interval, self._keep_alive, self._send = interval, keep_alive, send
        self._turn, self._silent_since = asyncio.Lock(), time.monotonic()

    async def __aenter__(self) -> Self:
        self._timer = asyncio.create_task(self._break_silences())
        return self

    async def __aexit__(self, *error: object) -> None:
        self._timer.cancel()

    async def send(self, pieces: Iterator[bytes], is_light: bool) -> None:
        async with self._turn:
            if await send_pieces(pieces, self._send, is_light):
                self._silent_since = time.monotonic()

    async def _break_silences(self) -> None:
        while self._interval:
            await asyncio.sleep(self._silent_since + self._interval - time.monotonic())
            async with self._turn:
                if time.monotonic() >= self._silent_since + self._interval:
                    await send_pieces(self._keep_alive(), self._send, is_light=True)
                    self._silent_since = time.monotonic()


async def send_pieces(pieces: Iterator[bytes], send: Send, is_light: bool = False) -> bool:
    """Sends pieces as body chunks, and tells whether there were any.

    They are encoded on a thread, except for the first chunk if it `is_light`.
    """
    has_sent = False
    while chunk := join_pieces(pieces) if is_light else await asyncio.to_thread(join_pieces, pieces):
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        has_sent, is_light = True, False
        if len(chunk) < PIECE:
            break
    return has_sent
