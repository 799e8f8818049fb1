"""The request body of /v1/responses, and its translation to a chat completion body."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from spanwise.core.errors import unsupported
from spanwise.server.http.json_writer import Json
from spanwise.server.openai.output_items import as_chat
from spanwise.server.openai.protocol import ChatBody, Items, Messages, TranslatedBody
from spanwise.utils import checks

STATELESS = "this server stores nothing, so send the whole conversation in input"
NEEDS_STORAGE = ("previous_response_id", "conversation", "prompt", "background", "context_management")


class TextOptions(BaseModel):
    format: dict[str, Any] | None = None


class ReasoningOptions(BaseModel):
    effort: str | None = None


class ResponsesBody(TranslatedBody):
    input: str | Messages
    instructions: str | None = None
    max_output_tokens: int | None = None
    stop: str | Items[str] | None = None
    tools: Items[dict[str, Any]] = Field([])
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, Any] = Field({})
    include: Items[str] = Field([])
    top_logprobs: int = Field(0, description="Refused: use /v1/chat/completions.")
    previous_response_id: Any = Field(None, description="Refused: nothing is stored.")
    conversation: Any = Field(None, description="Refused: nothing is stored.")
    prompt: Any = Field(None, description="Refused: nothing is stored.")
    background: Any = Field(None, description="Refused: nothing is stored.")
    context_management: Any = Field(None, description="Refused: nothing is stored.")


def to_chat_body(body: ResponsesBody, max_model_len: int) -> ChatBody:
    for name in NEEDS_STORAGE:
        if getattr(body, name):
            raise unsupported(
                name, "this server stores nothing, so wait for the reply" if name == "background" else STATELESS
            )
    if body.top_logprobs or "message.output_text.logprobs" in body.include:
        raise unsupported("top_logprobs" if body.top_logprobs else "include", "ask /v1/chat/completions for logprobs")
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for item in checks.items("input", items, "items, or a string"):
        _add(messages, item)
    if not messages:
        raise checks.invalid("input", "a string or at least one item", [])
    return as_chat(
        body,
        thinks=None,
        format_field="text.format",
        shape=body.text.format,
        messages=messages,
        max_tokens=checks.optional_integer("max_output_tokens", body.max_output_tokens, 0, max_model_len),
        stop=body.stop,
        tools=[_tool("tools", tool) for tool in body.tools],
        tool_choice=_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
        truncate_prompt_tokens=-1 if body.truncation == "auto" else None,
    )


def _add(messages: list[Json], item: Any) -> None:
    """Translates one input item, and appends it to the chat messages."""
    match item:
        case {"type": "function_call", "call_id": str(id), "name": str(name), "arguments": str(arguments)}:
            call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            _turn_of(messages, "assistant").setdefault("tool_calls", []).append(call)
        case {"type": "function_call_output", "call_id": str(id), "output": output}:
            messages.append({"role": "tool", "tool_call_id": id, "content": _parts(output)})
        case {"type": "reasoning"}:
            texts = checks.items("input", item.get("content") or item.get("summary") or [], "parts in reasoning")
            said = (checks.text("input", part.get("text") if isinstance(part, dict) else part) for part in texts)
            _turn_of(messages, "assistant")["reasoning"] = "\n".join(said)
        case {"role": "assistant", "content": content}:
            _turn_of(messages, "assistant")["content"] += _parts(content)
        case {"role": "system" | "developer", "content": content}:
            _turn_of(messages, "system")["content"] += _parts(content)
        case {"role": "user", "content": content}:
            messages.append({"role": "user", "content": _parts(content)})
        case {"type": "item_reference"}:
            raise unsupported("item_reference", STATELESS)
        case _:
            raise checks.invalid("input", "made of messages, reasoning, function calls and their outputs", item)


def _turn_of(messages: list[Json], role: str) -> Json:
    """The last message if it has this role, or else a new one. Templates expect consecutive items as one message."""
    if not messages or messages[-1]["role"] != role:
        messages.append({"role": role, "content": []})
    messages[-1]["content"] = _parts(messages[-1]["content"])
    return messages[-1]


def _parts(content: Any) -> list[Any]:
    return [content] if isinstance(content, str) else list(map(_part, checks.items("input", content, "content parts")))


def _part(part: Any) -> Any:
    match part:
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "input_file"} | {"file_id": str()}:
            raise unsupported("input_file" if "input_file" in part.values() else "file_id", "send text or an image_url")
    return part


def _tool(field: str, tool: Any) -> Json:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        raise checks.invalid(field, 'of type "function", as this server runs no tools itself', tool)
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type" and v is not None}}


def _choice(choice: str | Json) -> str | Json:
    match choice:
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": [_tool("tool_choice", tool) for tool in tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice if isinstance(choice, str) else _tool("tool_choice", choice)
