"""Relays each HTTP request to a replica, and its reply back to the client.

Ray's proxy routes before it reads a body, so it cannot see a prompt's prefix. The front reads the body first and gives
the router its prefix hashes. Validation is left to the replica.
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
    """The Ray Serve ingress deployment, in front of all the replicas."""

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
        start: Message | None = None  # the reply's status and headers, once they are sent
        try:
            # With no replica alive, /health times out, and other requests wait for a new replica.
            async with asyncio.timeout(HEALTH_SECONDS if route in ("/health", "/ping") else None):
                async with aclosing(self._reply(scope, body)) as messages:
                    async for message in messages:
                        if route == "/metrics" and message.get("status") == 200:  # so the replica accepted the API key
                            return await self._send_metrics(message, send)
                        start = start or message
                        await send(message)
        except (RayActorError, TimeoutError):
            error = ApiError(503, "No replica could finish this request, and Ray is starting another: retry.")
            await (_end_stream(start, error, send) if start else error.response(route)(scope, receive, send))

    async def _reply(self, scope: Scope, body: bytes) -> AsyncGenerator[Message, None]:
        """Yields a replica's ASGI messages. If the replica dies before it has sent any, another one is tried."""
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

    async def _send_metrics(self, start: Message, send: Send) -> None:
        """Sends the metrics of every replica, told apart by the label `replica`."""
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
        MutableHeaders(scope=start)["content-length"] = str(len(body))
        await send(start)
        await send({"type": "http.response.body", "body": body})


async def _end_stream(start: Message, error: ApiError, send: Send) -> None:
    """Ends a reply that has already begun with an error, as a server-sent event or a line of JSON."""
    is_events = Headers(raw=start["headers"]).get("content-type", "").startswith("text/event-stream")
    frame = b"event: error\ndata: %b\n\n" if is_events else b"%b\n"
    await send({"type": "http.response.body", "body": frame % encode_json(error.body())})
