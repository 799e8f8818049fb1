"""/v1/models."""

from fastapi import FastAPI, Response

from spanwise.server.errors import json_response
from spanwise.server.service import Service


def add_routes(app: FastAPI, service: Service) -> None:
    parser = service.parser
    card = {"object": "model", "created": service.created, "owned_by": "vllm", "root": parser.model, "parent": None}
    cards = {
        name: {"id": name, **card, "max_model_len": parser.max_model_len, "permission": []} for name in service.names
    }

    @app.get("/v1/models", summary="The names that the model is served under")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(cards.values())})

    @app.get("/v1/models/{name:path}", summary="One of those")
    async def model(name: str) -> Response:
        service.check_model(name)
        return json_response(cards[name or service.names[0]])
