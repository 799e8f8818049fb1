"""Validates a request's `tools` and `tool_choice`, which are in the form of OpenAI's chat API."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.chat.messages import CUSTOM_INPUT
from spanwise.utils import checks
from spanwise.utils.logs import warn_once

Schema = dict[str, Any]

MAX_TOOLS, MAX_NAME_CHARACTERS = 1024, 128
NAME = rf"[\w.:/-]{{1,{MAX_NAME_CHARACTERS}}}"
NAMESPACE_SEPARATOR = "__"
CHOICES = '"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
GRAMMAR_KINDS = {"lark": "grammar", "regex": "regex"}


@dataclass(frozen=True)
class ToolSet:
    """The tools that the model may call in one reply."""

    choice: Literal["none", "auto", "required", "named"] = "none"
    schemas: Mapping[str, Schema] = field(default_factory=dict)
    """The JSON schema of each tool's parameters, by the tool's name."""
    strict: frozenset[str] = frozenset()
    """The tools whose arguments must follow their schema even when `choice` is "auto"."""
    custom: Mapping[str, dict[str, str]] = field(default_factory=dict)
    """The tools that take free text, each with the `StructuredOutputsParams` keywords of its grammar, if any."""
    parallel: bool = True
    """Whether the reply may hold more than one call."""

    @property
    def is_forced(self) -> bool:
        return self.choice in ("required", "named")

    def is_enforced(self, name: str) -> bool:
        """Whether a tool's arguments must follow its schema."""
        return self.is_forced or name in self.strict

    def find(self, written: Any) -> str | None:
        """The tool that a model means by this name. Models often add or leave out a namespace."""
        if not isinstance(written, str):
            return None
        if written in self.schemas:
            return written
        ending = NAMESPACE_SEPARATOR + written.removeprefix("functions.").replace(".", NAMESPACE_SEPARATOR)
        names = [name for name in self.schemas if (NAMESPACE_SEPARATOR + name).endswith(ending)]
        return names[0] if len(names) == 1 else None


def read_tools(tools: list[Any], tool_choice: Any, parallel: bool) -> tuple[list[Any], ToolSet]:
    """Returns the tools to show the model, all as functions, and those that it may call."""
    check_tool_count(len(tools))
    shown, custom = dict[str, Any](), dict[str, dict[str, str]]()
    for tool in tools:
        match tool:
            case {"type": "custom", "custom": {"name": str(name)} as given}:
                tool, custom[name] = _custom_as_function(given)
            case {"type": str(kind)} if kind not in ("function", "custom"):
                skip_hosted(kind)
                continue
        if shown.setdefault(name := _checked_name(tool), tool) is not tool:
            raise InvalidInputError(f"tools holds {name!r} twice: give each its own name.", "tools")
    choice, names = _choice(tool_choice, list(shown))
    if choice == "none" or (choice == "auto" and not names):
        return list(shown.values()), ToolSet()
    if not names:
        raise InvalidInputError("tool_choice asks for a call, and there is no tool to call: send tools.", "tool_choice")
    functions = {name: shown[name]["function"] for name in names}
    schemas = {name: function.get("parameters") or {"properties": {}} for name, function in functions.items()}
    strict = frozenset(name for name, function in functions.items() if function.get("strict"))
    custom = {name: grammar for name, grammar in custom.items() if name in schemas}
    if choice == "required" and len(schemas) == len(custom) == 1:
        choice = "named"  # so that its grammar applies
    return list(shown.values()), ToolSet(choice, schemas, strict, custom, parallel)


def check_tool_count(count: int, field: str = "tools") -> None:
    if count > MAX_TOOLS:
        raise InvalidInputError(f"There are too many tools: send at most {MAX_TOOLS}.", field)


def skip_hosted(kind: Any) -> None:
    warn_once("Tools of type %r are left out, since this server runs no tools itself.", str(kind)[:100])


def _custom_as_function(tool: Mapping[str, Any]) -> tuple[Schema, dict[str, str]]:
    text: Schema = {"type": "string", "description": "The tool's whole input, as free text."}
    grammar = {}
    match tool.get("format"):
        case {"type": "grammar", "grammar": {"syntax": "lark" | "regex" as syntax, "definition": str(definition)}}:
            text["description"] += f" It must match this {syntax} grammar:\n{definition}"
            grammar = {GRAMMAR_KINDS[syntax]: definition}
        case None | {"type": "text"}:
            pass
        case other:
            raise checks.refusal(
                "tools",
                f"A custom tool in tools has the unknown format {checks.shown(other)}",
                'use the type "text", or "grammar" with the syntax lark or regex',
            )
    parameters = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
    function = {"name": tool["name"], "description": tool.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": function}, grammar


def _checked_name(tool: Any) -> str:
    if not isinstance(tool, Mapping) or not isinstance(function := tool.get("function"), Mapping):
        raise checks.refusal(
            "tools",
            f"tools holds {checks.shown(tool)}, which is not a tool",
            'write each as {"type": "function", "function": {"name": ...}}',
        )
    name, schema = function.get("name"), function.get("parameters")
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise checks.refusal(
            "tools",
            f"A tool in tools has the invalid name {checks.shown(name)}",
            f"use 1 to {MAX_NAME_CHARACTERS} letters, digits and _-.:/",
        )
    if schema is not None and (not isinstance(schema, dict) or schema.get("type", "object") != "object"):
        raise checks.refusal(
            "tools",
            f"In tools, the parameters of {name!r} are {checks.shown(schema)}",
            'send a JSON schema of type "object"',
        )
    return name


def _choice(choice: Any, offered: list[str]) -> tuple[Any, list[str]]:
    if choice in (None, "none", "auto", "required"):
        return choice or "auto", offered
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            return mode, [_named(tool, offered) for tool in allowed]
    return "named", [_named(choice, offered)]


def _named(choice: Any, offered: list[str]) -> str:
    match choice:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            if name not in offered:
                message = f"tool_choice names {name[:200]!r}, which is not among tools: offer it, or name another."
                raise InvalidInputError(message, "tool_choice")
            return name
    raise checks.invalid("tool_choice", CHOICES, choice)
