"""The routes that change what every client gets: new weights, sleep, pauses and resetting the prefix cache.

They exist only under --enable-control-routes, which needs an API key. Their names and parameters are vLLM's, but for
/load_weights, whose tensors are data in its body.
"""

from typing import Any

from fastapi import FastAPI, Request, Response

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.media.wire import decode_tensor
from spanwise.server.http.errors import json_response
from spanwise.server.http.responses import AwaitedResponse
from spanwise.server.http.uploads import declared_length
from spanwise.server.openai.protocol import LoadWeightsBody
from spanwise.server.routes import Route
from spanwise.server.service import Service
from spanwise.utils import checks

BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def load_weights(service: Service, response_id: str, body: LoadWeightsBody) -> Response:
    if service.adapters.find(body.model) is not None:
        raise checks.invalid("model", "the base model, whose weights these replace", body.model)
    tensors = {name: decode_tensor(name[:200], value) for name, value in body.weights.items()}

    async def respond() -> Response:
        return json_response({"loaded": sorted(await service.llm.load_weights(tensors))})

    return AwaitedResponse(respond)


ROUTES = {"/load_weights": Route(LoadWeightsBody, load_weights, "Replace some of the model's tensors")}


def add_routes(app: FastAPI, service: Service) -> None:
    llm = service.llm

    @app.post("/sleep", summary="Free memory until /wake_up. The query may have level=1 or 2, and a mode")
    async def sleep(request: Request) -> Response:
        query: dict[str, Any] = _query(request, "level", "mode")
        await llm.sleep(int(checks.choice("level", query.get("level", "1"), ("1", "2"))), query.get("mode", "keep"))
        return Response()

    @app.post("/wake_up", summary="Undo /sleep. The query may have tags=weights or tags=kv_cache")
    async def wake_up(request: Request) -> Response:
        await llm.wake_up(request.query_params.getlist("tags") if _query(request, "tags") else None)
        return Response()

    @app.get("/is_sleeping", summary="Whether the engine is asleep")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": await llm.is_sleeping()})

    @app.post("/pause", summary="Hold new requests until /resume. The query may have mode=abort, wait or keep")
    async def pause(request: Request) -> Response:
        query = _query(request, "mode", "wait_for_inflight_requests", "clear_cache")
        options: dict[str, Any] = {
            name: value if name == "mode" else _boolean(name, value) for name, value in query.items()
        }
        await llm.pause_generation(**options)
        return json_response({"status": "paused"})

    @app.post("/resume", summary="Undo /pause")
    async def resume() -> Response:
        await llm.resume_generation()
        return json_response({"status": "resumed"})

    @app.get("/is_paused", summary="Whether generation is paused")
    async def is_paused() -> Response:
        return json_response({"is_paused": await llm.is_paused()})

    @app.post("/reset_prefix_cache", summary="Forget every cached prefix")
    async def reset_prefix_cache(request: Request) -> Response:
        query = _query(request, "reset_running_requests", "reset_external")
        await llm.reset_prefix_cache(_boolean("reset_running_requests", query.get("reset_running_requests", "0")))
        return json_response({"success": True})


def _query(request: Request, *known: str) -> dict[str, str]:
    """A route's options. One in a body would be lost, so any body but an empty object is refused."""
    if declared_length(request) > len("{}"):
        raise InvalidInputError(f"This route takes no body: put its options in the URL, as in ?{known[0]}=...", "body")
    for name in request.query_params.keys() - known:
        raise InvalidInputError(f"{checks.quoted(name)} is not an option here: use {' or '.join(known)}.", name[:100])
    return dict(request.query_params)


def _boolean(name: str, value: str) -> bool:
    return BOOLEANS[checks.choice(name, value.lower(), BOOLEANS)]
