"""Reads tool calls that are written as a Python list: `[weather(city="Oslo")]`."""

import ast
from typing import Any

from spanwise.replies.formats.values import python_value


def python_calls(source: str) -> list[dict[str, Any]]:
    """Each call's "name" and "arguments". Raises `ValueError` unless all have only keywords, with literal values."""
    try:
        tree = ast.parse(source.strip(), mode="eval").body
        return list(map(_call, tree.elts if isinstance(tree, ast.List) else [tree]))
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError("not Python") from error


def _call(node: ast.expr) -> dict[str, Any]:
    match node:
        case ast.BinOp(left, ast.Sub(), right):  # a name with a hyphen
            call = _call(right)
            return call | {"name": f"{ast.unparse(left).replace(' ', '')}-{call['name']}"}
        case ast.Call(function, [], keywords) if all(keyword.arg for keyword in keywords):
            arguments = {keyword.arg: python_value(keyword.value) for keyword in keywords}
            return {"name": ast.unparse(function), "arguments": arguments}
    raise ValueError("not a call with keyword arguments")
