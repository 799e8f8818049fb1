"""Builds the FastAPI application from the routes, the middleware and the error handlers."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from spanwise import __version__
from spanwise.core.errors import EngineAsleepError, EngineStoppedError, InvalidInputError
from spanwise.server import control, sagemaker
from spanwise.server.http.auth import STATIC_FILES, AuthenticationMiddleware
from spanwise.server.http.errors import ApiError, json_response
from spanwise.server.http.handler import RequestHandler
from spanwise.server.http.headers import RequestIdMiddleware
from spanwise.server.http.middleware import load_middleware
from spanwise.server.openai import serving_models
from spanwise.server.playground import pages as playground
from spanwise.server.routes import ROUTES, Route
from spanwise.server.service import Service

SCHEMA_PATH = "#/components/schemas/{model}"


def build_app(service: Service) -> ASGIApp:
    args = service.args
    settings: dict[str, Any] = {"title": "Spanwise", "version": __version__, "root_path": args.root_path.rstrip("/")}
    if args.disable_fastapi_docs:
        app = FastAPI(openapi_url=None, **settings)
    else:  # it serves the files of /docs itself, instead of from a CDN
        app = FastAPIOffline(static_url=STATIC_FILES, redoc_url=None, **settings)
    routes = ROUTES | sagemaker.ROUTES | (control.ROUTES if args.enable_control_routes else {})
    for path, route in routes.items():
        _add_route(app, service, path, route)
    if args.enable_control_routes:
        control.add_routes(app, service)
    _add_status_routes(app, service)
    sagemaker.add_routes(app, service)
    serving_models.add_routes(app, service)
    playground.add_routes(app)
    _describe_bodies(app, routes, guarded=bool(args.api_key))

    for kind in (ApiError, InvalidInputError, EngineAsleepError, EngineStoppedError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    if args.api_key:
        app.add_middleware(AuthenticationMiddleware, keys=args.api_key)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=args.allowed_origins,
        allow_methods=args.allowed_methods,
        allow_headers=args.allowed_headers,
        allow_credentials=args.allow_credentials,
    )
    if app.root_path:
        app.add_middleware(_RootPathMiddleware)
    app.user_middleware[:0] = map(load_middleware, reversed(args.middleware))  # the last is outermost, as in vLLM
    return RequestIdMiddleware(app) if args.enable_request_id_headers else app  # outside, so that a 500 has one too


class _RootPathMiddleware:
    """Restores `--root-path` if a proxy has stripped it, because mounted files are found only with that prefix."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not (path := scope["path"]).startswith(f"{(root := scope['root_path'])}/"):
            scope["path"] = f"{root}/" if path == root else root + path
        await self._app(scope, receive, send)


def _add_route(app: FastAPI, service: Service, path: str, route: Route) -> None:
    async def endpoint() -> Response:
        return RequestHandler(service, route)

    content = {"application/json": {"schema": {"$ref": SCHEMA_PATH.format(model=route.schema.__name__)}}}
    app.post(
        path,
        summary=route.summary,
        responses={
            400: {"description": "Bad input"},
            404: {"description": "Unknown model"},
            408: {"description": "The body stalled"},
            503: {"description": "Full"},
        },
        openapi_extra={"requestBody": {"required": True, "content": content}},
    )(endpoint)


def _add_status_routes(app: FastAPI, service: Service) -> None:
    @app.get("/health", summary="200 while the engine runs, and is not stuck")
    @app.get("/ping", summary="The same as /health")
    @app.post("/ping", summary="The same as /health")
    async def health() -> Response:
        return ApiError(503, problem).response() if (problem := service.llm.health_problem) else Response()

    @app.get("/load", summary="How many requests are open")
    async def load() -> Response:
        return json_response({"server_load": service.load})

    @app.get("/version", summary="The server's version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics", summary="Prometheus metrics")
    async def metrics() -> Response:
        return Response(service.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)


def _describe_bodies(app: FastAPI, routes: dict[str, Route], guarded: bool) -> None:
    """Adds the request schemas to /openapi.json. FastAPI does not know them, as the routes read their own bodies."""
    describe_paths = app.openapi

    def describe() -> dict[str, Any]:
        bodies = dict.fromkeys(route.schema for route in routes.values())
        _, found = models_json_schema([(body, "validation") for body in bodies], ref_template=SCHEMA_PATH)
        description = describe_paths()
        components = description.setdefault("components", {})
        components.setdefault("schemas", {}).update(found["$defs"])
        if guarded:
            components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            description["security"] = [{"key": []}]
        return description

    app.openapi = describe  # type: ignore[method-assign]


async def _error_response(request: Request, error: Exception) -> Response:
    response = ApiError.of(error).response(request.scope["path"])
    response.headers.update(getattr(error, "headers", None) or {})
    return response
