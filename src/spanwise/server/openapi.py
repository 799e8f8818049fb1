"""Completes /openapi.json, which /docs shows, with described bodies, examples and replies."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from fastapi import FastAPI

from spanwise.server.routes import Route


class ExampleModel(NamedTuple):
    """What some examples must know of the model that answers a request with no `model`."""

    name: str
    hidden_size: int
    takes_scenes: bool
    scene_bands: int
    """The bands of a scene for the first served model that takes one, or 0 if none does."""


def describe_api(app: FastAPI, routes: Mapping[str, Route], guarded: bool, model: ExampleModel) -> None:
    """Has `app` describe its routes in full. FastAPI alone cannot, as they read their own bodies.

    `build_app` calls this once, and gives each route only a `summary`. `routes` holds those that take a body, and
    `guarded` says whether there is an API key.
    """
    outline = app.openapi

    @functools.cache
    def description() -> dict[str, Any]:
        from spanwise.server.api_reference.document import complete

        # The description needs no key, so it does not tell a guarded model's name.
        return complete(outline(), routes, guarded, model._replace(name="MODEL") if guarded else model)

    app.openapi = description  # type: ignore[method-assign]
