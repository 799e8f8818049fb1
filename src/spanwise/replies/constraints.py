"""What a request demands of a reply: a structured output, or calls to tools."""

from typing import Any, Literal, NamedTuple


class Constraint(NamedTuple):
    """A structured output that a request asked for."""

    field: str
    """The request's field that asked for it, which error messages name."""
    options: dict[str, Any]
    """The keyword arguments of `StructuredOutputsParams`."""


class ToolSet(NamedTuple):
    """The tools that the model may call in one reply."""

    choice: Literal["auto", "required", "named"]
    schemas: dict[str, dict[str, Any]]
    """The JSON schema of each tool's parameters, by the tool's name."""
    strict: frozenset[str]
    """The tools whose arguments must follow their schema even when `choice` is "auto"."""
    parallel: bool
    """Whether the reply may hold more than one call."""
