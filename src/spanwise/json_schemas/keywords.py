"""Checks one schema's keywords, and rewrites those of every draft as a few of draft 2020-12."""

from collections.abc import Callable
from typing import Any

from spanwise.utils import checks

Part = dict[str, Any]
"""A schema that is an object."""
Schema = Part | bool
AllOf = tuple[Schema, ...]
"""The schemas that one value must satisfy together."""
Scalars = dict[tuple[str, Any], None]
"""An ordered set of values, each with its type, since Python holds `true` and 1 to be equal."""

TYPES = ("null", "boolean", "number", "string", "array", "object")
"""The JSON types. An integer counts as a number with a constraint."""
SCALAR_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}
DATA = {"const", "enum", "default", "examples"}
NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}
APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
KEYWORDS_OF = {
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": ("prefixItems", "items", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties"),
    ),
}
DYNAMIC_REFERENCES = ("$dynamicRef", "$recursiveRef")
FROM_CONSTANT = "x-from-constant"
"""Marks the schema of a constant object, whose keys do not count as evaluated."""

Test = Callable[[Any], bool]


def _of(*types: type) -> Test:
    return lambda value: type(value) in types


def _list_of(test: Test) -> Test:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _object_of(test: Test) -> Test:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


def _either(first: Test, second: Test) -> Test:
    return lambda value: first(value) or second(value)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**1024


def _is_type(value: Any) -> bool:
    return value in (*TYPES, "integer")


_is_schema, _is_names = _of(dict, bool), _list_of(_of(str))
_FORMS: list[tuple[str, Test, str]] = [
    (f"one or more of {', '.join(TYPES)} and integer", _either(_is_type, _list_of(_is_type)), "type"),
    ("a value", lambda _: True, f"const discriminator {FROM_CONSTANT}"),
    ("a list", _of(list), "enum"),
    ("a string", _of(str), "$ref $dynamicRef $recursiveRef pattern format"),
    ("a boolean", _of(bool), "uniqueItems"),
    ("a number", _is_number, "minimum maximum"),
    ("a number", _either(_is_number, _of(bool)), "exclusiveMinimum exclusiveMaximum"),
    ("a number above 0", lambda value: _is_number(value) and value > 0, "multipleOf"),
    (
        "an integer from 0",
        lambda value: _is_number(value) and value >= 0 and value % 1 == 0,
        "minLength maxLength minItems maxItems minProperties maxProperties",
    ),
    (
        "a schema",
        _is_schema,
        "not if then else additionalItems unevaluatedItems contains additionalProperties unevaluatedProperties "
        "propertyNames",
    ),
    ("a schema", _either(_is_schema, _list_of(_is_schema)), "items"),
    ("a list of schemas", _list_of(_is_schema), "allOf anyOf oneOf prefixItems"),
    ("an object of schemas", _object_of(_is_schema), "properties patternProperties dependentSchemas"),
    ("an object of schemas or lists", _object_of(_either(_is_schema, _is_names)), "dependencies dependentRequired"),
    ("a list of strings", _either(_is_names, _of(bool)), "required"),
]
_EXPECTED = {keyword: (expected, test) for expected, test, keywords in _FORMS for keyword in keywords.split()}


def modernised(field: str, schema: Part) -> Part:
    """Returns the constraints of `schema`, without annotations. Its subschemas are shared, and not yet read.

    Its `type` is a list, and its `enum` is `Scalars`. Some serialisers write null for a keyword that is not set.
    """
    part = {key: value for key, value in schema.items() if key in _EXPECTED and (value is not None or key == "const")}
    for keyword, value in part.items():
        expected, test = _EXPECTED[keyword]
        if not test(value):
            raise checks.refusal(
                field, f"{field} has a schema whose {keyword} is {checks.shown(value)}", f"it must be {expected}"
            )
    if isinstance(part.get("type"), str):
        part["type"] = [part["type"]]
    _read_exclusive_bounds(part)
    _read_items(part)
    _read_required(part)
    if more := _take_constants(part) + _take_dependencies(part):
        part["allOf"] = [*part.get("allOf", ()), *more]
    if "enum" in part:
        part["enum"] = dict.fromkeys((SCALAR_TYPES[type(value)], value) for value in part["enum"])
    return part


def _read_exclusive_bounds(part: Part) -> None:
    """Draft 4 has a boolean beside the bound."""
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and inclusive in part:
            part[exclusive] = part.pop(inclusive)


def _read_items(part: Part) -> None:
    """Before 2020, a list in `items` is a tuple."""
    rest = {"items": part.pop("additionalItems")} if "additionalItems" in part else {}
    if isinstance(part.get("items"), list):
        part.update(prefixItems=part.pop("items"), **rest)
    if part.get("uniqueItems") is False:
        del part["uniqueItems"]


def _read_required(part: Part) -> None:
    """In draft 3 a property says that it is required. OpenAPI's discriminator is, though pydantic may not list it."""
    listed = part.pop("required", [])
    names = [] if isinstance(listed, bool) else list(listed)
    properties = part.get("properties", {})
    names += [name for name, each in properties.items() if isinstance(each, dict) and each.get("required") is True]
    match part.pop("discriminator", None):
        case {"propertyName": str(name)} if "oneOf" in part or "anyOf" in part:
            names.append(name)
    if names:
        part["required"] = names


def _take_constants(part: Part) -> list[Schema]:
    """Returns schemas for the `const`, and for an `enum` that has arrays or objects, and takes those out of `part`."""
    found: list[Schema] = []
    if "const" in part and "enum" in part:
        found.append({"const": part.pop("const")})
    elif "const" in part:
        part["enum"] = [part.pop("const")]
    if any(isinstance(value, list | dict) for value in part.get("enum", ())):
        found.append({"anyOf": [_only(value) for value in part.pop("enum")]})
    return found


def _only(value: Any) -> Part:
    """Returns the schema that only `value` satisfies."""
    if isinstance(value, list):
        return {"type": "array", "prefixItems": list(map(_only, value)), "items": False, "minItems": len(value)}
    if isinstance(value, dict):
        properties = {name: _only(item) for name, item in value.items()}
        closed = {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
        return closed | {FROM_CONSTANT: True}
    return {"const": value}


def _take_dependencies(part: Part) -> list[Schema]:
    """Returns an `if` and `then` for each key that others depend on, and takes its keyword out of `part`."""
    return [
        {"if": {"type": "object", "required": [name]}, "then": {"required": then} if isinstance(then, list) else then}
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas")
        for name, then in part.pop(keyword, {}).items()
    ]
