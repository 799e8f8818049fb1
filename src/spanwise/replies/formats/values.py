"""Gives a type to an argument that a model wrote as bare text, by the schema of its parameter."""

import ast
import contextlib
import json
from typing import Any

from spanwise.replies.deltas import decoded_json
from spanwise.replies.tool_set import Schema

JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
JSON_CONSTANTS = {"true": True, "false": False, "null": None}
MAX_DEPTH = 4  # of the unions and references that are followed, since they may loop


def parameter_types(tool: Schema, key: str) -> set[str]:
    """The JSON types that a parameter may have. The set is empty if its schema does not say."""
    listed = tool.get("properties")
    if isinstance(listed, dict) and key in listed:
        return _types(listed[key], tool, MAX_DEPTH)
    return _types(others, tool, MAX_DEPTH) if (others := tool.get("additionalProperties")) else {"string"}


def typed_value(text: str, types: set[str]) -> Any:
    """The value that `text` spells in JSON or Python, if it has one of `types`. Otherwise it is `text` itself."""
    if types == {"string"}:
        return text
    for decode in (decoded_json, python_value):  # templates print earlier calls' values in either way
        with contextlib.suppress(ValueError):
            value = decode(text.strip())
            if isinstance(value, str):  # its quotation marks are part of the text
                break
            if "integer" in types and isinstance(value, float) and value.is_integer() and "number" not in types:
                return int(value)
            if not types or _type_of(value) in types or (_type_of(value) == "integer" and "number" in types):
                return value
    return text


def python_value(source: str | ast.expr) -> Any:
    """Evaluates a Python literal, in which JSON's constants may stand too. Raises `ValueError` for anything else."""
    try:
        tree = ast.parse(source, mode="eval") if isinstance(source, str) else source
        return decoded_json(json.dumps(ast.literal_eval(_JsonConstants().visit(tree))))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("not a literal") from error


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_CONSTANTS[node.id]) if node.id in JSON_CONSTANTS else node


def _type_of(value: Any) -> str:
    return JSON_TYPES.get(type(value), "null")


def _types(schema: Any, root: Schema, depth: int) -> set[str]:
    match schema:
        case {"type": str(name)}:
            return {name, "null"} if schema.get("nullable") else {name}
        case {"type": list(names)}:
            return set(map(str, names))
        case {"enum": list(values)}:
            return set(map(_type_of, values))
        case {"const": value}:
            return {_type_of(value)}
        case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)} if depth:
            return {name for option in options for name in _types(option, root, depth - 1)}
        case {"$ref": str(pointer)} if depth:
            target: Any = root
            for key in pointer.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            return _types(target, root, depth - 1)
    return set()
