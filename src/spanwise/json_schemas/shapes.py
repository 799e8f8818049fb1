"""Writes the schemas of one value as shapes: plain schemas of one type each, of which the value may take any."""

from typing import Any

from spanwise.json_schemas.arrays import array_shapes
from spanwise.json_schemas.branches import Branch, Branches, types_of
from spanwise.json_schemas.exclusions import Exclusions
from spanwise.json_schemas.keywords import TYPES, AllOf, Part, Schema
from spanwise.json_schemas.objects import object_shapes
from spanwise.json_schemas.scalars import constant_shapes, constants, number_shapes, string_shapes

MAX_COPIED = 32


class Shapes:
    def __init__(self, branches: Branches) -> None:
        self._branches, self._document, self._exclusions = branches, branches.document, Exclusions(branches)

    def of(self, schemas: AllOf) -> list[Part] | None:
        """Returns the shapes of a value, or None if any will do. Each place for a subschema holds an `AllOf`."""
        branches = self._branches.of(schemas)
        if Branch() in branches:
            return None
        if options := self._options_to_keep(schemas):
            return [{"anyOf": [(option,) for option in options]}]
        scalars: dict[str, dict[Any, None]] = {kind: {} for kind in TYPES}
        shapes = []
        for kind, branch in self._by_type(branches):
            if (values := constants(self._document, branch, kind)) is None:
                shapes += self._of_branch(branch, kind)
            scalars[kind] |= dict.fromkeys(values or ())
        return shapes + constant_shapes(self._document, [value for values in scalars.values() for value in values])

    def _options_to_keep(self, schemas: AllOf) -> list[Schema]:
        """The options of a bare `anyOf` that refers to a large definition, which is not copied into each user."""
        part = self._document.read(schemas[0]) if len(schemas) == 1 and isinstance(schemas[0], dict) else {}
        options = part["anyOf"] if part.keys() == {"anyOf"} else []
        references = (option for option in options if isinstance(option, dict) and "$ref" in option)
        return options if any(_size(self._branches.of([each])) > MAX_COPIED for each in references) else []

    def _by_type(self, branches: list[Branch]) -> list[tuple[str, Branch]]:
        typed = [(kind, branch) for branch in branches for kind in types_of(branch.constraints)]
        return [(kind, each) for kind, branch in typed for each in self._exclusions.resolved(branch, kind)]

    def _of_branch(self, branch: Branch, kind: str) -> list[Part]:
        if kind == "object":
            return object_shapes(self._branches, branch)
        if kind == "array":
            return array_shapes(self._branches, branch.constraints)
        return (string_shapes if kind == "string" else number_shapes)(self._document, branch.constraints)


def _size(branches: list[Branch]) -> int:
    """Counts the alternatives, and their constants and keys."""
    parts = [part for branch in branches for part in branch.parts]
    return len(branches) + sum(len(part.get(keyword, ())) for part in parts for keyword in ("enum", "properties"))
