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
from spanwise.server.openai.protocol import Body, UnloadAdapterBody
from spanwise.server.purposes import purpose_of
from spanwise.server.registry import ModelRegistry
from spanwise.server.routes import Route
from spanwise.server.served_model import ServedModel
from spanwise.server.service import Service
from spanwise.utils.budget import FREE_BYTES


class RequestHandler(Response):
    """Reads the body, builds the engine requests and sends the response. All of it stops if the client disconnects."""

    def __init__(self, registry: ModelRegistry, route: Route, on_prepared: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._registry, self._route, self._on_prepared = registry, route, on_prepared

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        registry, route, request = self._registry, self._route, Request(scope, receive)
        admission = registry.admission

        async def answer(model: ServedModel) -> None:
            name = _response_id(route.id_prefix, request, getattr(body, "request_id", None))
            async with registry.using(model) as service:
                service.check_health()
                async with admission.until_closed():
                    reply = await admission.preparer.run(claim, route.prepare, service, name, body)
                claim.settle()
                self._on_prepared()
                await reply(scope, receive, _reporting_load(service, request, send))

        registry.check_arrival(has_large_body=declared_length(request) > FREE_BYTES)
        with admission.budget.claim() as claim:
            async with admission.until_closed():
                body = await read_body(request, route.schema, registry.args, claim, admission.preparer)
            if route.model_header:
                body.model = request.headers.get(route.model_header) or body.model
            await _while_connected(receive, answer(_model_for(registry, body)))


def _model_for(registry: ModelRegistry, body: Body) -> ServedModel:
    if type(body) is UnloadAdapterBody and not body.model:
        return registry.owner_of(body.lora_name)
    return registry.choose(body.model, None if body.model else purpose_of(body))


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
