"""Translates the input items of a Responses request to chat messages."""

from typing import Any

from spanwise.core.errors import unsupported
from spanwise.server.http.json_writer import Json
from spanwise.server.openai.output_items import as_record
from spanwise.server.openai.responses.tools import BUILT_IN, ResponseTools, flat_name
from spanwise.utils import checks

STATELESS = "this server stores nothing, so send the whole conversation in input"
NEEDS_SERVICE = ("item_reference", "compaction", "compaction_trigger", "image_generation_call")
BUILT_IN_CALLS = {tool.item_type: (name, tool.key) for name, tool in BUILT_IN.items()}
BUILT_IN_OUTPUTS = ("shell_call_output", "local_shell_call_output", "apply_patch_call_output", "computer_call_output")
RECORDED_ENDINGS = ("_call", "_call_output", "_list_tools", "_approval_request", "_approval_response")
RECORDED = ("program", "program_output")
REMINDERS = ("current_time_reminder", "reasoning_deadline")


class InputItems:
    """Collects the messages, and the changes that items make to the request's tools and settings."""

    def __init__(self, tools: ResponseTools) -> None:
        self.messages: list[Json] = []
        self.settings: Json = {}
        """The latest `reasoning` and `text` that a configuration_update gave."""
        self._tools = tools

    def add(self, item: Any) -> None:
        match item:
            case {"type": "additional_tools", "tools": tools}:
                self._tools.add(tools)
            case {"role": "user", "content": content}:
                self.messages.append({"role": "user", "content": _parts(content)})
            case {"role": "assistant" | "system" | "developer" as role, "content": content}:
                self._turn("assistant" if role == "assistant" else "system")["content"] += _parts(content)
            case {"type": "reasoning"}:
                self._reasoning(item.get("content") or item.get("summary") or [])
            case {"type": "function_call", "name": str(name), "arguments": str(arguments)}:
                self._call(item, "function", name=flat_name(item.get("namespace"), name), arguments=arguments)
            case {"type": "custom_tool_call", "name": str(name), "input": str(text)}:
                self._call(item, "custom", name=flat_name(item.get("namespace"), name), input=text)
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                self._result(item, _parts(output))
            case {"type": "configuration_update"}:
                self._update(item)
            case {"type": str(kind)}:
                self._add_built_in(kind, item)
            case _:
                raise checks.refusal(
                    "input",
                    f"input holds {checks.shown(item)}, which is not an item",
                    'give a message a "role" and a "content", and any other item a "type"',
                )

    def _add_built_in(self, kind: str, item: Json) -> None:
        if kind in NEEDS_SERVICE:
            raise unsupported(kind, STATELESS)
        if kind in BUILT_IN_CALLS:
            name, key = BUILT_IN_CALLS[kind]
            self._call(item, "function", name=name, arguments=item.get(key) or {"actions": item.get("actions")})
        elif kind in BUILT_IN_OUTPUTS:
            is_image = kind == "computer_call_output"
            self._result(item, [_part(item.get("output")) if is_image else as_record(item)])
        elif kind == "tool_search_output":
            self._tools.add(item.get("tools"))
            self._result(item, ["The tools that were found can now be called."])
        elif kind in REMINDERS:
            self._turn("system")["content"].append(as_record(item))
        elif kind in RECORDED or (kind.endswith(RECORDED_ENDINGS) and not kind.startswith(("function", "custom"))):
            self._turn("assistant")["content"].append(as_record(item))  # what a hosted tool did for another server
        else:
            raise checks.refusal(
                "input",
                f"input holds an item of type {checks.shown(kind)} that is unknown or lacks a field",
                "send messages, reasoning, tool calls and their outputs, as the Responses API defines them",
            )

    def _update(self, item: Json) -> None:
        self.settings |= {key: item[key] for key in ("reasoning", "text") if item.get(key)}
        match item.get("tools"):
            case {"replace": list(tools)}:
                self._tools.clear()
                self._tools.add(tools)
            case dict(changes):
                self._tools.remove(changes.get("remove") or [])
                self._tools.add(changes.get("add") or [])

    def _reasoning(self, parts: Any) -> None:
        """Adds to the turn's reasoning, since a model may reason again between its text and its calls."""
        turn, parts = self._turn("assistant"), checks.member_items("input", "reasoning", parts, "parts")
        said = [checks.text("input", part.get("text") if isinstance(part, dict) else part) for part in parts]
        turn["reasoning"] = "\n".join(filter(None, [turn.get("reasoning"), *said]))

    def _call(self, item: Json, kind: str, **fields: Any) -> None:
        call = {"id": _call_id(item), "type": kind, kind: fields}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def _result(self, item: Json, content: list[Any]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": _call_id(item), "content": content})

    def _turn(self, role: str) -> Json:
        """The last message if it has this role, or else a new one. Templates expect one message for a turn's items."""
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]


def _call_id(item: Json) -> str:
    return checks.text("input", item.get("call_id") or item.get("id") or "")


def _parts(content: Any) -> list[Any]:
    if isinstance(content, str):
        return [content]
    return list(map(_part, checks.member_items("input", "content", content, "content parts, or a string")))


def _part(part: Any) -> Any:
    match part:
        case {"type": "input_image" | "computer_screenshot", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "input_file"} | {"file_id": str()}:
            return {"type": "file", "file": part}
    return part
