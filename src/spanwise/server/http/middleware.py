"""Loads the operator's own ASGI middleware, which --middleware names."""

import inspect
import pkgutil
from typing import Any, cast

from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware

from spanwise.core.errors import InvalidInputError
from spanwise.utils import checks


def load_middleware(path: str) -> Middleware:
    """Imports the middleware at `path`: an ASGI class, or an `async def` of the request and `call_next`."""
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        message = f"--middleware {path} cannot be imported ({error}): name it as module.name, on PYTHONPATH."
        raise InvalidInputError(message, "middleware") from None
    if inspect.iscoroutinefunction(found):
        return Middleware(BaseHTTPMiddleware, dispatch=found)
    if not inspect.isclass(found):
        raise checks.invalid("middleware", "a class or an async function", path)
    return Middleware(cast(Any, found))
