"""Headers that the server adds to responses: the request's id, and the load for a balancer."""

import json
import uuid
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spanwise.engine.stats import SchedulerStats
from spanwise.server.http import limits

REQUEST_ID = "x-request-id"
LOAD, LOAD_FORMAT = "endpoint-load-metrics", "endpoint-load-metrics-format"
LOAD_FORMS = ("TEXT", "JSON")


def with_header(send: Send, name: str, value: Callable[[], str]) -> Send:
    """A `send` whose response has this header too."""

    async def send_with(message: Message) -> None:
        if message["type"] == "http.response.start":
            header = name.encode(), value().encode("latin-1")
            message = {**message, "headers": [*message.get("headers", ()), header]}
        await send(message)

    return send_with


def load_report(form: str, stats: SchedulerStats) -> str:
    """The engine's load as an ORCA report, in the form that a balancer asked for."""
    named = {"kv_cache_usage_perc": float(stats.kv_cache_usage), "num_requests_waiting": float(stats.num_waiting_reqs)}
    if form == "TEXT":
        return "TEXT " + ", ".join(f"named_metrics.{name}={value}" for name, value in named.items())
    return "JSON " + json.dumps({"named_metrics": named})


class RequestIdMiddleware:
    """Gives each response its request's X-Request-Id. A request that has none gets one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            given = Headers(scope=scope).get(REQUEST_ID, "")[: limits.MAX_ID_CHARACTERS]
            # A control character could end the header, or make the server refuse to send the response.
            name = "".join(" " if each < " " or each == "\x7f" else each for each in given).strip(" ")
            name = name or uuid.uuid4().hex
            send = with_header(send, REQUEST_ID, lambda: name)
        await self._app(scope, receive, send)
