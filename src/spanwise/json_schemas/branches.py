"""Flattens `$ref`, `allOf`, `anyOf`, `oneOf`, `not` and `if` into a list of alternatives."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from spanwise.json_schemas.document import Document
from spanwise.json_schemas.keywords import (
    APPLICATORS,
    DYNAMIC_REFERENCES,
    FROM_CONSTANT,
    TYPES,
    AllOf,
    Part,
    Scalars,
    Schema,
)

MAX_COMBINATIONS = 1024

Parts = tuple[Part, ...]
"""Schemas whose own keywords all apply to one value. Their applicators have been dealt with."""


@dataclass(frozen=True)
class Branch:
    """One way to satisfy a schema."""

    parts: Parts = ()
    excluded: tuple["Branch", ...] = ()
    """The value must satisfy none of these."""
    narrowings: Parts = ()
    """Constraints that were worked out here. Unlike `parts`, they have no say in whether an object is closed."""

    def __and__(self, other: "Branch") -> "Branch":
        parts = {id(part): part for part in self.parts + other.parts}
        return Branch(tuple(parts.values()), self.excluded + other.excluded, self.narrowings + other.narrowings)

    @property
    def constraints(self) -> Parts:
        return self.parts + self.narrowings


def values_of(parts: Parts, keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def names_in(parts: Parts, keyword: str) -> dict[str, None]:
    """The names that any part has under a keyword such as `required` or `properties`, in order."""
    return dict.fromkeys(chain.from_iterable(values_of(parts, keyword)))


def types_of(parts: Parts) -> list[str]:
    """The JSON types that every part allows. An integer counts as a number."""
    named = [{"number" if name == "integer" else name for name in names} for names in values_of(parts, "type")]
    return [name for name in TYPES if all(name in names for names in named)]


def scalars_of(parts: Parts) -> Scalars | None:
    """The values that are in every `enum`, or None if there is no `enum`."""
    found, *longer = sorted(values_of(parts, "enum"), key=len) or [None]
    return {scalar: None for scalar in found if all(scalar in enum for enum in longer)} if longer else found


class Branches:
    """Finds the branches of one document's schemas, once each."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self._found: dict[int, list[Branch]] = {}
        self._negations: dict[tuple[int, ...], Part] = {}
        self._unions: dict[tuple[tuple[int, ...], ...], Part] = {}

    def of(self, schemas: Iterable[Schema]) -> list[Branch]:
        """Returns the ways to satisfy all of `schemas`."""
        found = [Branch()]
        for schema in schemas:
            found = self._crossed(found, self._of_one(schema))
        return found

    def canonical(self, schemas: AllOf) -> AllOf:
        """Returns `schemas` without repeats, empty ones and bare references, so that equal values are found equal."""
        kept = {id(target): target for target in map(self._followed, schemas) if target is not True}
        return (False,) if id(False) in kept else tuple(kept.values())

    def negation(self, schemas: AllOf) -> Part:
        """Returns a schema for what fails one of `schemas`. It is the same object each time, so recursion ends."""
        return self._negations.setdefault(tuple(map(id, schemas)), {"not": {"allOf": list(schemas)}})

    def union(self, options: list[AllOf]) -> Part:
        """Returns a schema for what satisfies one of `options`. It is the same object each time."""
        options = list(map(self.canonical, options))
        key = tuple(tuple(map(id, schemas)) for schemas in options)
        return self._unions.setdefault(key, {"anyOf": [{"allOf": list(schemas)} for schemas in options]})

    def _followed(self, schema: Schema) -> Schema:
        """Follows a schema that is only a reference, to the first one that has a constraint."""
        if isinstance(schema, bool):
            return schema
        if not (part := self.document.read(schema)):
            return True
        if part.keys() == {"allOf"} and len(part["allOf"]) == 1:  # how older drafts describe a reference
            return self._followed(part["allOf"][0])
        return self._followed(self.document.target(schema)) if part.keys() == {"$ref"} else schema

    def _of_one(self, schema: Schema) -> list[Branch]:
        if isinstance(schema, bool):
            return [Branch()] if schema else []
        if id(schema) not in self._found:
            part, found = self.document.read(schema), [Branch()]
            for options in self._demands(schema, part):
                found = self._crossed(found, options, part)
            if "unevaluatedProperties" in part:
                found = [branch & _unevaluated(branch, part) for branch in found]
            self._found[id(schema)] = found
        return self._found[id(schema)]

    def _demands(self, schema: Part, part: Part) -> Iterator[list[Branch]]:
        """Yields the alternatives that each keyword leaves, in the schema's order, which the output's keys keep."""
        has_own = part.keys() - APPLICATORS
        if has_own and "properties" not in part:
            yield [Branch((part,))]
        for keyword, value in part.items():
            match keyword:
                case "properties":
                    yield [Branch((part,))]
                case "$ref":
                    yield self._of_one(self.document.target(schema))
                case "allOf":
                    yield from map(self._of_one, value)
                case "anyOf":
                    yield list(chain.from_iterable(map(self._of_one, value)))
                case "oneOf":
                    yield self._exactly_one(list(map(self._of_one, value)), part)
                case "not":
                    yield [Branch(excluded=tuple(self._of_one(value)))]
                case "if" if "then" in part or "else" in part:
                    unmet = [Branch(excluded=tuple(self._of_one(value)))]
                    otherwise = self._crossed(unmet, self._of_one(part.get("else", True)))
                    yield self.of([value, part.get("then", True)]) + otherwise
                case _ if keyword in DYNAMIC_REFERENCES:
                    self.document.give_up(keyword)

    def _exactly_one(self, options: list[list[Branch]], beside: Part) -> list[Branch]:
        """Returns the branches of a `oneOf`, each of which excludes the other options' unless a constant does so."""
        branches = list(chain.from_iterable(options))
        if self._are_tagged([(beside, *branch.parts) for branch in branches]):
            return branches
        self.document.spend(len(options) * len(branches))
        found = []
        for at, option in enumerate(options):
            others = Branch(excluded=tuple(chain.from_iterable(options[:at] + options[at + 1 :])))
            found += [branch & others for branch in option]
        return found

    def _crossed(self, firsts: list[Branch], seconds: list[Branch], *beside: Part) -> list[Branch]:
        """Returns each of `firsts` with each of `seconds`. The keywords of `beside` are known to apply as well."""
        is_multiplying = len(firsts) > 1 and len(seconds) > 1
        if is_multiplying and len(firsts) * len(seconds) > MAX_COMBINATIONS:
            self.document.give_up(f"anyOf, oneOf or if in over {MAX_COMBINATIONS} combinations")
            return firsts
        found = [first & second for first in firsts for second in seconds]
        self.document.spend(sum(1 + len(branch.constraints) + len(branch.excluded) for branch in found))
        return [branch for branch in found if not is_multiplying or all(self._tags(beside + branch.parts).values())]

    def _are_tagged(self, options: list[Parts]) -> bool:
        """Whether a constant tells the options apart, which spares comparing each with each."""
        tags = list(map(self._tags, options))
        for key in set(tags[0]).intersection(*tags) if tags else ():
            scalars = [scalar for each in tags for scalar in each[key]]
            if len(set(scalars)) == len(scalars):
                return True
        return False

    def _tags(self, parts: Parts) -> dict[str | None, Scalars]:
        """The constants that each required key is plainly limited to. Those of the value itself are under None."""
        tags: dict[str | None, Scalars | None] = {None: scalars_of(parts)}
        for name in names_in(parts, "required") if types_of(parts) == ["object"] else ():
            schemas = self.canonical(tuple(listed[name] for listed in values_of(parts, "properties") if name in listed))
            tags[name] = scalars_of(tuple(self.document.read(each) for each in schemas if isinstance(each, dict)))
        return {key: scalars for key, scalars in tags.items() if scalars is not None}


def _unevaluated(branch: Branch, owner: Part) -> Branch:
    """Restates `owner`'s `unevaluatedProperties` as `additionalProperties` beside every key that `branch` evaluates."""
    parts = tuple(part for part in branch.parts if FROM_CONSTANT not in part)
    inner = tuple(part for part in parts if part is not owner)
    if values_of(parts, "additionalProperties") or values_of(inner, "unevaluatedProperties"):
        return Branch()
    part = {key: dict.fromkeys(names_in(parts, key), True) for key in ("properties", "patternProperties")}
    return Branch(narrowings=({**part, "additionalProperties": owner["unevaluatedProperties"]},))
