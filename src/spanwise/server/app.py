"""Builds the FastAPI application from the routes, the middleware and the error handlers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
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
from spanwise.server.openapi import ExampleModel, describe_api
from spanwise.server.playground import pages as playground
from spanwise.server.purposes import GENERATING, SEGMENTING
from spanwise.server.registry import ModelRegistry
from spanwise.server.routes import ROUTES, Route


def build_app(registry: ModelRegistry) -> ASGIApp:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        sweeping = asyncio.create_task(registry.residency.sweep())
        yield
        sweeping.cancel()

    args = registry.args
    settings: dict[str, Any] = {"title": "Spanwise", "version": __version__, "root_path": args.root_path.rstrip("/")}
    if args.disable_fastapi_docs:
        app = FastAPI(openapi_url=None, lifespan=lifespan, **settings)
    else:  # it serves the files of /docs itself, instead of from a CDN
        app = FastAPIOffline(static_url=STATIC_FILES, redoc_url=None, lifespan=lifespan, **settings)
    routes = ROUTES | sagemaker.ROUTES | (control.ROUTES if args.enable_control_routes else {})
    for path, route in routes.items():
        _add_route(app, registry, path, route)
    if args.enable_control_routes:
        control.add_routes(app, registry)
    _add_status_routes(app, registry)
    sagemaker.add_routes(app, registry)
    serving_models.add_routes(app, registry)
    playground.add_routes(app)
    describe_api(app, routes, bool(args.api_key), _example_model(registry))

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


def _example_model(registry: ModelRegistry) -> ExampleModel:
    model, segmenter = registry.suited_to(GENERATING) or registry.models[0], registry.suited_to(SEGMENTING)
    scene_bands = segmenter.abilities.scene_bands if segmenter else 0
    return ExampleModel(model.name, model.abilities.hidden_size, model is segmenter, scene_bands)


class _RootPathMiddleware:
    """Restores `--root-path` if a proxy has stripped it, because mounted files are found only with that prefix."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not (path := scope["path"]).startswith(f"{(root := scope['root_path'])}/"):
            scope["path"] = f"{root}/" if path == root else root + path
        await self._app(scope, receive, send)


def _add_route(app: FastAPI, registry: ModelRegistry, path: str, route: Route) -> None:
    async def endpoint() -> Response:
        return RequestHandler(registry, route)

    app.post(path, summary=route.summary)(endpoint)


def _add_status_routes(app: FastAPI, registry: ModelRegistry) -> None:
    @app.get("/health", summary="200 while every engine runs, and is not stuck")
    @app.get("/ping", summary="The same as /health")
    @app.post("/ping", summary="The same as /health")
    async def health() -> Response:
        return ApiError(503, problem).response() if (problem := registry.health_problem) else Response()

    @app.get("/load", summary="How many requests are open")
    async def load() -> Response:
        return json_response({"server_load": registry.admission.load})

    @app.get("/version", summary="The server's version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics", summary="Prometheus metrics")
    async def metrics() -> Response:
        return Response(registry.exposition(), media_type=CONTENT_TYPE_LATEST)


async def _error_response(request: Request, error: Exception) -> Response:
    response = ApiError.of(error).response(request.scope["path"])
    response.headers.update(getattr(error, "headers", None) or {})
    return response
