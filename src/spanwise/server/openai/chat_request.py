"""Builds the engine request for a chat, and chooses the parsers for its reply. All three chat APIs use this."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.engine.generation_request import GenerationRequest
from spanwise.prompts.chat.conversation import Conversation
from spanwise.prompts.chat.tool_messages import normalised, shows_tools
from spanwise.replies import grammars
from spanwise.replies.constraints import Constraint, ToolSet
from spanwise.replies.parser import ReplyFormat
from spanwise.replies.reasoning_parser import END_THINK, THINK, ReasoningParser, Thinking
from spanwise.replies.tool_parsers import (
    TOOL_PARSERS,
    ParseFunction,
    ToolParser,
    detect_tool_parser,
    parse_named_call,
    parse_required_calls,
)
from spanwise.server.openai.protocol import ChatBody
from spanwise.server.openai.request_builder import conversation_of, generation_requests
from spanwise.server.openai.response_format import blaming, constraint_of, format_field_of
from spanwise.server.openai.tool_choice import tool_set_of
from spanwise.server.service import Service
from spanwise.structured_outputs import checked_structure
from spanwise.utils import checks


class ChatPlan(NamedTuple):
    """A chat's prompt, the format of its reply, and the grammar that constrains that reply, if any."""

    conversation: Conversation
    form: ReplyFormat
    constraint: Constraint | None
    markers: tuple[str, ...]
    """The strings that the reply parser must see, even if the tokenizer treats them as special tokens."""


def build_chat_request(service: Service, response_id: str, body: ChatBody) -> tuple[GenerationRequest, ReplyFormat]:
    if body.prompt_embeds is not None:
        raise unsupported("prompt_embeds", 'send them in a message, as {"type": "prompt_embeds", "data": ...}')
    if body.top_logprobs and not body.logprobs:
        raise InvalidInputError("top_logprobs needs logprobs to be true.", "top_logprobs")
    service.input_processor.top_count("top_logprobs", checks.integer("top_logprobs", body.top_logprobs, -1))
    checks.optional_integer("max_completion_tokens", body.max_completion_tokens, 0, service.parser.max_model_len)
    conversation, form, constraint, markers = plan_chat(service, body)
    (request,) = generation_requests(
        service,
        response_id,
        [{"prompt": conversation}],
        body,
        constraint,
        markers,
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
    )
    return request, form


def plan_chat(service: Service, body: ChatBody) -> ChatPlan:
    """Works out how tools, reasoning and structured output combine for one body."""
    tokenizer = service.parser.require_tokenizer("messages")
    tool_set, constraint, conversation = (
        tool_set_of(body),
        constraint_of(body),
        conversation_of(service, body.messages, body),
    )
    conversation.checked_length(tokenizer)  # before a grammar is written from its tools
    template = conversation.template(tokenizer)
    form, markers = ReplyFormat(), tuple[str, ...]()
    if tool_set is None:
        conversation = conversation if shows_tools(template) else replace(conversation, tools=None)
    else:
        parse: ParseFunction
        if tool_set.choice == "auto":
            tool_parser = _tool_parser(service, template)
            conversation = replace(conversation, tools_as_text=tool_parser is None)
            tool_parser = tool_parser or TOOL_PARSERS["hermes"]
            parse, markers = tool_parser.parse, tool_parser.markers
            constraint = grammars.optional_calls(tool_set, tool_parser, constraint, tokenizer)
        else:
            parse, constraint = _forced(service, tool_set, constraint, format_field_of(body))
        form = replace(form, parse=parse, tools=tool_set.schemas.keys(), parallel=tool_set.parallel)

    thinking, is_expected = _thinking(service, conversation, template)
    if constraint is not None and "after" not in constraint.options:
        if thinking == "possible":  # a grammar starts after the reasoning, so settle now whether there will be any
            thinking = "begun" if is_expected else "never"
            conversation = replace(conversation, reply_prefix=f"{THINK}\n" if is_expected else "")
        if thinking == "begun":
            constraint = constraint._replace(options=constraint.options | {"after": END_THINK})
    markers += () if thinking == "never" else (THINK, END_THINK)
    form = replace(form, reasoning_parser=ReasoningParser(thinking, body.include_reasoning))
    return ChatPlan(conversation, form, constraint, markers)


def _tool_parser(service: Service, template: str) -> ToolParser | None:
    """The parser for `tool_choice="auto"`, or None if the template has no known format for tool calls."""
    args = service.args
    if not args.enable_auto_tool_choice:
        message = 'tool_choice "auto" is turned off on this server: send "none", "required" or a function.'
        raise InvalidInputError(message, "tool_choice")
    if args.tool_call_parser:
        return TOOL_PARSERS[args.tool_call_parser]
    return detect_tool_parser(template) if shows_tools(template) else None


def _forced(
    service: Service, tool_set: ToolSet, constraint: Constraint | None, format_field: str
) -> tuple[ParseFunction, Constraint]:
    """The parser and the grammar for a `tool_choice` that is "required" or names a function."""
    if constraint is not None:
        if constraint.field != format_field:
            message = f"{constraint.field} cannot constrain a forced tool call: use the tool's parameters."
            raise InvalidInputError(message, constraint.field)
        with blaming(constraint):  # it would constrain only content, and there is none, but a bad one is refused
            service.input_processor.grammars().compile(checked_structure("structured_outputs", constraint.options))
    if tool_set.choice == "required":
        return parse_required_calls, grammars.required_calls(tool_set)
    (name,) = tool_set.schemas
    return partial(parse_named_call, name), grammars.named_call(tool_set, name)


def _thinking(service: Service, conversation: Conversation, template: str) -> tuple[Thinking, bool]:
    """Returns the state in which the prompt leaves the reasoning, and whether the model will open `<think>` itself."""
    chosen = service.args.reasoning_parser
    if chosen == "none":
        return "never", False
    if conversation.continue_final_message:
        said = checks.items("messages", conversation.messages, "messages")[-1:]
        is_open = any(THINK in str(normalised(last).get("content")).rpartition(END_THINK)[2] for last in said)
        return "begun" if is_open else "never", False
    if not chosen and THINK not in template:
        return "possible", False
    ending = _final_text(service, conversation).rstrip()
    if ending.endswith(THINK):
        return "begun", True
    is_off = ending.endswith(END_THINK) or conversation.variables.get("enable_thinking") is False
    return "possible", not is_off and bool(chosen or "enable_thinking" in template)


def _final_text(service: Service, conversation: Conversation) -> str:
    image_processor, tokenizer = service.parser.image_processor, service.parser.require_tokenizer("messages")
    last = conversation.render(tokenizer, image_processor.placeholder if image_processor else None)[0][-1]
    return last if isinstance(last, str) else ""
