"""Validates a request's `tools` and `tool_choice`."""

import re
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.replies.constraints import ToolSet
from spanwise.replies.tool_parsers import NAME
from spanwise.server.http import limits
from spanwise.server.openai.protocol import ChatBody
from spanwise.utils import checks

CHOICES = '"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'


def tool_set_of(body: ChatBody) -> ToolSet | None:
    """The tools that the model may call, or None if there are none."""
    if len(body.tools or ()) > limits.MAX_TOOLS:
        raise InvalidInputError(f"There are too many tools: send at most {limits.MAX_TOOLS}.", "tools")
    functions: dict[str, dict[str, Any]] = {}
    for function in map(_function, body.tools or ()):
        if functions.setdefault(function["name"], function) is not function:
            raise InvalidInputError(f"tools holds {function['name']!r} twice: give each its own name.", "tools")
    choice, names = _choice(body.tool_choice, list(functions))
    if choice == "none" or (choice == "auto" and not names):
        return None
    if not names:
        raise InvalidInputError("tool_choice asks for a call, and there is no tool to call: send tools.", "tool_choice")
    schemas = {name: functions[name].get("parameters") or {"properties": {}} for name in names}
    strict = frozenset(name for name in names if functions[name].get("strict"))
    return ToolSet(choice, schemas, strict, body.parallel_tool_calls)


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("type", "function") != "function" or not isinstance(function := tool.get("function"), dict):
        raise checks.invalid("tools", 'a list of {"type": "function", "function": {...}}', tool)
    name, schema = function.get("name"), function.get("parameters")
    if not isinstance(name, str) or not 0 < len(name) <= limits.MAX_NAME_CHARACTERS or not re.fullmatch(NAME, name):
        raise checks.invalid("tools", f"named with up to {limits.MAX_NAME_CHARACTERS} letters, digits and _-.:/", name)
    if schema is not None and (not isinstance(schema, dict) or schema.get("type", "object") != "object"):
        raise checks.invalid("tools", f'given parameters that are a schema of type "object" (see {name!r})', schema)
    return function


def _choice(choice: str | dict[str, Any] | None, offered: list[str]) -> tuple[Any, list[str]]:
    if choice in (None, "none", "auto", "required"):
        return choice or "auto", offered
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            return mode, [_named(tool, offered) for tool in allowed]
    return "named", [_named(choice, offered)]


def _named(choice: Any, offered: list[str]) -> str:
    match choice:
        case {"function": {"name": str(name)}}:
            if name not in offered:
                message = f"tool_choice names {name[:200]!r}, which is not among tools: offer it, or name another."
                raise InvalidInputError(message, "tool_choice")
            return name
    raise checks.invalid("tool_choice", CHOICES, choice)
