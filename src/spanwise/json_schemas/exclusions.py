"""Restates what a value must not be, from `not`, `oneOf` and `if`, as what it must be."""

from dataclasses import replace

from spanwise.json_schemas.arrays import item_schemas, prefix_length
from spanwise.json_schemas.branches import Branch, Branches, Parts, names_in, scalars_of, types_of, values_of
from spanwise.json_schemas.keywords import KEYWORDS_OF, AllOf, Part
from spanwise.json_schemas.objects import NEVER, is_closed, listed_keys, value_schemas
from spanwise.json_schemas.scalars import constants, count_range, is_integer, number_shapes, string_shapes

MAX_WAYS, MAX_DEPTH = 256, 4

_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_OF_VALUES = ("properties", "patternProperties", "additionalProperties")


class Exclusions:
    """Replaces each `Branch.excluded` with constraints that llguidance can enforce."""

    def __init__(self, branches: Branches) -> None:
        self._branches, self._document = branches, branches.document
        self._impossible: dict[tuple[int, ...], bool] = {}

    def resolved(self, branch: Branch, kind: str) -> list[Branch]:
        """Returns branches for `branch`'s values of one type. Only those of constants still exclude anything."""
        if _is_listed(branch, kind):
            return [branch]
        found = [replace(branch, excluded=())]
        for other in branch.excluded:
            outside = [self._outside(each, other, kind) for each in found]
            ways = [way for each in outside for way in each or ()]
            if None in outside or len(ways) > MAX_WAYS:
                self._document.give_up("a oneOf, not or if whose cases cannot be told apart")
            else:
                found = ways
        return found

    def _outside(self, branch: Branch, other: Branch, kind: str) -> list[Branch] | None:
        """Returns branches for the values of `branch` that fail `other`, or None if no schema describes them."""
        if _is_listed(branch, kind):
            return [branch & Branch(excluded=(other,))]
        if self._is_empty(branch.constraints + other.parts, kind):
            return [branch]
        if kind == "object" and _has_only_listed_keys(branch):
            listed = listed_keys(branch.constraints)
            if lacking := [name for name in names_in(other.parts, "required") if name not in listed]:
                return [branch & Branch(narrowings=({"properties": {lacking[0]: False}},))]  # or a later way may add it
        if (violations := self._violations(branch, other, kind)) is None:
            return None
        ways = [branch & Branch(narrowings=(part,)) for part in violations] + [branch & each for each in other.excluded]
        return [each for way in ways if not self._is_empty(way.constraints, kind) for each in self.resolved(way, kind)]

    def _violations(self, branch: Branch, other: Branch, kind: str) -> list[Part] | None:
        """Returns a schema for each way in which a value of `branch` can break a keyword of `other`."""
        if kind == "number" and is_integer(other.parts) and not is_integer(branch.constraints):
            return None
        if scalars_of(other.parts) is not None:
            return None
        found: list[Part] = []
        shared = set(map(id, branch.constraints))
        parts = tuple(part for part in other.parts if id(part) not in shared)
        for keyword in KEYWORDS_OF[kind]:
            for value in values_of(parts, keyword):
                if keyword in _OPPOSITE_BOUNDS:
                    found.append({_OPPOSITE_BOUNDS[keyword]: value})
                elif keyword.startswith("min"):
                    found += [{f"max{keyword[3:]}": value - 1}] if value else []
                elif keyword.startswith("max"):
                    found.append({f"min{keyword[3:]}": value + 1})
                elif keyword == "required":
                    found += [{"properties": {name: False}} for name in value]
                elif keyword not in (*_OF_VALUES, "prefixItems", "items") and not _repeats(branch, keyword, value):
                    return None
        inner = {"object": self._wrong_values, "array": self._wrong_items}.get(kind, lambda *_: [])(branch, parts)
        return None if inner is None else found + inner

    def _wrong_values(self, branch: Branch, parts: Parts) -> list[Part] | None:
        """Returns a schema for each key whose value can fail `parts`, or None if the keys cannot be listed."""
        names = listed_keys(branch.constraints)
        if not _has_only_listed_keys(branch):
            others = tuple(values_of(parts, "additionalProperties"))
            if names_in(parts, "patternProperties") or self._branches.canonical(others):
                return None
            names |= names_in(parts, "properties")
        demands = {name: self._branches.canonical(value_schemas(self._document, parts, name)) for name in names}
        return [
            {"required": [name], "properties": {name: self._branches.negation(schemas)}}
            for name, schemas in demands.items()
            if not self._implies(value_schemas(self._document, branch.constraints, name), schemas)
        ]

    def _wrong_items(self, branch: Branch, parts: Parts) -> list[Part] | None:
        """Returns a schema for each index whose item can fail `parts`, or None if the indices cannot be listed."""
        length, most = prefix_length(branch.constraints + parts), count_range(branch.constraints, "Items")[1]
        found: list[Part] = []
        for at in range(length + 1 if most is None else min(length + 1, most)):
            own, schemas = item_schemas(branch.constraints, at), self._branches.canonical(item_schemas(parts, at))
            if self._implies(own, schemas):
                continue
            is_last = at == length and most != at + 1
            if is_last and not self._is_impossible(own + schemas, MAX_DEPTH):
                return None  # any later item might be the one that is wrong
            found.append({"minItems": at + 1, "prefixItems": [True] * at + [self._branches.negation(schemas)]})
        return found

    def _implies(self, own: AllOf, others: AllOf) -> bool:
        """Whether a value of `own` plainly satisfies `others`, as it has none or repeats them all."""
        own = self._branches.canonical(own)
        return own == NEVER or set(map(id, others)) <= set(map(id, own))

    def _is_empty(self, parts: Parts, kind: str, depth: int = MAX_DEPTH) -> bool:
        """Whether it is certain that no value of a type satisfies `parts`."""
        self._document.spend()
        if kind not in types_of(parts):
            return True
        if (values := constants(self._document, Branch(parts), kind)) is not None:
            return not values
        if kind in ("string", "number"):
            return not (string_shapes if kind == "string" else number_shapes)(self._document, parts)
        least, most = count_range(parts, "Items" if kind == "array" else "Properties")
        if kind == "array":
            members = [item_schemas(parts, at) for at in range(min(least, prefix_length(parts) + 1))]
        else:
            members = [value_schemas(self._document, parts, name) for name in names_in(parts, "required")]
        if most is not None and max(least, len(members)) > most:
            return True
        return depth > 0 and any(self._is_impossible(schemas, depth - 1) for schemas in members)

    def _is_impossible(self, schemas: AllOf, depth: int) -> bool:
        """Whether it is certain, looking `depth` levels down, that no value of any type satisfies `schemas`."""
        schemas = self._branches.canonical(schemas)
        if (key := (depth, *map(id, schemas))) not in self._impossible:
            options = [branch.parts for branch in self._branches.of(schemas)]
            self._impossible[key] = all(
                self._is_empty(each, kind, depth) for each in options for kind in types_of(each)
            )
        return self._impossible[key]


def _is_listed(branch: Branch, kind: str) -> bool:
    """Whether the values of this type are a list of constants, each of which can simply be tested."""
    return kind in ("null", "boolean") or bool(values_of(branch.constraints, "enum"))


def _has_only_listed_keys(branch: Branch) -> bool:
    return is_closed(branch) and not names_in(branch.constraints, "patternProperties")


def _repeats(branch: Branch, keyword: str, value: object) -> bool:
    """Whether `branch` has the same pattern, format or step, which its values therefore cannot break."""
    return keyword in ("pattern", "format", "multipleOf") and value in values_of(branch.constraints, keyword)
