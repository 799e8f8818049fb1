"""Turns the fields of an HTTP body into sampling parameters, conversations and engine requests."""

import math
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.engine.generation_request import GenerationRequest
from spanwise.prompts.chat.conversation import Conversation
from spanwise.prompts.media.wire import decode_tensor
from spanwise.replies.constraints import Constraint
from spanwise.sampling_params import RequestOutputKind, SamplingParams, list_sizes
from spanwise.server.http import limits
from spanwise.server.openai.protocol import (
    GenerationBody,
    SamplingFields,
    SteeringFields,
    TemplateFields,
    TokenizationFields,
)
from spanwise.server.openai.response_format import blaming
from spanwise.server.openai.response_size import generation_size
from spanwise.server.service import Service
from spanwise.steering import Steering
from spanwise.utils import checks, preparation


def tokenization_kwargs(body: TokenizationFields) -> dict[str, Any]:
    return {name: getattr(body, name) for name in TokenizationFields.model_fields}


def check_stops(service: Service, field: str, stops: str | list[str] | None) -> None:
    if isinstance(stops, list) and len(stops) > (most := service.args.max_stop_strings):
        raise InvalidInputError(f"{field} holds over {most} strings: send fewer, or raise --max-stop-strings.", field)


def check_template_allowed(service: Service, chat_template: str | None) -> None:
    if chat_template is not None and not service.args.trust_request_chat_template:
        message = "This server takes no chat_template: leave it out, or restart with --trust-request-chat-template."
        raise InvalidInputError(message, "chat_template")


def conversation_of(
    service: Service, messages: Any, body: TemplateFields, add_generation_prompt: bool = True
) -> Conversation:
    """Builds a body's chat prompt. `add_generation_prompt` is the route's default for that field."""
    check_template_allowed(service, body.chat_template)
    variables: dict[str, Any] = {name: value for name in ("documents", "verbosity") if (value := getattr(body, name))}
    if effort := service.args.reasoning_effort_map.get(body.reasoning_effort or "", body.reasoning_effort):
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    by_default = add_generation_prompt and not body.continue_final_message
    return Conversation(
        messages,
        body.chat_template,
        by_default if body.add_generation_prompt is None else body.add_generation_prompt,
        body.continue_final_message,
        body.tools or None,
        service.args.default_chat_template_kwargs | variables | (body.chat_template_kwargs or {}),
    )


def steering_of(service: Service, edits: list[SteeringFields] | None) -> list[Steering] | None:
    if not edits:
        return None
    if not service.parser.takes_embeddings:  # an edit of the first layer's input is as good as an embedding
        raise checks.refusal(
            "steering",
            "steering is turned off on this server",
            "leave it out, or restart without --no-enable-prompt-embeds",
        )
    fields: list[dict[str, Any]] = [vars(edit) | {"vector": decode_tensor("steering", edit.vector)} for edit in edits]
    return [Steering(**own) for own in fields]


def generation_requests(
    service: Service,
    response_id: str,
    prompts: list[dict[str, Any]],
    body: GenerationBody,
    constraint: Constraint | None,
    **fields: Any,
) -> list[GenerationRequest]:
    """Builds one engine request for each prompt, and claims the memory for their results.

    `fields` are the sampling parameters that each route derives in its own way.
    """
    if body.stream_options and not body.stream:
        raise checks.refusal("stream_options", "stream_options needs stream to be true", "set that, or leave it out")
    check_stops(service, "stop", body.stop)
    given = {name: getattr(body, name) for name in SamplingFields.model_fields} | fields
    given["stop"] = body.stop or None  # clients send "" for none
    given["logit_bias"] = {key: _clamped(bias) for key, bias in (body.logit_bias or {}).items()} or None
    given["structured_outputs"] = constraint and constraint.options
    given["steering"], given["negative_prompt"] = steering_of(service, body.steering), _negative_prompt(service, body)
    given["extra_args"] = body.vllm_xargs
    given.setdefault("output_kind", RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY)
    defaults: dict[str, Any] = {"max_tokens": None, **service.input_processor.defaults}
    if body.use_beam_search:  # the checkpoint's defaults are for sampling
        defaults |= {"temperature": 0, "top_p": 1, "top_k": 0, "min_p": 0}
        if body.best_of is None:  # as `LLM.beam_search`, but with no max_tokens it must not fill the context
            defaults |= {"length_norm": "output", "early_stopping": given["max_tokens"] is not None and "never"}
    with blaming(constraint):
        params = SamplingParams(**defaults | {name: value for name, value in given.items() if value is not None})
    _check_counts(params, body, len(prompts))

    requests, adapter = [], service.adapters.find(body.model)
    for index, prompt in enumerate(prompts):
        params.logits_processors = preparation.once(
            lambda: [service.processors.build(call, service.parser.tokenizer) for call in body.logits_processors]
        )
        name, salted = service.request_id(response_id, index), prompt | {"cache_salt": body.cache_salt}
        with blaming(constraint):
            options = body.priority, tokenization_kwargs(body), adapter
            requests.append(service.input_processor.request(name, salted, params, *options, packs_logprobs=True))
    generation_size(requests, body, service.input_processor.shape, service.llm.max_num_seqs).claim(service.budget.size)
    return requests


def check_request_set(service: Service, requests: list[GenerationRequest], body: GenerationBody) -> None:
    """Applies the limits on a whole response to requests that were built, and claimed for, one at a time."""
    _check_counts(requests[0].params, body, len(requests))
    generation_size(requests, body, service.input_processor.shape, service.llm.max_num_seqs).check(service.budget.size)


def _negative_prompt(service: Service, body: GenerationBody) -> Any:
    """Reads `negative_prompt`, in only the forms that the routes take: the library's others may name files."""
    given = body.negative_prompt
    if Conversation.are_messages(given):
        return conversation_of(service, given, body if isinstance(body, TemplateFields) else TemplateFields())
    if isinstance(given, dict) and given.keys() == {"prompt_embeds"}:
        return {"prompt_embeds": decode_tensor("negative_prompt", given["prompt_embeds"])}
    if isinstance(given, list):
        return checks.token_ids("negative_prompt", given)
    if not isinstance(given, str | None):
        raise checks.invalid("negative_prompt", 'a string, token ids, messages or {"prompt_embeds": ...}', given)
    return given


def _check_counts(params: SamplingParams, body: GenerationBody, prompts: int) -> None:
    if prompts * params.width > limits.MAX_CHOICES:
        field = "best_of" if body.best_of else "n"
        raise checks.refusal(
            field,
            f"{field} asks for {prompts * params.width} outputs in all, and the limit is {limits.MAX_CHOICES}",
            "lower it, or send fewer prompts",
        )
    for name, size in list_sizes(params).items():
        if size * prompts > limits.MAX_LISTED_OVER_PROMPTS:
            raise InvalidInputError(
                f"{name} is too long for {prompts} prompts: shorten it, or send fewer prompts.", name
            )


def _clamped(bias: float) -> float:
    return bias if math.isnan(bias) else max(-100.0, min(100.0, bias))
