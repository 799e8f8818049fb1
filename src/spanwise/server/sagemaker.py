"""SageMaker's routes: /invocations, which stands for the route that its body fits, and /adapters."""

from typing import Any

from fastapi import FastAPI
from pydantic import ConfigDict, Field, model_validator
from starlette.responses import Response

from spanwise.core.errors import InvalidInputError
from spanwise.server import routes
from spanwise.server.http import limits
from spanwise.server.http.bodies import validated
from spanwise.server.openai.protocol import Body, LoadAdapterBody, UnloadAdapterBody
from spanwise.server.openai.serving_models import load_adapter, unload_adapter
from spanwise.server.registry import ModelRegistry
from spanwise.server.service import Service


class InvocationBody(Body):
    """The body of a chat, a completion, or one of the pooling routes."""

    model_config = ConfigDict(extra="allow")

    request_id: str | None = Field(None, max_length=limits.MAX_ID_CHARACTERS)

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        return fields  # the route that it stands for does this


class AdapterBody(Body):
    harmless = Body.harmless | {"preload", "pin"}

    name: str
    """As `lora_name` of /v1/load_lora_adapter."""
    src: str = Field(min_length=1)
    """As `lora_path` of /v1/load_lora_adapter."""


def invoke(service: Service, response_id: str, body: InvocationBody) -> Response:
    fields = {name: value for name, value in body if value is not None}
    route = routes.ROUTES[_path_for(service, fields)]
    return route.prepare(service, route.id_prefix + response_id, validated(route.schema, fields))


def _path_for(service: Service, fields: dict[str, Any]) -> str:
    pooler = service.input_processor.pooler_for(service.adapters.find(fields.get("model")))
    if "query" in fields:
        return "/rerank"
    if fields.keys() & {"text_1", "queries", "data_1"}:
        return "/score"
    if "data" in fields or fields.get("task") in tuple(pooler.tasks):
        return "/pooling"
    if "prompt" in fields or (pooler.is_chat_model and "prompt_embeds" in fields and "input" not in fields):
        return "/v1/completions"
    if pooler.is_chat_model and "messages" in fields:
        return "/v1/chat/completions"
    if not fields.keys() & {"input", "messages", "prompt_embeds"}:
        raise InvalidInputError("The body fits no route: send messages, prompt, input, query, text_1 or data.", "body")
    if "classify" in pooler.tasks:
        return "/classify"
    return "/v1/embeddings" if pooler.tasks[-1].endswith("embed") else "/pooling"


def register(service: Service, response_id: str, body: AdapterBody) -> Response:
    own = LoadAdapterBody(lora_name=body.name, lora_path=body.src, load_inplace=False)
    return load_adapter(service, response_id, own)


ROUTES = {
    "/invocations": routes.Route(
        InvocationBody, invoke, "Answer as the route that the body fits", "", "x-amzn-sagemaker-adapter-identifier"
    ),
    "/adapters": routes.Route(AdapterBody, register, "Serve an adapter, if allowed"),
}


def add_routes(app: FastAPI, registry: ModelRegistry) -> None:
    @app.delete("/adapters/{name:path}", summary="Stop serving an adapter")
    async def unregister(name: str) -> Response:
        return unload_adapter(registry.owner_of(name), "", UnloadAdapterBody(lora_name=name))
