"""The way from a conversation to its request, and the form in which to read the answer. Three APIs share it."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.engine.generation_request import GenerationRequest
from spanwise.prompts.chat.conversation import Conversation
from spanwise.prompts.chat.tool_messages import normalised, shows_tools
from spanwise.replies import grammars
from spanwise.replies.formats import FORMATS, CallFormat, Reader, format_of, read_named, read_required
from spanwise.replies.parser import END_THINK, THINK, AnswerForm, Thinking
from spanwise.server.openai.constraints import Constraint, constraint_of, format_field_of, naming
from spanwise.server.openai.schemas import ChatBody
from spanwise.server.openai.tools import Offer, offer_of
from spanwise.server.service import Service
from spanwise.structured_outputs import checked_structure
from spanwise.utils import checks


class Turn(NamedTuple):
    request: GenerationRequest
    form: AnswerForm


class StepPlan(NamedTuple):
    conversation: Conversation
    form: AnswerForm
    constraint: Constraint | None
    markers: tuple[str, ...]
    """What the parser must see, even where the tokenizer counts it as a special token."""


def take_turn(service: Service, reply_id: str, body: ChatBody) -> Turn:
    if body.prompt_embeds is not None:
        raise unsupported("prompt_embeds", 'send them in a message, as {"type": "prompt_embeds", "data": ...}')
    if body.top_logprobs and not body.logprobs:
        raise InvalidInputError("top_logprobs needs logprobs to be true.", "top_logprobs")
    service.input_processor.top_count("top_logprobs", checks.integer("top_logprobs", body.top_logprobs, -1))
    checks.optional_integer("max_completion_tokens", body.max_completion_tokens, 0, service.parser.max_model_len)
    conversation, form, constraint, markers = plan_turn(service, body)
    (request,) = service.generation_requests(
        reply_id,
        [{"prompt": conversation}],
        body,
        constraint,
        markers,
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
    )
    return Turn(request, form)


def plan_turn(service: Service, body: ChatBody) -> StepPlan:
    tokenizer = service.parser.require_tokenizer("messages")
    offer, constraint, conversation = offer_of(body), constraint_of(body), service.conversation(body.messages, body)
    conversation.checked_length(tokenizer)  # before a grammar is written from its tools
    template = conversation.template(tokenizer)
    form, markers = AnswerForm(shows_reasoning=body.include_reasoning), tuple[str, ...]()
    if offer is None:
        conversation = conversation if shows_tools(template) else replace(conversation, tools=None)
    else:
        read: Reader
        if offer.choice == "auto":
            call_format = _call_format(service, template)
            conversation = replace(conversation, spells_tools=call_format is None)
            call_format = call_format or FORMATS["hermes"]
            read, markers = call_format.read, call_format.markers
            constraint = grammars.optional_calls(offer, call_format, constraint, tokenizer)
        else:
            read, constraint = _forced(service, offer, constraint, format_field_of(body))
        form = replace(form, read=read, tools=offer.schemas.keys(), parallel=offer.parallel)

    thinking, is_expected = _thinking(service, conversation, template)
    if constraint is not None and "after" not in constraint.options:
        if thinking == "possible":  # a grammar waits for reasoning to end, so it must know whether there will be any
            thinking = "begun" if is_expected else "never"
            conversation = replace(conversation, answer_opening=f"{THINK}\n" if is_expected else "")
        if thinking == "begun":
            constraint = constraint._replace(options=constraint.options | {"after": END_THINK})
    markers += () if thinking == "never" else (THINK, END_THINK)
    return StepPlan(conversation, replace(form, thinking=thinking), constraint, markers)


def _call_format(service: Service, template: str) -> CallFormat | None:
    args = service.args
    if not args.enable_auto_tool_choice:
        message = 'tool_choice "auto" is turned off on this server: send "none", "required" or a function.'
        raise InvalidInputError(message, "tool_choice")
    if args.tool_call_parser:
        return FORMATS[args.tool_call_parser]
    return format_of(template) if shows_tools(template) else None


def _forced(
    service: Service, offer: Offer, constraint: Constraint | None, format_field: str
) -> tuple[Reader, Constraint]:
    if constraint is not None:
        if constraint.field != format_field:
            message = f"{constraint.field} cannot shape a call that tool_choice forces: use the tool's parameters."
            raise InvalidInputError(message, constraint.field)
        with naming(constraint):  # it shapes only content, of which there will be none, but a bad one is refused
            service.input_processor.grammars().compile(checked_structure("structured_outputs", constraint.options))
    if offer.choice == "required":
        return read_required, grammars.required_calls(offer)
    (name,) = offer.schemas
    return partial(read_named, name), grammars.named_call(offer, name)


def _thinking(service: Service, conversation: Conversation, template: str) -> tuple[Thinking, bool]:
    """Where the prompt leaves the reasoning, and whether the model is one that begins some by itself."""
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
    pictures, tokenizer = service.parser.pictures, service.parser.require_tokenizer("messages")
    last = conversation.render(tokenizer, pictures.placeholder if pictures else None)[0][-1]
    return last if isinstance(last, str) else ""
