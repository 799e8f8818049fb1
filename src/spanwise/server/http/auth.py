"""Checks the API key before routing, so that no path can be left unguarded."""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from spanwise.server.http.errors import json_response
from spanwise.server.playground import pages as playground

STATIC_FILES = "/static"
OPEN_PATHS = ("/", "/health", "/ping", "/docs", "/openapi.json")
OPEN_FOLDERS = (f"{STATIC_FILES}/", f"{playground.FILES}/")


class AuthenticationMiddleware:
    def __init__(self, app: ASGIApp, keys: list[str]) -> None:
        self._app = app
        # Equal lengths, for a constant-time comparison.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _is_open(scope) or self._has_key(scope):
            return await self._app(scope, receive, send)
        await json_response({"error": "Unauthorized"}, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        """Whether the request has a valid key, as a bearer token (OpenAI) or in `x-api-key` (Anthropic)."""
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = [hashlib.sha256(key.encode("latin-1")).digest() for key in offered if key]
        matches = [hmac.compare_digest(digest, known) for digest in digests for known in self._digests]
        return any(matches)


def _is_open(scope: Scope) -> bool:
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    return scope["method"] == "OPTIONS" or path in OPEN_PATHS or path.startswith(OPEN_FOLDERS)
