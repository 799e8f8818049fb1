"""The routes that change what every client gets: new weights, sleep, pauses and resetting the prefix cache.

They exist only under --enable-control-routes, which needs an API key. Their names and parameters are vLLM's, but for
/load_weights, whose tensors are data in its body. Among several models, that body's `model` picks one, and
`?model=` does on the other routes.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request, Response

from spanwise.async_llm import AsyncLLM
from spanwise.core.errors import InvalidInputError
from spanwise.prompts.media.wire import decode_tensor
from spanwise.server.http.errors import json_response
from spanwise.server.http.responses import AwaitedResponse
from spanwise.server.http.uploads import declared_length
from spanwise.server.openai.protocol import LoadWeightsBody
from spanwise.server.registry import ModelRegistry
from spanwise.server.routes import Route
from spanwise.server.service import Service
from spanwise.utils import checks

BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def load_weights(service: Service, response_id: str, body: LoadWeightsBody) -> Response:
    if service.adapters.find(body.model) is not None:
        problem = f"model names the adapter {checks.shown(body.model)}, and /load_weights changes only a base model"
        raise checks.refusal("model", problem, "name that instead")
    tensors = {name: decode_tensor(name[:200], value) for name, value in body.weights.items()}

    async def respond() -> Response:
        return json_response({"loaded": sorted(await service.llm.load_weights(tensors))})

    return AwaitedResponse(respond)


ROUTES = {"/load_weights": Route(LoadWeightsBody, load_weights, "Replace some of the model's tensors")}


def add_routes(app: FastAPI, registry: ModelRegistry) -> None:
    @contextlib.asynccontextmanager
    async def engine(request: Request) -> AsyncIterator[AsyncLLM]:
        async with registry.using(registry.choose(request.query_params.get("model"))) as service:
            yield service.llm

    def loaded_engine(request: Request) -> AsyncLLM | None:
        """A model that is not loaded is neither asleep nor paused, and has nothing cached."""
        service = registry.choose(request.query_params.get("model")).service
        return None if service is None else service.llm

    @app.post("/sleep", summary="Free memory until /wake_up. The query may have level=1 or 2, and a mode")
    async def sleep(request: Request) -> Response:
        query: dict[str, Any] = _query(request, "level", "mode")
        level = int(checks.choice("level", query.get("level", "1"), ("1", "2")))
        async with engine(request) as llm:
            await llm.sleep(level, query.get("mode", "keep"))
        return Response()

    @app.post("/wake_up", summary="Undo /sleep. The query may have tags=weights or tags=kv_cache")
    async def wake_up(request: Request) -> Response:
        tags = request.query_params.getlist("tags") if _query(request, "tags") else None
        if llm := loaded_engine(request):
            await llm.wake_up(tags)
        return Response()

    @app.get("/is_sleeping", summary="Whether the engine is asleep")
    async def is_sleeping(request: Request) -> Response:
        llm = loaded_engine(request)
        return json_response({"is_sleeping": llm is not None and await llm.is_sleeping()})

    @app.post("/pause", summary="Hold new requests until /resume. The query may have mode=abort, wait or keep")
    async def pause(request: Request) -> Response:
        query = _query(request, "mode", "wait_for_inflight_requests", "clear_cache")
        options: dict[str, Any] = {
            name: value if name == "mode" else _boolean(name, value) for name, value in query.items()
        }
        async with engine(request) as llm:
            await llm.pause_generation(**options)
        return json_response({"status": "paused"})

    @app.post("/resume", summary="Undo /pause")
    async def resume(request: Request) -> Response:
        if llm := loaded_engine(request):
            await llm.resume_generation()
        return json_response({"status": "resumed"})

    @app.get("/is_paused", summary="Whether generation is paused")
    async def is_paused(request: Request) -> Response:
        llm = loaded_engine(request)
        return json_response({"is_paused": llm is not None and await llm.is_paused()})

    @app.post("/reset_prefix_cache", summary="Forget every cached prefix")
    async def reset_prefix_cache(request: Request) -> Response:
        query = _query(request, "reset_running_requests", "reset_external")
        preempts = _boolean("reset_running_requests", query.get("reset_running_requests", "0"))
        if llm := loaded_engine(request):
            await llm.reset_prefix_cache(preempts)
        return json_response({"success": True})


def _query(request: Request, *known: str) -> dict[str, str]:
    """A route's options. One in a body would be lost, so any body but an empty object is refused."""
    if declared_length(request) > len("{}"):
        raise InvalidInputError(f"This route takes no body: put its options in the URL, as in ?{known[0]}=...", "body")
    options = {name: value for name, value in request.query_params.items() if name != "model"}
    for name in options.keys() - known:
        raise InvalidInputError(f"{checks.quoted(name)} is not an option here: use {' or '.join(known)}.", name[:100])
    return options


def _boolean(name: str, value: str) -> bool:
    return BOOLEANS[checks.choice(name, value.lower(), BOOLEANS)]
