"""The routes that change what every client gets: new weights, sleep, pauses and resetting the prefix cache.

They exist only under --enable-control-routes, which needs an API key. Their names and parameters are vLLM's, but for
/load_weights, whose tensors are data in its body.
"""

from typing import Any

from fastapi import FastAPI, Request, Response

from spanwise.prompts.media.wire import decode_tensor
from spanwise.server.http.errors import json_response
from spanwise.server.http.responses import AwaitedResponse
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

    @app.post("/sleep", summary="Free memory until /wake_up. The query may have level=1 or 2")
    async def sleep(request: Request) -> Response:
        await llm.sleep(int(checks.choice("level", _query(request, "level").get("level", "1"), ("1", "2"))))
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
            name: value if name == "mode" else BOOLEANS[checks.choice(name, value.lower(), BOOLEANS)]
            for name, value in query.items()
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
    async def reset_prefix_cache() -> Response:
        await llm.reset_prefix_cache()
        return Response()


def _query(request: Request, *known: str) -> dict[str, str]:
    return {checks.choice("The query's names", name, known): value for name, value in request.query_params.items()}
