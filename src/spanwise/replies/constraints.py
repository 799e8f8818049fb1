"""The structured output that a request demands of a reply."""

from typing import Any, NamedTuple


class Constraint(NamedTuple):
    field: str
    """The request's field that asked for it, which error messages name."""
    options: dict[str, Any]
    """The keyword arguments of `StructuredOutputsParams`."""
