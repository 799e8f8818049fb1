"""Reads `response_format`, `structured_outputs` and the `guided_*` fields, of which a request may have one."""

import contextlib
from collections.abc import Iterator
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.json_schemas import simplified_schema
from spanwise.replies.constraints import Constraint
from spanwise.server.openai.protocol import GenerationBody, TranslatedChat
from spanwise.structured_outputs import KINDS, json_copy
from spanwise.utils import checks

DEPRECATED_FIELDS = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")} | {
    "structural_tag": "structural_tag"
}


def format_field_of(body: GenerationBody) -> str:
    return body.format_field if isinstance(body, TranslatedChat) else "response_format"


def constraint_of(body: GenerationBody) -> Constraint | None:
    """The structured output that a body asks for, or None."""
    asked = {field: {kind: getattr(body, field)} for field, kind in DEPRECATED_FIELDS.items()}
    asked["structured_outputs"] = body.structured_outputs or {}
    asked[format_field_of(body)] = _options(body.response_format)
    asked["guided_whitespace_pattern"] = {"whitespace_pattern": body.guided_whitespace_pattern}
    found = [
        Constraint(field, given)
        for field, options in asked.items()
        if (given := {name: value for name, value in options.items() if value is not None})
    ]
    if not found:
        if body.structured_outputs is not None:
            raise checks.refusal(
                "structured_outputs", "structured_outputs holds no constraint", f"give it one of {', '.join(KINDS)}"
            )
        return None
    # A field that holds only options, such as a whitespace pattern, adjusts the field that gives the constraint.
    first, *others = [each for each in found if each.options.keys() & KINDS] or found[:1]
    for other in others:  # guidance sends its grammar in two fields, for old and new versions of vLLM
        if _without_options(other) != _without_options(first):
            message = f"{first.field} and {other.field} both constrain the output, differently: send one."
            raise InvalidInputError(message, first.field)
    if not first.options.keys() & KINDS:
        message = f"{first.field} gives only {', '.join(first.options)[:200]}: add one of {', '.join(KINDS)}."
        raise InvalidInputError(message, first.field)
    options = {name: value for each in found for name, value in each.options.items()}
    if first.field == format_field_of(body) and _is_lenient(body.response_format):
        with blaming(first):
            options["json"] = simplified_schema("json_schema", options["json"], strict=False)
    return Constraint(first.field, options)


@contextlib.contextmanager
def blaming(constraint: Constraint | None) -> Iterator[None]:
    """Rewords an error in a grammar so that it names the field that the client sent."""
    try:
        yield
    except InvalidInputError as error:
        if constraint is None or error.field not in (*constraint.options, "structured_outputs", "json_schema"):
            raise
        raise InvalidInputError(f"{constraint.field} cannot be used: {error}", constraint.field) from None


def _without_options(constraint: Constraint) -> dict[str, Any]:
    """The constraint without its options. A schema or a structural tag is the same whether or not it came as text."""
    return {
        kind: json_copy(constraint.field, value) if kind in ("json", "structural_tag") else value
        for kind, value in constraint.options.items()
        if kind in KINDS and value is not False
    }


def _is_lenient(response_format: dict[str, Any] | None) -> bool:
    """Whether a response format gives a schema that is not `strict`."""
    if response_format is None or response_format["type"] != "json_schema":
        return False
    return not response_format["json_schema"].get("strict")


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
    remedy = 'use the type "text", "json_object", "structural_tag", or "json_schema" with json_schema.schema'
    raise checks.refusal("response_format", "response_format has an unknown type, or lacks its schema", remedy)
