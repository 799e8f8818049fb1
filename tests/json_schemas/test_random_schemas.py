"""Seeded random schemas, with `jsonschema` as the reference."""

import json
import re
from random import Random

import pytest
from jsonschema import Draft202012Validator

from spanwise import InvalidInputError
from spanwise.json_schemas import simplified_schema
from tests.json_schemas.walks import compiled, random_texts

NAMES = ["a", "b", "ab", "c"]
SCALARS = [None, True, False, 0, 1, 2, -3, 1.5, "", "a", "b", "ab", "abc"]
PATTERNS = ["^a", "b$", "^(a|b)$", "^[a-c]+$", ".*", "^(?!a)", "^(?=.*b)[ab]*$"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_value(random, depth=2):
    match random.randrange(4) if depth else 0:
        case 1:
            return [random_value(random, depth - 1) for _ in range(random.randrange(4))]
        case 2:
            return {name: random_value(random, depth - 1) for name in random.sample(NAMES, random.randrange(4))}
    return random.choice(SCALARS)


def random_schema(random, depth, is_inner=False):
    """Only a schema inside an object or an array refers to the root, or validating would never end."""
    if random.random() < 0.1:
        return random.choice([True, False, {"$ref": "#"} if is_inner else {}])

    def same():
        return random_schema(random, depth - 1, is_inner)

    def inner():
        return random_schema(random, depth - 1, True)

    def some(options, most=3):
        return random.sample(options, random.randint(1, most))

    def counts(*keywords):
        return dict.fromkeys(keywords, lambda: random.randrange(4))

    def nested(**makers):
        return makers if depth else {}

    of_type = {
        "number": counts("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
        | {"multipleOf": lambda: random.choice([0.5, 2, 3])},
        "string": counts("minLength", "maxLength") | {"pattern": lambda: random.choice(PATTERNS)},
        "array": counts("minItems", "maxItems")
        | nested(items=inner, prefixItems=lambda: [inner(), inner()], uniqueItems=lambda: True),
        "object": counts("minProperties", "maxProperties")
        | {"required": lambda: some(NAMES, 2), "dependentRequired": lambda: {random.choice(NAMES): some(NAMES, 1)}}
        | nested(
            patternProperties=lambda: {pattern: inner() for pattern in some(PATTERNS, 2)},
            additionalProperties=inner,
            unevaluatedProperties=inner,
            propertyNames=lambda: random.choice([{"enum": some(NAMES)}, {"maxLength": 1}, {"pattern": "^a"}]),
        ),
    }
    kind = random.choice([*TYPES, "object", "object", "object"])
    schema = {"type": random.choice([kind, kind, kind, some(TYPES)])} if random.random() < 0.7 else {}
    if kind == "object" and depth and random.random() < 0.7:
        schema["properties"] = {name: inner() for name in some(NAMES)}
    makers = of_type.get(kind.replace("integer", "number"), {})
    schema |= {keyword: make() for keyword, make in makers.items() if random.random() < 0.22}
    if random.random() < 0.12:
        schema["enum"] = [random_value(random, 1) for _ in range(4)]
    match random.randrange(12) if depth else None:
        case 0 | 1 | 2 | 3 as at:
            schema[["allOf", "anyOf", "oneOf", "oneOf"][at]] = [same(), same()]
        case 4:
            schema["not"] = same()
        case 5:
            schema |= {"if": same(), "then": same(), "else": same()}
    return schema


def opened(schema):
    """With `additionalProperties` spelled out, simplifying should change nothing of its meaning."""
    if isinstance(schema, list):
        return list(map(opened, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {key: opened(value) for key, value in schema.items() if key != "unevaluatedProperties"}
    return ({"additionalProperties": True} if kept.keys() & {"properties", "patternProperties"} else {}) | kept


def is_comparable(text):
    """No grammar stops a key from coming twice, in any spelling, and Python rounds a long number."""
    objects = []
    json.loads(text, object_pairs_hook=objects.append)
    return all(len(dict(pairs)) == len(pairs) for pairs in objects) and not re.search(r"\\u|\d[eE]|[\d.]{15}", text)


def simplified_or_none(schema, strict, cause):
    try:
        return simplified_schema("json", schema, strict=strict)
    except InvalidInputError as error:
        if cause in str(error):
            return None
        raise


def check(seed):
    """Returns how many values the strict schema allowed."""
    random, is_open = Random(seed), seed % 2
    schema = {"allOf": [(opened if is_open else lambda same: same)(random_schema(random, 2))]}
    if (relaxed := simplified_or_none(schema, False, "unsatisfiable")) is None:
        return 0
    has_patterns = "patternProperties" in str(relaxed)
    if has_patterns and '"#"' in json.dumps(schema):
        return 0  # llguidance refuses a recursive schema for a key that is both listed and matched
    texts = random_texts(compiled(relaxed), random, 6, 80)
    assert has_patterns or simplified_schema("json", relaxed, strict=True) == relaxed, schema
    if (strict := simplified_or_none(schema, True, "cannot be enforced")) is None:
        return 0
    assert strict == relaxed
    original, simplified = Draft202012Validator(schema), Draft202012Validator(strict)
    values = [random_value(random) for _ in range(40)]
    allowed = [json.loads(text) for text in texts if is_comparable(text)] + list(filter(simplified.is_valid, values))
    for value in allowed:
        assert original.is_valid(value), (schema, value)
    for value in filter(original.is_valid, values if is_open else ()):
        assert simplified.is_valid(value), (schema, value)
    return len(allowed)


@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 5000), marks=pytest.mark.slow)], ids=str)
def test_what_is_accepted_finishes_and_what_is_strict_is_valid(seeds):
    assert sum(check(seed) > 0 for seed in seeds) > len(seeds) / 2
