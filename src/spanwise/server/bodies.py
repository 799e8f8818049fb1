"""Reads request bodies within the limits."""

import asyncio
import codecs
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from spanwise.core.errors import unsupported
from spanwise.server import limits
from spanwise.server.errors import ApiError
from spanwise.server.schemas import RefusedFieldError

B = TypeVar("B", bound=BaseModel)
SMALL_BODY = 16 << 10


class BodyReader:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._buffered = 0

    async def read(self, request: Request, schema: type[B]) -> B:
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if kind != "application/json":
            raise ApiError(400, "The Content-Type header must be application/json.", "Content-Type")
        self._check_size(int(request.headers.get("content-length", 0)))
        data = bytearray()
        try:
            async for chunk in request.stream():
                data += chunk
                self._buffered += len(chunk)
                self._check_size(len(data))
                if self._buffered > limits.BUFFERED_BODIES * self._most_bytes:
                    raise ApiError(503, "The server is receiving too many large bodies at once: retry shortly.")
            return _parse(data, schema) if len(data) < SMALL_BODY else await asyncio.to_thread(_parse, data, schema)
        except ClientDisconnect:
            raise ApiError(400, "The body was cut off.") from None
        finally:
            self._buffered -= len(data)

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise ApiError(400, f"The body is larger than --max-body-bytes ({self._most_bytes}): send less.", "body")


def _parse(data: bytearray, schema: type[B]) -> B:
    if data.count(b",") + data.count(b"[") + data.count(b"{") > limits.MOST_JSON_VALUES:
        raise ApiError(400, f"The body has over {limits.MOST_JSON_VALUES} values: send tensors as base64.", "body")
    try:
        fields = from_json(data[3:] if data.startswith(codecs.BOM_UTF8) else data)  # it refuses nesting past 200
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", "body", "Bad Request") from None
    return validated(schema, fields)


def validated(schema: type[B], fields: Any) -> B:
    try:
        return schema.model_validate(fields)
    except RefusedFieldError as error:
        raise unsupported(str(error)) from None
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)
        field = str(problems[0]["loc"][0]) if problems[0]["loc"] else "body"
        reasons = dict.fromkeys(item["msg"] for item in problems[:20] if item["loc"][:1] == problems[0]["loc"][:1])
        raise ApiError(400, f"{field} is invalid: {'; or '.join(reasons)}.", field, "Bad Request") from None
