"""Merges the constraints on an array."""

from itertools import islice, permutations
from typing import Any

from spanwise.json_schemas.branches import Branches, Parts, types_of, values_of
from spanwise.json_schemas.keywords import TYPES, AllOf, Part
from spanwise.json_schemas.scalars import constants, count_keywords, count_range

MAX_ARRANGEMENTS = 326  # of up to five distinct items


def array_shapes(branches: Branches, parts: Parts) -> list[Part]:
    """Returns plain schemas for the arrays that satisfy `parts`. Each place for a subschema holds an `AllOf`."""
    least, most = count_range(parts, "Items")
    if most is not None and least > most:
        return []
    prefix = [item_schemas(parts, at) for at in range(prefix_length(parts))]
    rest = item_schemas(parts, len(prefix))
    if values_of(parts, "contains"):
        branches.document.give_up("contains")
    if any(part.get("unevaluatedItems", True) is not True and "items" not in part for part in parts):
        branches.document.give_up("unevaluatedItems")
    if values_of(parts, "uniqueItems") and (most is None or most > 1):
        if not prefix and (arrangements := _arrangements(branches, rest, least, most)) is not None:
            return [_exactly(items) for items in arrangements]
        branches.document.give_up("uniqueItems")
    shape: Part = {"type": "array"} | ({"prefixItems": prefix} if prefix else {})
    return [shape | {"items": rest} | count_keywords("Items", least, most)]


def prefix_length(parts: Parts) -> int:
    return max(map(len, values_of(parts, "prefixItems")), default=0)


def item_schemas(parts: Parts, at: int) -> AllOf:
    """Returns the schemas that the item at index `at` must satisfy."""
    return tuple(
        part["prefixItems"][at] if at < len(part.get("prefixItems", ())) else part.get("items", True) for part in parts
    )


def _arrangements(branches: Branches, item: AllOf, least: int, most: int | None) -> list[tuple[Any, ...]] | None:
    """Returns every array of distinct items, or None unless the items are constants and the arrays are few."""
    scalars: dict[tuple[str, Any], None] = {}
    for branch in branches.of(item):
        for kind in TYPES:
            if (values := constants(branches.document, branch, kind)) is None and kind in types_of(branch.constraints):
                return None
            scalars |= dict.fromkeys((kind, value) for value in values or ())
    sizes = range(least, min(len(scalars), len(scalars) if most is None else most) + 1)
    every = (items for size in sizes for items in permutations([value for _, value in scalars], size))
    found = list(islice(every, MAX_ARRANGEMENTS + 1))
    return found if len(found) <= MAX_ARRANGEMENTS else None


def _exactly(items: tuple[Any, ...]) -> Part:
    """Returns the shape of the one array that has these items."""
    prefix = {"prefixItems": [({"const": item},) for item in items]} if items else {}
    return {"type": "array", **prefix, "items": (False,)} | count_keywords("Items", len(items), None)
