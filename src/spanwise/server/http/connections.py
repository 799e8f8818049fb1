"""Accepts connections only as fast as there is room for them, and closes those whose clients have stalled."""

import asyncio
import contextlib
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from spanwise.server.admission import Admission
from spanwise.server.http import limits
from spanwise.server.options import ServerArgs
from spanwise.utils.logs import logger

SPARE_DESCRIPTORS = 64
SECONDS_BETWEEN_SWEEPS = 0.25
IDLE_SECONDS = 2  # of silence, after which a connection is closed if others cannot get in


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, which also records how long it has been waiting for its client."""

    headers_awaited_since: float | None = None
    unread_since: float | None = None
    on_close: Callable[[], None]
    _heard_at = 0.0
    _header_bytes: int | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.headers_awaited_since = time.monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.on_close()

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        if self._header_bytes is not None:  # the headers began in an earlier read
            self._header_bytes += len(data)
        super().data_received(data)
        if (self._header_bytes or 0) > limits.MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The URL and headers take over {limits.MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= limits.MAX_PIPELINED:
            raise ValueError("too many pipelined requests")  # which the parser turns into a 400
        self.headers_awaited_since = self._header_bytes = None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        # The request was refused, and its client reads that only after sending the rest.
        if self.cycle.response_complete:
            self.headers_awaited_since = self._heard_at
        super().on_body(body)

    def on_response_complete(self) -> None:
        self.headers_awaited_since = None if self.pipeline else time.monotonic()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self.unread_since = time.monotonic()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.unread_since = None

    def silent_since(self) -> float | None:
        """The time since which the client has owed a request or more of a body, or None if it owes nothing."""
        if self.headers_awaited_since is None and self.cycle.more_body and not self.flow.read_paused:
            return self._heard_at
        return self.headers_awaited_since


class Acceptor:
    """Accepts connections up to a limit, and leaves further clients waiting in the kernel's queue.

    Without a limit, the event loop would drop clients once the process ran out of file descriptors.
    """

    def __init__(self, server: uvicorn.Server, args: ServerArgs, admission: Admission) -> None:
        self._server, self._admission, self._timeout = server, admission, args.client_timeout
        # A request may need a second descriptor, for a URL or a file.
        most = min(args.max_queued_requests + limits.SPARE_CONNECTIONS, _raise_descriptor_limit() // 2)
        self._room = asyncio.Semaphore(max(1, most - SPARE_DESCRIPTORS // 2))
        self._openings: dict[asyncio.Task[None], float] = {}
        """The connections that are in their TLS handshake, each with the time at which it began."""

    async def accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            await self._room.acquire()
            try:
                client = await _next_client(listener)
            except OSError as error:
                logger.warning("A connection could not be accepted: %s", error)
                self._room.release()
                await asyncio.sleep(SECONDS_BETWEEN_SWEEPS)
            else:
                self._openings[opening := asyncio.create_task(self._open(client))] = time.monotonic()
                opening.add_done_callback(self._openings.pop)

    async def sweep(self) -> None:
        """Closes stalled connections. A client that does not read is cut off only while the server is saturated."""
        while True:
            await asyncio.sleep(SECONDS_BETWEEN_SWEEPS)
            now, is_full = time.monotonic(), self._room.locked()
            is_saturated = is_full or self._admission.is_saturated
            for opening, since in self._openings.items():
                if is_full and now - since > IDLE_SECONDS:
                    opening.cancel()
            for each in [each for each in self._server.server_state.connections if isinstance(each, Connection)]:
                if each.transport.get_write_buffer_size():
                    is_over = (
                        is_saturated and now - (each.unread_since or each.headers_awaited_since or now) > self._timeout
                    )
                else:
                    is_over = now - (each.headers_awaited_since or now) > self._timeout
                    is_over |= is_full and now - (each.silent_since() or now) > IDLE_SECONDS
                if is_over:
                    each.transport.abort()

    async def _open(self, client: socket.socket) -> None:
        server, config = self._server, self._server.config
        connection = Connection(config=config, server_state=server.server_state, app_state=server.lifespan.state)
        connection.on_close = self._room.release
        tls: dict[str, Any] = {"ssl": config.ssl, "ssl_handshake_timeout": self._timeout} if config.ssl else {}
        try:
            with contextlib.suppress(OSError):  # such as a failed handshake
                await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, client, **tls)
        finally:
            if connection.transport is None:
                connection.on_close = lambda: None
                client.close()
                self._room.release()


async def _next_client(listener: socket.socket) -> socket.socket:
    """Accepts a client, without yielding to the event loop if one is waiting, so that a burst gets in at once."""
    try:
        return listener.accept()[0]
    except BlockingIOError:
        return (await asyncio.get_running_loop().sock_accept(listener))[0]


def _raise_descriptor_limit() -> int:
    """Raises the soft limit on file descriptors, whose usual 1,024 is less than the queue holds, and returns it."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1 << 16 if hard == resource.RLIM_INFINITY else hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
