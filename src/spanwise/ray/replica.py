"""One engine behind the whole HTTP API, as a Ray Serve replica."""

import asyncio
import contextlib
import gc
import os
from collections.abc import AsyncIterator

from ray import serve
from starlette.types import Message, Scope

from spanwise.ray.replicas import Replicas
from spanwise.server.options import ServerArgs
from spanwise.utils.logs import logger


class Replica:
    """The Ray Serve deployment that runs one engine and the server's ASGI app."""

    async def __init__(self, replicas: Replicas, args: ServerArgs) -> None:  # type: ignore[misc]
        replicas.set_thread_count()
        from spanwise.server.app import build_app
        from spanwise.server.processors import ProcessorRegistry
        from spanwise.server.registry import start_models

        self._closing = contextlib.ExitStack()
        processors = ProcessorRegistry(args.logits_processors)
        self._registry = self._closing.enter_context(start_models([(replicas.engine_args, args)], processors))
        self._app, self._llm = build_app(self._registry), self._registry.models[0].llm
        self._name = serve.get_replica_context().replica_id.unique_id
        gc.freeze()

    async def answer(self, scope: Scope, body: bytes, prefixes: list[bytes]) -> AsyncIterator[list[Message]]:
        """Yields the reply's ASGI messages, as many at a time as are ready. `prefixes` is for the router."""
        from spanwise.server.http.json_writer import PIECE

        if not self._llm.is_running:
            # A stopped engine looks idle, so it would draw every request. If the process exits, Ray replaces the
            # replica, and the front sends this request to another.
            logger.error("The engine has stopped, so its replica exits.")
            self._closing.close()
            os._exit(1)
        received: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        sent: asyncio.Queue[Message | None] = asyncio.Queue()
        taken = asyncio.Event()

        async def send(message: Message) -> None:
            sent.put_nowait(message)
            if len(message.get("body", b"")) >= PIECE:  # a large reply is produced no faster than Ray reads it
                taken.clear()
                await taken.wait()

        work = asyncio.ensure_future(self._app(scope, received.get, send))
        work.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while first := await sent.get():
                ready = [first, *(sent.get_nowait() for _ in range(sent.qsize()))]
                yield [message for message in ready if message]
                if sent.empty():
                    taken.set()
                if ready[-1] is None:
                    break
            if error := work.exception():  # the app has already sent the client a 500
                logger.error("A request failed.", exc_info=error)
        finally:
            work.cancel()

    async def metrics(self) -> tuple[str, bytes]:
        """This replica's name, and its metrics in Prometheus' text format."""
        return self._name, self._registry.exposition()

    async def check_health(self) -> None:
        await self._llm.check_health()

    def __del__(self) -> None:
        self._closing.close()
