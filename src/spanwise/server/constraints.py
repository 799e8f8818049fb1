"""Reads the fields that ask for structured output, of which a request may have one."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from spanwise.core import checks
from spanwise.core.errors import InvalidInputError
from spanwise.server.schemas import GenerationBody

OLDER_FIELDS = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")} | {
    "structural_tag": "structural_tag"
}


class Constraint(NamedTuple):
    field: str
    """Where the request asked for it, which errors name."""
    options: dict[str, Any]
    """The keywords of `StructuredOutputsParams`."""


def constraint_of(body: GenerationBody) -> Constraint | None:
    asked = {field: {kind: getattr(body, field)} for field, kind in OLDER_FIELDS.items()}
    asked |= {"structured_outputs": body.structured_outputs or {}, "response_format": _options(body.response_format)}
    found = [
        Constraint(field, given)
        for field, options in asked.items()
        if (given := {name: value for name, value in options.items() if value is not None})
    ]
    if len(found) > 1:
        message = f"{found[0].field} and {found[1].field} both shape the output: send one of them."
        raise InvalidInputError(message, found[0].field)
    return found[0] if found else None


@contextlib.contextmanager
def naming(constraint: Constraint | None) -> Iterator[None]:
    """Gives an error in the grammar the name of the field that the client sent."""
    try:
        yield
    except InvalidInputError as error:
        if constraint is None or error.field not in (*constraint.options, "structured_outputs"):
            raise
        raise InvalidInputError(f"{constraint.field} cannot be used: {error}", constraint.field) from None


def _options(response_format: dict[str, Any] | None) -> dict[str, Any]:
    match response_format:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json": schema}
        case {"type": "structural_tag"}:
            return {"structural_tag": response_format}
    expected = 'of type "text", "json_object" or "structural_tag", or "json_schema" with json_schema.schema'
    raise checks.invalid("response_format", expected, response_format)
