"""Error responses, in OpenAI's format or, on the Messages routes, in Anthropic's."""

from typing import Any

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.responses import Response

from spanwise.core.errors import EngineAsleepError, EngineStoppedError, InvalidInputError

TYPES = {
    400: "BadRequestError",
    404: "NotFoundError",
    408: "RequestTimeoutError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
ANTHROPIC_TYPES = {404: "not_found_error", 408: "timeout_error", 500: "api_error", 503: "overloaded_error"}
ROUTING_MESSAGES = {
    "Not Found": "There is no such route: /docs lists them.",
    "Method Not Allowed": "This route does not take that method: /docs lists those that it does.",
}
"""Replace the bare phrases that Starlette's router gives."""


class ApiError(Exception):
    """An error with its HTTP status. `field` is the request's field that is at fault."""

    def __init__(self, status: int, message: str, field: str | None = None, kind: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field, self.kind = status, field, kind or TYPES.get(status, TYPES[400])

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Maps any exception to an `ApiError` by its type. An unexpected one becomes a 500 that reveals nothing."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InvalidInputError):
            return cls(400, str(error), error.field)
        if isinstance(error, EngineStoppedError | EngineAsleepError):
            return cls(503, str(error))
        if isinstance(error, HTTPException):
            return cls(error.status_code, ROUTING_MESSAGES.get(str(error.detail), error.detail))
        return cls(500, "The server failed. Its log has the cause.")

    def body(self) -> dict[str, Any]:
        message = str(self).encode(errors="replace").decode()
        return {"error": {"message": message, "type": self.kind, "param": self.field, "code": self.status}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.body()["error"]["message"]}}

    def response(self, path: str = "") -> Response:
        is_anthropic = path.removesuffix("/count_tokens").endswith("/v1/messages")
        body = self.anthropic_body() if is_anthropic else self.body()
        headers = {408: {"Connection": "close"}, 503: {"Retry-After": "1"}}
        return json_response(body, self.status, headers.get(self.status))


class RefusedFieldError(Exception):
    """A body has a field that the server cannot honour. It is not a `ValueError`, so that pydantic lets it through."""


def encode_json(content: Any) -> bytes:
    return to_json(content, inf_nan_mode="null")


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode_json(content), status, headers, "application/json")
