"""Adapts tools, tool calls and their results to what a chat template can render."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from spanwise.utils import checks

Message = dict[str, Any]
ID_LENGTH = 9  # Mistral's templates accept no other
INSTRUCTION = """\
These tools are available:
{tools}
To use one, write <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call>. If none helps, just answer.
"""


def shows_tools(template: str) -> bool:
    """Whether a template renders the `tools` variable."""
    return re.search(r"\btools\b", template) is not None


def for_template(messages: list[Any], tools: list[Any] | None, template: str) -> list[Message]:
    """Adapts messages to a template. Whatever it cannot render is written into their text, in Hermes' format."""
    fitted = [normalised(message) for message in messages]
    if "[TOOL_CALLS]" in template:
        fitted = [_with_short_ids(message) for message in fitted]
    if re.search(r"tool_calls\s*\|\s*length\s*[=!]=\s*1\b", template):  # Llama 3 takes one call a message
        fitted = [single for message in fitted for single in _one_call_each(message)]
    if "tool_calls" not in template:
        fitted = [_with_calls_as_text(message) for message in fitted]
        if not re.search("""['"]tool['"]""", template):
            fitted = _with_results_as_text(fitted)
    if tools and not shows_tools(template):
        listed = "\n".join(_json(tool.get("function", tool) if isinstance(tool, Mapping) else tool) for tool in tools)
        fitted[0]["content"] = [INSTRUCTION.format(tools=listed), *_parts(fitted[0])]
    return fitted


def normalised(message: Any) -> Message:
    """Validates a message, and returns a copy whose tool calls have their arguments decoded."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise checks.invalid("messages", 'dictionaries with a "role" and a "content"', message)
    fields = dict(message)
    if calls := fields.pop("tool_calls", None):  # templates take even an empty list as a turn of calls
        fields["tool_calls"] = [_decoded(call) for call in checks.items("messages", calls, "calls as tool_calls")]
    if fields.get("reasoning"):
        fields.setdefault("reasoning_content", fields["reasoning"])
    return fields


def _decoded(call: Any) -> Message:
    from pydantic_core import from_json  # slow to import

    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise checks.invalid("messages", 'given tool_calls that each have a "function" with a "name"', call)
    arguments = function.get("arguments") or {}
    try:
        decoded = from_json(checks.text("messages", arguments)) if isinstance(arguments, str) else arguments
    except ValueError:
        decoded = None
    if not isinstance(decoded, Mapping):
        raise checks.invalid("messages", "given tool_calls whose arguments are a JSON object", arguments)
    own = {"name": function["name"], "arguments": decoded}
    return {**call, "function": own} if "function" in call else {**call, **own}


def _with_short_ids(message: Message) -> Message:
    def shortened(fields: Message, key: str) -> Message:
        if key not in fields or re.fullmatch(f"[A-Za-z0-9]{{{ID_LENGTH}}}", str(fields[key])):
            return fields
        return fields | {key: hashlib.sha256(ascii(fields[key]).encode()).hexdigest()[:ID_LENGTH]}

    if "tool_calls" in message:
        return message | {"tool_calls": [shortened(call, "id") for call in message["tool_calls"]]}
    return shortened(message, "tool_call_id")


def _one_call_each(message: Message) -> list[Message]:
    return [
        message | {"tool_calls": [call]} | ({"content": ""} if at else {})
        for at, call in enumerate(message.get("tool_calls", ()))
    ] or [message]


def _with_calls_as_text(message: Message) -> Message:
    if not (calls := message.pop("tool_calls", None)):
        return message
    written = [f"<tool_call>{_json(call.get('function', call))}</tool_call>" for call in calls]
    return message | {"content": [*_parts(message), *written]}


def _with_results_as_text(messages: list[Message]) -> list[Message]:
    """Writes tool results into user messages. Neighbours are merged, as some templates insist that roles alternate."""
    spelled: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": ["<tool_response>", *_parts(message), "</tool_response>"]}
        if follows_result and message["role"] == "user":
            spelled[-1]["content"] += _parts(message)
        else:
            spelled.append(message)
        follows_result = is_result
    return spelled


def _parts(message: Message) -> list[Any]:
    content = message.get("content") or []
    return [content] if isinstance(content, str) else checks.items("messages", content, "content parts")


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise checks.invalid("tools", "described and called in JSON's types", value) from None
