"""Completes /openapi.json, which /docs shows, with described bodies, examples and replies."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fastapi import FastAPI

from spanwise.server.routes import Route


class ExampleModel(NamedTuple):
    """What some examples must know of the model that answers a request with no `model`."""

    name: str
    hidden_size: int


def describe_api(app: FastAPI, routes: Mapping[str, Route], guarded: bool, model: Callable[[], ExampleModel]) -> None:
    """Has `app` describe its routes in full. FastAPI alone cannot, as they read their own bodies.

    `build_app` calls this once, and gives each route only a `summary`. `routes` holds those that take a body, and
    `guarded` says whether there is an API key. `model` is called for each /openapi.json, and must load nothing.
    """
    outline = app.openapi

    @functools.lru_cache(maxsize=1)
    def description(served: ExampleModel) -> dict[str, Any]:
        from spanwise.server.api_reference.document import complete

        # The description needs no key, so it does not tell a guarded model's name.
        return complete(outline(), routes, guarded, "MODEL" if guarded else served.name, served.hidden_size)

    app.openapi = lambda: description(model())  # type: ignore[method-assign]
