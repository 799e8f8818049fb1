"""Passes each HTTP request to a replica, and its reply back.

Ray's proxy routes before it reads a body, so it cannot see a prefix. This does, and leaves parsing to the replica.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayActorError
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spanwise.core.errors import InvalidInputError
from spanwise.ray.prefixes import prefixes
from spanwise.server.http.errors import ApiError, encode_json
from spanwise.server.http.uploads import receive_body
from spanwise.server.options import ServerArgs
from spanwise.utils.budget import Budget

SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "root_path", "query_string", "client", "server")
TRIES = 3  # few, in case it is the request that kills its replicas
HEALTH_SECONDS = 10


class Front:
    def __init__(self, replicas: Any, args: ServerArgs, memory_bytes: int) -> None:
        self._replicas, self._streaming = replicas, replicas.options(stream=True)
        self._args, self._budget = args, Budget(memory_bytes)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:  # uvicorn mistakes a method for ASGI 2
            if scope["type"] == "http":
                await self._serve(scope, receive, send)

        return app

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        passed = {key: scope.get(key) for key in SCOPE_KEYS} | {"headers": list(scope["headers"])}
        route = scope["path"].removeprefix(scope["root_path"])
        with self._budget.claim() as claim:
            try:
                body = bytes(await receive_body(Request(passed, receive), self._args, claim))
            except (ApiError, InvalidInputError) as error:
                return await ApiError.of(error).response(route)(scope, receive, send)
            claim.settle()
            await self._relay(passed, route, body, receive, send)

    async def _relay(self, scope: Scope, route: str, body: bytes, receive: Receive, send: Send) -> None:
        opening: Message | None = None
        try:
            # With no replica alive, other requests wait for a new one.
            async with asyncio.timeout(HEALTH_SECONDS if route == "/health" else None):
                async with aclosing(self._reply(scope, body)) as messages:
                    async for message in messages:
                        if route == "/metrics" and message.get("status") == 200:  # so the key was right
                            return await self._send_metrics(message, send)
                        opening = opening or message
                        await send(message)
        except (RayActorError, TimeoutError):
            error = ApiError(503, "No replica could finish this request, and Ray is starting another: retry.")
            await (_end_stream(opening, error, send) if opening else error.response(route)(scope, receive, send))

    async def _reply(self, scope: Scope, body: bytes) -> AsyncGenerator[Message, None]:
        """A request whose replica dies goes to another, unless the client has seen some of the reply."""
        digests, began = prefixes(body), False
        for tries_left in reversed(range(TRIES)):
            batches = self._streaming.answer.remote(scope, body, prefixes=digests)
            try:
                async for batch in batches:
                    began = True
                    for message in batch:
                        yield message
                return
            except RayActorError:
                if began or not tries_left:
                    raise
            except BaseException:  # Ray cancels this task when the client leaves
                batches.cancel()
                raise

    async def _send_metrics(self, opening: Message, send: Send) -> None:
        """Every replica's, told apart by a label."""
        families: dict[str, Any] = {}
        for result in await self._replicas.broadcast("metrics").results_async(return_exceptions=True):
            if isinstance(result, Exception):
                continue
            name, text = result
            for family in text_string_to_metric_families(text.decode()):
                samples = [sample._replace(labels=sample.labels | {"replica": name}) for sample in family.samples]
                family.samples = []
                families.setdefault(family.name, family).samples += samples
        body = generate_latest(SimpleNamespace(collect=families.values))
        MutableHeaders(scope=opening)["content-length"] = str(len(body))
        await send(opening)
        await send({"type": "http.response.body", "body": body})


async def _end_stream(opening: Message, error: ApiError, send: Send) -> None:
    is_events = Headers(raw=opening["headers"]).get("content-type", "").startswith("text/event-stream")
    frame = b"event: error\ndata: %b\n\n" if is_events else b"%b\n"
    await send({"type": "http.response.body", "body": frame % encode_json(error.body())})
