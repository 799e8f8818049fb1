"""Rewrites JSON schemas, as libraries generate them, into the plain ones that llguidance compiles.

`document` reads a schema of any draft. `branches` turns its `allOf`, `anyOf`, `oneOf`, `not`, `if` and `$ref` into a
flat list of alternatives, and `shapes` writes each as one plain schema for each type. `graph` does that for every value
in turn, drops whatever could never be finished, and joins the rest.
"""

import json
import threading
from typing import Any

from cachetools import LRUCache, cached

from spanwise.core.errors import InvalidInputError
from spanwise.json_schemas.document import Document
from spanwise.json_schemas.graph import plain_schema
from spanwise.structured_outputs import checked_json
from spanwise.utils import checks
from spanwise.utils.logs import warn_once

MAX_CHARACTERS = 4 << 20
CACHE_CHARACTERS = 16 << 20
MAX_LOGGED = 5


def simplified_schema(field: str, schema: dict[str, Any], *, strict: bool) -> dict[str, Any]:
    """Returns a new, self-contained schema that llguidance compiles, with no annotations.

    An object that lists keys takes no others, unless `schema` says that it may. What cannot be enforced raises an
    `InvalidInputError` if `strict`, and is otherwise left out and logged. A schema that is malformed, or that no value
    satisfies, always raises.
    """
    checks.characters(field, schema, MAX_CHARACTERS)
    text, relaxed, _ = _simplified(field, checked_json(field, schema), strict)
    if relaxed:
        named = "; ".join(relaxed[:MAX_LOGGED]) + "; and more" * (len(relaxed) > MAX_LOGGED)
        warn_once("A schema in %s is not strict, so what cannot be enforced is left out: %s.", field, named)
    simplified: dict[str, Any] = json.loads(text)
    return simplified


@cached(LRUCache(CACHE_CHARACTERS, lambda result: result[2]), lock=threading.Lock())
def _simplified(field: str, given: str, strict: bool) -> tuple[str, list[str], int]:
    """Returns the simplified schema as text, what it leaves out, and the size of this entry in the cache.

    Results are cached because an agent sends the same tools with every request.
    """
    try:
        document = Document(field, json.loads(given), strict)
        text = json.dumps(plain_schema(document))
    except RecursionError:
        message = f"{field} is too deep, or is defined by itself with no object or array between: send a simpler one."
        raise InvalidInputError(message, field) from None
    return text, list(document.relaxed), len(given) + len(text) + 1024
