"""Parses and validates a request's JSON body."""

import codecs
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import Request

from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.engine.preparer import Preparer
from spanwise.server.http.errors import ApiError, RefusedFieldError
from spanwise.server.http.json_reader import parse_json, parsed_size
from spanwise.server.http.uploads import receive_body
from spanwise.server.options import ServerArgs
from spanwise.utils.budget import Claim

B = TypeVar("B", bound=BaseModel)
SMALL_BODY = 16 << 10


async def read_body(request: Request, schema: type[B], args: ServerArgs, claim: Claim, preparer: Preparer) -> B:
    """Receives a body and validates it against `schema`. The memory of the parsed body stays in `claim`."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind != "application/json":
        message = "The body is not marked as JSON: send the header Content-Type: application/json."
        raise ApiError(400, message, "Content-Type")
    data = await receive_body(request, args, claim)
    if len(data) < SMALL_BODY:
        await claim.resize(parsed_size(data))
        return _parse(data, schema)
    body: B = await preparer.run(claim, _parse, data, schema)
    claim.try_resize(claim.size - len(data))
    return body


def _parse(data: bytearray, schema: type[B]) -> B:
    try:
        fields = parse_json(data, len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8))
    except InvalidInputError:
        raise
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", "body", "Bad Request") from None
    return validated(schema, fields)


def validated(schema: type[B], fields: Any) -> B:
    """Validates parsed JSON against `schema`, and turns any failure into a 400 that names the field."""
    try:
        return schema.model_validate(fields)
    except RefusedFieldError as error:
        raise unsupported(str(error)) from None
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)
        field = str(problems[0]["loc"][0]) if problems[0]["loc"] else "body"
        raise ApiError(400, _explained(field, problems), field, "Bad Request") from None


def _explained(field: str, problems: list[ErrorDetails]) -> str:
    """Words pydantic's errors about the first bad field. A field of several types has one error for each."""
    place = problems[0]["loc"]
    if problems[0]["type"] == "missing":
        return f"{'.'.join(map(str, place))} is missing: add it to the body."
    messages = (problem["msg"] for problem in problems[:20] if problem["loc"][:1] == place[:1])
    reasons = (message.removeprefix("Value error, ").replace("Input should be", "it must be") for message in messages)
    return f"{field} is invalid: {', or '.join(dict.fromkeys(reasons))}."
