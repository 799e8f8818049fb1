"""The tools of a Responses request, as the functions and custom tools of the chat API."""

from collections import Counter
from typing import Any, NamedTuple

from spanwise.core.errors import InvalidInputError
from spanwise.replies.tool_set import NAMESPACE_SEPARATOR, check_tool_count, skip_hosted
from spanwise.server import client_tools
from spanwise.server.http.json_writer import Json
from spanwise.server.openai.output_items import partial_object
from spanwise.utils import checks


class BuiltIn(NamedTuple):
    """A tool that OpenAI defines and the client runs. The model sees a function that is named after its type."""

    function: Json
    item_type: str
    key: str
    """The field of its call's item that holds the arguments."""
    item_fields: Json = {}  # noqa: RUF012  (neither is changed)
    default_arguments: Json = {}  # noqa: RUF012


BUILT_IN = {
    "shell": BuiltIn(client_tools.SHELL, "shell_call", "action"),
    "local_shell": BuiltIn(client_tools.LOCAL_SHELL, "local_shell_call", "action", {}, {"type": "exec", "env": {}}),
    "apply_patch": BuiltIn(client_tools.APPLY_PATCH, "apply_patch_call", "operation"),
    "computer": BuiltIn(client_tools.COMPUTER_ACTION, "computer_call", "action", {"pending_safety_checks": []}),
    "tool_search": BuiltIn({}, "tool_search_call", "arguments", {"execution": "client"}),
}


class ResponseTools:
    """The offered tools, by the names that the model sees, and the way back from a call to its output item."""

    def __init__(self, tools: list[Json]) -> None:
        self._tools: dict[str, Json] = {}
        self._items: dict[str, Json | BuiltIn] = {}
        names = Counter(
            str(tool["name"]) for tool in tools if tool.get("type") in ("function", "custom") and "name" in tool
        )
        for name, count in names.most_common(1):
            if count > 1:
                raise InvalidInputError(f"tools holds {name[:200]!r} twice: give each its own name.", "tools")
        self.add(tools)

    def as_chat(self) -> list[Json]:
        return list(self._tools.values())

    def add(self, tools: Any, namespace: Json | None = None) -> None:
        """Offers more tools. One that a conversation defines again replaces the earlier."""
        for tool in checks.items("tools", tools, "tools"):
            match tool:
                case {"type": "namespace", "name": str(), "tools": members} if namespace is None:
                    self.add(members, tool)
                case {"type": "function" | "custom", "name": str()}:
                    self._add_own(tool, namespace)
                case {"type": str(kind)} if kind not in ("namespace", "function", "custom"):
                    self._add_built_in(_built_in_name(kind), tool)
                case _:
                    raise checks.refusal(
                        "tools",
                        f"tools holds {checks.shown(tool)}, which is not a whole tool",
                        'give each a "type", and a function or a custom tool a "name" too',
                    )
        check_tool_count(len(self._tools))

    def clear(self) -> None:
        self._tools.clear()

    def remove(self, tools: Any) -> None:
        for tool in checks.items("tools", tools, "tools"):
            for name in self._names(tool):
                del self._tools[name]

    def choice(self, choice: str | Json) -> str | Json:
        """Translates `tool_choice`."""
        match choice:
            case str():
                return choice
            case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
                check_tool_count(len(tools), "tool_choice")  # each may be a namespace of many
                names = list(dict.fromkeys(name for tool in tools for name in self._names(tool)))
            case _:
                mode, names = "required", self._names(choice)
        if not names and mode == "required":
            message = f"tool_choice names {str(choice)[:200]}, and no such tool can be called here: offer a function."
            raise InvalidInputError(message, "tool_choice")
        named = [{"function": {"name": name}} for name in names]
        is_named = len(named) == 1 and choice.get("type") != "allowed_tools"
        return named[0] if is_named else {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}

    def call_item(self, name: str, text: str) -> Json:
        """The output item for a call, without its ids. `text` is its arguments so far, or a custom tool's input."""
        if isinstance(item := self._items[name], BuiltIn):
            return {"type": item.item_type, item.key: item.default_arguments | partial_object(text), **item.item_fields}
        return item | {"input" if item["type"] == "custom_tool_call" else "arguments": text}

    def _add_own(self, tool: Json, namespace: Json | None) -> None:
        kind, name = tool["type"], flat_name(namespace and namespace["name"], tool["name"])
        fields = {key: value for key, value in tool.items() if key != "type" and value is not None} | {"name": name}
        if namespace and (summary := namespace.get("description")):
            fields["description"] = f"{summary}\n{fields.get('description', '')}".strip()
        if isinstance(form := fields.get("format"), dict) and form.get("type") == "grammar":
            fields["format"] = {"type": "grammar", "grammar": form}
        self._tools[name] = {"type": kind, kind: fields}
        item = {"type": "function_call" if kind == "function" else "custom_tool_call", "name": tool["name"]}
        self._items[name] = item | {"namespace": namespace["name"]} if namespace else item

    def _add_built_in(self, name: str, tool: Json) -> None:
        place = environment.get("type") if isinstance(environment := tool.get("environment"), dict) else "local"
        if name not in BUILT_IN or place != "local" or (name == "tool_search" and tool.get("execution") != "client"):
            return skip_hosted(tool["type"])
        own = {key: tool[key] for key in ("description", "parameters") if tool.get(key)}
        self._tools[name] = client_tools.as_function(name, BUILT_IN[name].function | own, tool)
        self._items[name] = BUILT_IN[name]

    def _names(self, reference: Any) -> list[str]:
        """The offered tools that a reference to a tool or to a namespace means."""
        match reference:
            case {"type": "namespace", "name": str(name)}:
                return [each for each in self._tools if each.startswith(flat_name(name, ""))]
            case {"type": "function" | "custom", "name": str(name)}:
                name = flat_name(reference.get("namespace"), name)
            case {"type": str(kind)}:
                name = _built_in_name(kind)
            case _:
                raise checks.refusal(
                    "tool_choice",
                    f"tool_choice holds {checks.shown(reference)}, which names no tool",
                    'give each a "type"',
                )
        return [name] if name in self._tools else []


def flat_name(namespace: Any, name: str) -> str:
    return f"{namespace}{NAMESPACE_SEPARATOR}{name}" if namespace else name


def _built_in_name(kind: str) -> str:
    return "computer" if kind.startswith("computer_use") else kind
