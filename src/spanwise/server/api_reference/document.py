"""Fills FastAPI's outline of the routes with their bodies, examples and replies."""

import copy
from collections.abc import Mapping

from pydantic import BaseModel

from spanwise.server.api_reference.operations import Operation, sections
from spanwise.server.api_reference.other_replies import ErrorReply, MessagesErrorReply
from spanwise.server.api_reference.schemas import reference_to, schemas_of
from spanwise.server.http.auth import OPEN_PATHS
from spanwise.server.http.json_writer import Json
from spanwise.server.openapi import ExampleModel
from spanwise.server.routes import Route

INTRODUCTION = (
    "To send a route's example, open the route and press **Try it out**, then **Execute**. A body's fields are under "
    "**Schema**. In any field, `null` means the default."
)
BODY_ERRORS = {
    "400": "The request is wrong, or is not for this kind of model. The message says what to change.",
    "404": "There is no such model or adapter.",
    "408": "The body stopped arriving.",
    "503": "The queue is full, or the engine cannot run. Retry after `Retry-After` seconds.",
}


def complete(outline: Json, routes: Mapping[str, Route], guarded: bool, model: ExampleModel) -> Json:
    """A full description of the routes that `outline` has, in the order of their sections."""
    document = copy.deepcopy(outline)
    paths = document["paths"]
    used: list[type[BaseModel]] = [ErrorReply, MessagesErrorReply, *(route.schema for route in routes.values())]
    for section, operations in sections(model).items():
        for key, operation in operations.items():
            method, path = key.split()
            if (entry := paths.get(path, {}).get(method.lower())) is not None:
                entry.update(_described(path, operation, routes.get(path)), tags=[section])
                paths[path] = paths.pop(path)
                used += operation.replies
                if guarded and path in OPEN_PATHS:
                    entry["security"] = []
    document["info"]["description"] = INTRODUCTION
    document["components"] = {"schemas": schemas_of(used)}
    if guarded:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return document


def _described(path: str, operation: Operation, route: Route | None) -> Json:
    error = MessagesErrorReply if path.startswith("/v1/messages") else ErrorReply
    content = _json(*operation.replies) if operation.replies else {}
    for media_type, description in operation.other_replies.items():
        content[media_type] = {"schema": {"type": "string", "description": description}}
    success = {"description": "Success.", "content": content} if content else {"description": "Success, with no body."}
    errors = BODY_ERRORS if route else {"default": "An error. The message says what is wrong."}
    failures = {status: {"description": text, "content": _json(error)} for status, text in errors.items()}
    entry: Json = {"responses": {"200": success, **failures}}
    if operation.note:
        entry["description"] = operation.note
    if operation.parameters:
        entry["parameters"] = list(operation.parameters)
    if route:
        named = {name: {"value": example} for name, example in operation.named_examples.items()}
        examples: Json = {"examples": named} if named else {"example": operation.example}
        body = {"schema": reference_to(route.schema), **examples}
        entry["requestBody"] = {"required": True, "content": {"application/json": body}}
    return entry


def _json(*forms: type[BaseModel]) -> Json:
    references = list(map(reference_to, forms))
    return {"application/json": {"schema": references[0] if len(forms) == 1 else {"anyOf": references}}}
