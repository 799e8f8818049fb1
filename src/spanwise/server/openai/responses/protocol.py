"""The request body of /v1/responses, and its translation to a chat completion body."""

from typing import Any, Literal

from pydantic import Field

from spanwise.core.errors import unsupported
from spanwise.server.http.bodies import validated
from spanwise.server.openai.output_items import as_chat
from spanwise.server.openai.protocol import OPENAI_HARMLESS, ChatBody, Fields, Items, Messages, TranslatedBody
from spanwise.server.openai.responses.input_items import STATELESS, InputItems
from spanwise.server.openai.responses.tools import ResponseTools
from spanwise.utils import checks

NEEDS_STORAGE = ("previous_response_id", "conversation", "prompt", "background", "context_management")


class TextOptions(Fields):
    format: dict[str, Any] | None = None
    """Constrains the output. Its `type` is "text", "json_object", or "json_schema" with a `schema`."""
    verbosity: str | None = None


class ReasoningOptions(Fields):
    harmless = frozenset({"summary", "generate_summary"})  # the reasoning comes back in full

    effort: str | None = None
    """As `reasoning_effort` in a chat completion."""


class Settings(Fields):
    """The fields that an item of the input can update."""

    text: TextOptions = TextOptions()
    """The form of the answer."""
    reasoning: ReasoningOptions = ReasoningOptions()
    """How much the model reasons."""


class ResponsesBody(TranslatedBody, Settings):
    refused = TranslatedBody.refused | {"enable_response_messages": False, "previous_input_messages": [], "image": None}
    # max_tool_calls counts only the calls of hosted tools.
    harmless = TranslatedBody.harmless | OPENAI_HARMLESS | {"stream_options", "max_tool_calls", "client_metadata"}

    input: str | Messages
    """A user's message, or the whole conversation as items: messages, tool calls and their outputs."""
    instructions: str | None = None
    """A system message, which comes first."""
    max_output_tokens: int | None = None
    """The most tokens to generate. The default is the rest of the context."""
    stop: str | Items[str] | None = None
    tools: Items[dict[str, Any]] = Field([])
    """The tools that the model may call, such as `{"type": "function", "name", "parameters", ...}`."""
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    """With "auto", a prompt that is too long loses its start instead of being refused."""
    metadata: dict[str, Any] = Field({})
    """Repeated in the response."""
    include: Items[str] = Field([])
    """With "message.output_text.logprobs", the text comes with its logprobs. Other values have no effect."""
    top_logprobs: int = Field(0, ge=0)
    """Returns the text's logprobs, each with this many of the likeliest alternatives."""
    previous_response_id: Any = Field(None, description="Refused: nothing is stored.")
    conversation: Any = Field(None, description="Refused: nothing is stored.")
    prompt: Any = Field(None, description="Refused: nothing is stored.")
    background: Any = Field(None, description="Refused: nothing is stored.")
    context_management: Any = Field(None, description="Refused: nothing is stored.")


def to_chat_body(body: ResponsesBody) -> tuple[ChatBody, ResponseTools]:
    for name in NEEDS_STORAGE:
        if getattr(body, name):
            raise unsupported(
                name, "this server stores nothing, so wait for the reply" if name == "background" else STATELESS
            )
    tools = ResponseTools(body.tools)
    items = InputItems(tools)
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if body.instructions:
        items.add({"role": "system", "content": body.instructions})
    for item in checks.items("input", given, "items, or a string"):
        items.add(item)
    if not items.messages:
        raise checks.refusal("input", "input is empty", "send a string, or at least one item")
    settings = validated(Settings, {"text": body.text, "reasoning": body.reasoning} | items.settings)
    chat = as_chat(
        body,
        thinks=None,
        format_field="text.format",
        shape=settings.text.format,
        messages=items.messages,
        max_tokens=checks.optional_integer("max_output_tokens", body.max_output_tokens, 0),
        stop=body.stop,
        logprobs=bool(body.top_logprobs) or "message.output_text.logprobs" in body.include,
        top_logprobs=body.top_logprobs,
        tools=tools.as_chat(),
        tool_choice=tools.choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=settings.reasoning.effort,
        verbosity=settings.text.verbosity,
        truncate_prompt_tokens=-1 if body.truncation == "auto" else None,
    )
    return chat, tools
