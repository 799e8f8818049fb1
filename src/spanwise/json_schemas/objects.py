"""Merges the constraints on an object, and closes it where the schema is silent about other keys."""

from itertools import combinations, islice

from spanwise.json_schemas import probes
from spanwise.json_schemas.branches import Branch, Branches, Parts, names_in, values_of
from spanwise.json_schemas.document import Document
from spanwise.json_schemas.keys import Keys, allowed_keys
from spanwise.json_schemas.keywords import AllOf, Part
from spanwise.json_schemas.scalars import PROBE_STEPS, count_keywords, count_range, enforceable_patterns, satisfies
from spanwise.utils import checks

MAX_SUBSETS = 256
MAX_KEYS_OF_SUBSETS = 10_000  # each is a few symbols of the grammar, which holds 65,525
NEVER: AllOf = (False,)


def is_closed(branch: Branch) -> bool:
    """Whether an object takes only the keys that are listed or match a pattern."""
    if False in values_of(branch.constraints, "additionalProperties"):
        return True
    lists_keys = any("properties" in part or "patternProperties" in part for part in branch.parts)
    if not names_in(branch.parts, "patternProperties"):  # minProperties may ask for more keys than are listed
        lists_keys &= count_range(branch.parts, "Properties")[0] <= len(listed_keys(branch.parts))
    speaks = any("additionalProperties" in part or "unevaluatedProperties" in part for part in branch.parts)
    return lists_keys and not speaks


def listed_keys(parts: Parts) -> dict[str, None]:
    return names_in(parts, "properties") | names_in(parts, "required")


def value_schemas(document: Document, parts: Parts, name: str) -> AllOf:
    """Returns the schemas that the value of a key must satisfy."""
    found = []
    document.spend()
    for part in parts:
        own = [part["properties"][name]] if name in part.get("properties", ()) else []
        own += [
            each for pattern, each in part.get("patternProperties", {}).items() if _matches(document, name, pattern)
        ]
        found += own or [part.get("additionalProperties", True)]
    return tuple(found)


def _matches(document: Document, name: str, pattern: str) -> bool:
    return all(satisfies(document, name, {"pattern": each}) for each in enforceable_patterns(document, pattern))


def object_shapes(branches: Branches, branch: Branch) -> list[Part]:
    """Returns plain schemas for the objects that satisfy `branch`. Each place for a subschema holds an `AllOf`."""
    document, parts = branches.document, branch.constraints
    keys, names = allowed_keys(branches, parts), listed_keys(parts)
    other = NEVER if is_closed(branch) else tuple(values_of(parts, "additionalProperties"))
    if keys.names is not None and (other != NEVER or names_in(parts, "patternProperties")):
        names |= dict.fromkeys(keys.names)
    properties = {name: value_schemas(document, parts, name) if keys.admit(name) else NEVER for name in names}
    patterns, other = ({}, NEVER) if keys.names is not None else _unlisted(branches, parts, keys, other)
    patterns = {pattern: each for pattern, each in patterns.items() if _leaves_a_key(document, pattern, properties)}
    shape = {
        "type": "object",
        "properties": properties,
        "required": list(names_in(parts, "required")),
        "patternProperties": patterns,
        "additionalProperties": other,
    }
    return _counted(branches, shape, *count_range(parts, "Properties"))


def _unlisted(branches: Branches, parts: Parts, keys: Keys, other: AllOf) -> tuple[dict[str, AllOf], AllOf]:
    """Returns the schemas of the values whose keys are not listed: by their key's pattern, and for any other key."""
    document, given = branches.document, names_in(parts, "patternProperties")
    if other != NEVER and (pattern := keys.pattern()) is not None:
        # As a pattern, the rule for keys would bind the listed keys' values to `other` too.
        if not given and not (names_in(parts, "properties") and branches.canonical(other)):
            return {pattern: other}, NEVER
        document.give_up("propertyNames beside additionalProperties and other keys")
    schemas = [_pattern_schemas(parts, pattern) for pattern in given]
    patterns = {keys.pattern(pattern) or "": each for pattern, each in zip(given, schemas, strict=True)}
    document.spend(PROBE_STEPS * len(patterns))
    probe = {"type": "object", "patternProperties": dict.fromkeys(patterns, True)}
    if len(patterns) == len(given) and (len(patterns) < 2 or probes.verdict(probe) != "unsupported"):
        return patterns, other
    document.give_up(f"patternProperties that overlap, {checks.quoted(list(given))}")
    return {}, (branches.union([*schemas, other]),)


def _pattern_schemas(parts: Parts, pattern: str) -> AllOf:
    """Returns the schemas of the value of an unlisted key that has this pattern, and no other."""
    return tuple(
        part.get("patternProperties", {}).get(pattern, part.get("additionalProperties", True)) for part in parts
    )


def _leaves_a_key(document: Document, pattern: str, listed: dict[str, AllOf]) -> bool:
    """Whether a key that is not listed has the pattern. If none does, llguidance allows a comma that leads nowhere."""
    taken = {name: False for name in listed if _matches(document, name, pattern)}
    probe = {"properties": taken, "patternProperties": {pattern: True}, "additionalProperties": False}
    return probes.verdict({"type": "object", **probe, "minProperties": 1}, 1) != "empty"


def _counted(branches: Branches, shape: Part, least: int, most: int | None) -> list[Part]:
    """Limits the number of keys. llguidance mostly can only if none is optional, so each subset gets its own shape."""
    required = shape["required"]
    possible = [name for name, schemas in shape["properties"].items() if branches.canonical(schemas) != NEVER]
    optional = [name for name in possible if name not in required]
    has_others = bool(shape["patternProperties"]) or branches.canonical(shape["additionalProperties"]) != NEVER
    if most is not None and max(least, len(required)) > most:
        return []
    least = least if least > len(required) else 0
    most = None if most is not None and not has_others and most >= len(required) + len(optional) else most
    wanted, room = max(0, least - len(required)), None if most is None else most - len(required)
    is_of_one = wanted <= 1 and (room == 1 or (room is None and len(optional) ** 2 <= MAX_KEYS_OF_SUBSETS))
    is_built_in = not optional or (is_of_one and not has_others)
    if is_built_in or (not least and most is None):
        return [shape | count_keywords("Properties", least, most)]

    sizes = range(0 if has_others else wanted, min(len(optional), wanted if room is None else room) + 1)
    subsets = list(islice((each for size in sizes for each in combinations(optional, size)), MAX_SUBSETS + 1))
    if len(subsets) > MAX_SUBSETS or len(subsets) * len(possible) > MAX_KEYS_OF_SUBSETS:
        branches.document.give_up("minProperties or maxProperties with so many optional keys")
        return [shape]
    branches.document.spend(len(subsets) * len(optional))
    shapes = []
    for subset in subsets:
        chosen = shape | {"required": [*required, *subset]}
        if room is None and len(subset) == wanted:
            shapes.append(chosen)
        else:
            chosen["properties"] = shape["properties"] | {name: NEVER for name in optional if name not in subset}
            shapes += _counted(branches, chosen, least, most)
    return shapes
