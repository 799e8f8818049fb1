"""The request bodies of /v1/messages, and their translation to a chat completion body."""

from typing import Any, Literal

from pydantic import Field, SkipValidation

from spanwise.core.errors import unsupported
from spanwise.replies.tool_set import skip_hosted
from spanwise.server import client_tools
from spanwise.server.anthropic.blocks import blocks_of, system_messages, turn_messages
from spanwise.server.http.json_writer import Json
from spanwise.server.openai.output_items import as_chat
from spanwise.server.openai.protocol import ChatBody, Fields, Items, Messages, TranslatedBody
from spanwise.utils import checks

BUILT_IN = {
    "bash": client_tools.BASH,
    "text_editor": client_tools.TEXT_EDITOR,
    "memory": client_tools.MEMORY,
    "computer": client_tools.COMPUTER,
}
"""The tools that Anthropic defines and the client runs, by their type without its date."""


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    """The model may call a tool, must call any tool, must call the one in `name`, or may call none."""
    name: str | None = None
    """The tool to call, if `type` is "tool"."""
    disable_parallel_tool_use: bool | None = None
    """Allows at most one call in a reply."""


class ThinkingOptions(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    """ "disabled" turns the chat template's thinking off, and any other value turns it on."""
    budget_tokens: int | None = Field(default=None, ge=0)
    """The most tokens of thinking."""
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None
    """ "omitted" leaves the thinking out of the response."""


class OutputConfig(Fields):
    effort: str | None = None
    """As `reasoning_effort` in a chat completion."""
    format: dict[str, Any] | None = None
    """Constrains the output: `{"type": "json_schema", "schema": ...}`."""


class CountTokensBody(TranslatedBody):
    refused = TranslatedBody.refused | dict.fromkeys(("compaction", "resumption", "thread"))
    harmless = TranslatedBody.harmless | {"metadata", "cache_control", "service_tier", "speed", "inference_geo"}

    messages: Messages
    """The conversation. If the last message is the assistant's, the model continues it."""
    system: SkipValidation[str | list[dict[str, Any]] | None] = None
    """The system prompt, as a string or as text blocks."""
    tools: Items[dict[str, Any]] = Field([])
    """The tools that the model may call, each with a `name`, a `description` and an `input_schema`."""
    tool_choice: ToolChoice = ToolChoice()
    """Whether the model must call a tool."""
    thinking: ThinkingOptions = ThinkingOptions()
    """Whether the model thinks first, and for how long."""
    output_config: OutputConfig = OutputConfig()
    """The effort and the form of the answer."""
    output_format: dict[str, Any] | None = Field(None, description="Deprecated alias of output_config.format.")
    container: Any = Field(None, description="Refused: nothing is stored.")
    mcp_servers: Any = Field(None, description="Refused: the server runs no tools.")


class MessagesBody(CountTokensBody):
    max_tokens: int
    """The most tokens to generate."""
    stop_sequences: Items[str] | None = None
    """The output ends before the first of these strings."""


def to_chat_body(body: CountTokensBody, **fields: object) -> ChatBody:
    for name in ("container", "mcp_servers"):
        if getattr(body, name):
            raise unsupported(name, "this server stores nothing and runs no tools, so run them in the client")
    turns = _turns(body.messages)
    messages = system_messages(body.system) + [message for turn in turns for message in turn_messages(*turn)]
    choice, shape = body.tool_choice, body.output_config.format or body.output_format
    named = {"type": "function", "function": {"name": choice.name}}
    return as_chat(
        body,
        thinks=body.thinking.type and body.thinking.type != "disabled",
        format_field="output_config.format" if body.output_config.format else "output_format",
        shape=shape and {"strict": True} | shape,
        messages=messages,
        continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
        tools=_tools(body.tools, [block for _, blocks in turns for block in blocks]),
        tool_choice={"any": "required", "tool": named}.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=body.output_config.effort,
        include_reasoning=body.include_reasoning and body.thinking.display != "omitted",
        thinking_token_budget=body.thinking.budget_tokens or body.thinking_token_budget,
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
                turns[-1][1].extend(blocks_of("messages", content))
            case _:
                raise checks.refusal(
                    "messages",
                    f"messages holds {checks.shown(message)}, which is not a message",
                    'give each a "role" of user or assistant, and a "content"',
                )
    if not turns:
        raise checks.refusal("messages", "messages is empty", "send at least one")
    return turns


def _tools(tools: list[Json], blocks: list[Any]) -> list[Json]:
    """The request's tools as functions, with those that its blocks add, and without those that they remove."""
    added, removed = dict[str, Json](), set[str]()
    for block in blocks:
        match block:
            case {"type": "tool_addition", "tool": {"definition": {"name": str(name)} as tool}}:
                added[name] = tool
                removed.discard(name)
            case {"type": "tool_addition", "tool": {"name": str(name)}}:
                removed.discard(name)
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                removed.add(name)
    current = [tool for tool in tools if str(tool.get("name")) not in added] + list(added.values())
    return list(filter(None, (_function(tool) for tool in current if str(tool.get("name")) not in removed)))


def _function(tool: Json) -> Json | None:
    if (kind := tool.get("type") or "custom") == "custom":
        names = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
        return {"type": "function", "function": {new: tool[old] for old, new in names.items() if old in tool}}
    if definition := BUILT_IN.get(family := str(kind).rpartition("_")[0]):
        return client_tools.as_function(tool.get("name", family), definition, tool)
    skip_hosted(kind)
    return None
