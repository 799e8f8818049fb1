"""Handles one POST request from its first byte to its response's last, within its claim on the memory budget."""

import asyncio
import uuid
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from spanwise.server.http import headers, limits
from spanwise.server.http.bodies import read_body
from spanwise.server.http.uploads import declared_length
from spanwise.server.routes import Route
from spanwise.server.service import Service
from spanwise.utils.budget import FREE_BYTES


class RequestHandler(Response):
    """Reads the body, builds the engine requests and sends the response. All of it stops if the client disconnects."""

    def __init__(self, service: Service, route: Route, on_prepared: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._service, self._route, self._on_prepared = service, route, on_prepared

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, route, request = self._service, self._route, Request(scope, receive)

        async def answer() -> None:
            name = _response_id(route.id_prefix, request, getattr(body, "request_id", None))
            async with service.until_closed():
                reply = await service.preparer.run(claim, route.prepare, service, name, body)
            claim.settle()
            self._on_prepared()
            await reply(scope, receive, _reporting_load(service, request, send))

        service.check_arrival(has_large_body=declared_length(request) > FREE_BYTES)
        with service.budget.claim() as claim:
            async with service.until_closed():
                body = await read_body(request, route.schema, service.args, claim, service.preparer)
            if route.model_header:
                body.model = request.headers.get(route.model_header) or body.model
            service.adapters.find(body.model)
            await _while_connected(receive, answer())


def _reporting_load(service: Service, request: Request, send: Send) -> Send:
    """Adds the load, as it is when the response starts, if the request asks for it."""
    if (form := request.headers.get(headers.LOAD_FORMAT, "").upper()) not in headers.LOAD_FORMS:
        return send
    return headers.with_header(send, headers.LOAD, lambda: headers.load_report(form, service.llm.get_stats()))


def _response_id(prefix: str, request: Request, chosen: str | None) -> str:
    return prefix + (request.headers.get(headers.REQUEST_ID) or chosen or uuid.uuid4().hex)[: limits.MAX_ID_CHARACTERS]


async def _while_connected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Runs `work`, and cancels it if the client disconnects. Either way, it has ended when this returns."""
    tasks = [asyncio.create_task(work), asyncio.create_task(_disconnection(receive))]
    try:
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        if not tasks[0].done():
            await asyncio.gather(tasks[0], return_exceptions=True)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
