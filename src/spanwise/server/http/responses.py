"""Sends large bodies a piece at a time, so that they are never in memory whole."""

import asyncio
from collections.abc import Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from spanwise.server.http.json_writer import PIECE, join_pieces


class PiecesResponse(Response):
    """A response whose body is encoded on other threads, no faster than its client reads it."""

    def __init__(
        self, pieces: Iterator[bytes], media_type: str = "application/json", headers: dict[str, str] | None = None
    ) -> None:
        """This encodes the first piece, so call it off the event loop."""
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


async def send_pieces(pieces: Iterator[bytes], send: Send, is_light: bool = False) -> None:
    """Sends pieces as body chunks. They are encoded on a thread, except for the first if it `is_light`."""
    while chunk := join_pieces(pieces) if is_light else await asyncio.to_thread(join_pieces, pieces):
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        if len(chunk) < PIECE:
            return
        is_light = False
