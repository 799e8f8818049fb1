"""Builds the engine request for a chat, and the format of its reply. All three chat APIs use this."""

from dataclasses import replace

from spanwise.core.errors import InvalidInputError, unsupported
from spanwise.engine.generation_request import GenerationRequest
from spanwise.replies.constraints import Constraint
from spanwise.replies.parser import ReplyFormat
from spanwise.replies.planner import ChatPlan
from spanwise.replies.tool_set import read_tools, skip_hosted
from spanwise.server.openai.protocol import ChatBody
from spanwise.server.openai.request_builder import conversation_of, generation_requests
from spanwise.server.openai.response_format import blaming, constraint_of, format_field_of
from spanwise.server.service import Service
from spanwise.structured_outputs import checked_structure
from spanwise.utils import checks


def build_chat_request(service: Service, response_id: str, body: ChatBody) -> tuple[GenerationRequest, ReplyFormat]:
    if body.prompt_embeds is not None:
        raise unsupported("prompt_embeds", 'send them in a message, as {"type": "prompt_embeds", "data": ...}')
    if body.top_logprobs and not body.logprobs:
        raise checks.refusal("top_logprobs", "top_logprobs needs logprobs to be true", "set that, or leave it out")
    service.input_processor.top_count("top_logprobs", checks.integer("top_logprobs", body.top_logprobs, -1))
    checks.optional_integer("max_completion_tokens", body.max_completion_tokens, 0)
    plan = plan_chat(service, body)
    (request,) = generation_requests(
        service,
        response_id,
        [{"prompt": plan.prompt}],
        body,
        plan.constraint,
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
        **plan.sampling_fields(service.parser.require_tokenizer("messages")),
    )
    streams_calls = plan.form.streams_calls or body.stream
    return request, replace(plan.form, streams_calls=streams_calls, include_reasoning=body.include_reasoning)


def plan_chat(service: Service, body: ChatBody) -> ChatPlan:
    shown, tools = read_tools(body.tools or [], body.tool_choice, body.parallel_tool_calls)
    answer = constraint_of(body)
    if body.web_search_options is not None:
        skip_hosted("web_search")
    if tools.choice == "auto" and not service.args.enable_auto_tool_choice:
        message = 'tool_choice "auto" is turned off on this server: send "none", "required" or a function.'
        raise InvalidInputError(message, "tool_choice")
    if tools.is_forced and answer is not None and answer.field == format_field_of(body):
        _check_unused(service, answer)
        answer = None
    if body.tool_choice == "none" and service.args.exclude_tools_when_tool_choice_none:
        shown = []
    conversation = replace(conversation_of(service, body.messages, body), tools=shown or None)
    return service.chat_planner.plan(conversation, tools, answer, body.thinking_token_budget)


def _check_unused(service: Service, answer: Constraint) -> None:
    """A response format applies to content, and a forced call has none. A bad one is still refused."""
    with blaming(answer):
        service.input_processor.grammars().compile(checked_structure("structured_outputs", answer.options))
