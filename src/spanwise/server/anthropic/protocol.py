"""The request bodies of /v1/messages, and their translation to a chat completion body."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field, SkipValidation

from spanwise.core.errors import unsupported
from spanwise.server.http.json_writer import Json
from spanwise.server.openai.output_items import as_chat
from spanwise.server.openai.protocol import ChatBody, Items, Messages, TranslatedBody
from spanwise.utils import checks


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputConfig(BaseModel):
    effort: str | None = None
    format: dict[str, Any] | None = None


class CountTokensBody(TranslatedBody):
    messages: Messages
    system: SkipValidation[str | list[dict[str, Any]] | None] = None
    tools: Items[dict[str, Any]] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingOptions = ThinkingOptions()
    output_config: OutputConfig = OutputConfig()
    output_format: dict[str, Any] | None = Field(None, description="Deprecated alias of output_config.format.")
    container: Any = Field(None, description="Refused: nothing is stored.")
    mcp_servers: Any = Field(None, description="Refused: the server runs no tools.")


class MessagesBody(CountTokensBody):
    max_tokens: int
    stop_sequences: Items[str] | None = None


def to_chat_body(body: CountTokensBody, **fields: object) -> ChatBody:
    for name in ("container", "mcp_servers"):
        if getattr(body, name):
            raise unsupported(name, "this server stores nothing and runs no tools, so run them in the client")
    messages: list[Json] = [{"role": "system", "content": _parts("system", body.system)}] if body.system else []
    for role, blocks in _turns(body.messages):
        messages += _messages(role, blocks)
    choice = body.tool_choice
    named = {"type": "function", "function": {"name": choice.name}}
    return as_chat(
        body,
        thinks=body.thinking.type and body.thinking.type != "disabled",
        format_field="output_config.format" if body.output_config.format else "output_format",
        shape=body.output_config.format or body.output_format,
        messages=messages,
        continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
        tools=list(map(_tool, body.tools)),
        tool_choice={"any": "required", "tool": named}.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=body.output_config.effort,
        include_reasoning=body.thinking.display != "omitted",
        **fields,
    )


def _turns(messages: Any) -> list[tuple[str, list[Any]]]:
    """Groups the content blocks by role, merging consecutive messages from the same role."""
    turns: list[tuple[str, list[Any]]] = []
    for message in checks.items("messages", messages, "messages"):
        match message:
            case {"role": "user" | "assistant" | "system" as role, "content": content}:
                if not turns or turns[-1][0] != role:
                    turns.append((role, []))
                turns[-1][1].extend(_blocks("messages", content))
            case _:
                raise checks.invalid("messages", 'given a "role" of user or assistant, and a "content"', message)
    if not turns:
        raise checks.invalid("messages", "at least one message", [])
    return turns


def _messages(role: str, blocks: list[Any]) -> Iterator[Json]:
    """Translates one turn's content blocks to chat messages. Each tool result becomes a message of its own."""
    message: Json = {"role": role, "content": []}
    has_results = False
    for block in blocks:
        match block:
            case {"type": "tool_result", "tool_use_id": str(id)}:
                failure, has_results = ["Error:"] if block.get("is_error") else [], True
                result = _parts("messages", block.get("content") or "")
                yield {"role": "tool", "tool_call_id": id, "content": failure + result}
            case {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(arguments)}:
                call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                message.setdefault("tool_calls", []).append(call)
            case {"type": "thinking", "thinking": str(text)}:
                message["reasoning"] = message.get("reasoning", "") + text
            case {"type": "redacted_thinking"}:
                pass  # only the model that wrote it can read it
            case _:
                message["content"].append(_part("messages", block))
    if message["content"] or not has_results:
        yield message


def _blocks(field: str, content: Any) -> list[Any]:
    return [content] if isinstance(content, str) else checks.items(field, content, "blocks, or a string, as content")


def _parts(field: str, content: Any) -> list[Any]:
    return [_part(field, block) for block in _blocks(field, content)]


def _part(field: str, block: Any) -> Any:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"source": {"type": "file"}}:
            raise unsupported("file_id", "this server stores nothing, so send the content itself")
        case {"type": "prompt_embeds"}:
            return block
    shown = block.get("type") if isinstance(block, dict) else block
    raise checks.invalid(field, "made of whole text, image, thinking, tool_use and tool_result blocks", shown)


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise checks.invalid("tools", "the client's own, as this server runs no tools itself", tool["type"])
    names = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
    return {"type": "function", "function": {new: tool[old] for old, new in names.items() if old in tool}}
