"""What the routes share: the engine, the operator's settings, and the way from a body to requests."""

import copy
import itertools
import math
import time
import uuid
from collections.abc import Collection
from typing import Any, TypeVar

from starlette.requests import Request as HttpRequest

from spanwise.core import checks
from spanwise.core.errors import InvalidInputError
from spanwise.core.sampling_params import RequestOutputKind, SamplingParams
from spanwise.core.server_args import ServerArgs
from spanwise.engine.async_llm import AsyncLLM
from spanwise.engine.generation import GenerationRequest
from spanwise.engine.request_logger import RequestLogger
from spanwise.prompts.chat import Conversation
from spanwise.server import limits
from spanwise.server.adapters import ServedAdapters
from spanwise.server.bodies import BodyReader
from spanwise.server.constraints import Constraint, naming
from spanwise.server.errors import ApiError
from spanwise.server.metrics import Metrics
from spanwise.server.processors import ProcessorRegistry
from spanwise.server.schemas import Body, GenerationBody, ReadingFields, SamplingFields, TemplateFields

B = TypeVar("B", bound=Body)


class Service:
    def __init__(self, llm: AsyncLLM, args: ServerArgs, processors: ProcessorRegistry) -> None:
        self.llm, self.args, self.background = llm, args, llm._background
        engine = self.background.engine
        self.intake, self.parser = engine.intake, engine.intake.parser
        self.names = args.served_model_name or [self.parser.model]
        self.adapters = ServedAdapters(self.intake.adapters, self.names, args.lora_modules)
        self.metrics = engine.observer = Metrics(engine, self.names[0])
        self.output_logger = RequestLogger(args.max_log_len) if args.enable_log_outputs else None
        self.created = int(time.time())
        self.open_requests = 0
        self._processors, self._bodies = processors, BodyReader(args.max_body_bytes)
        self._serials = itertools.count()

    async def read(self, request: HttpRequest, schema: type[B]) -> B:
        body = await self._bodies.read(request, schema)
        self.adapters.find(body.model)
        return body

    def check_room(self) -> None:
        if not self.llm.is_running:
            raise ApiError(503, self.background.stop_cause or "The engine was shut down.")
        if self.open_requests >= self.args.max_queued_requests:
            raise ApiError(503, f"The queue is full, with {self.open_requests} prompts open: retry shortly.")

    def check_stops(self, field: str, stops: str | list[str] | None) -> None:
        if isinstance(stops, list) and len(stops) > (most := self.args.max_stop_strings):
            raise InvalidInputError(
                f"{field} holds over {most} strings: send fewer, or raise --max-stop-strings.", field
            )

    def conversation(self, messages: Any, body: TemplateFields, add_generation_prompt: bool = True) -> Conversation:
        if body.chat_template is not None and not self.args.trust_request_chat_template:
            message = "chat_template in a request needs a server started with --trust-request-chat-template."
            raise InvalidInputError(message, "chat_template")
        variables: dict[str, Any] = {"documents": body.documents} if body.documents else {}
        if effort := body.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        by_default = add_generation_prompt and not body.continue_final_message
        return Conversation(
            messages,
            body.chat_template,
            by_default if body.add_generation_prompt is None else body.add_generation_prompt,
            body.continue_final_message,
            body.tools or None,
            self.args.default_chat_template_kwargs | variables | (body.chat_template_kwargs or {}),
        )

    def generation_requests(
        self,
        reply_id: str,
        prompts: list[dict[str, Any]],
        body: GenerationBody,
        constraint: Constraint | None,
        markers: Collection[str] = (),
        **fields: Any,
    ) -> list[GenerationRequest]:
        """`fields` are the parameters that each route reads in its own way. `markers` are never skipped as special."""
        if body.stream_options and not body.stream:
            raise InvalidInputError("stream_options needs stream to be true.", "stream_options")
        checks.optional_integer("max_tokens", fields.get("max_tokens"), 0, self.parser.max_model_len)
        self.check_stops("stop", body.stop)
        given = {name: getattr(body, name) for name in SamplingFields.model_fields} | fields
        given["stop"] = body.stop or None  # clients send "" for none
        given["logit_bias"] = {key: _clamped(bias) for key, bias in (body.logit_bias or {}).items()} or None
        given["structured_outputs"] = constraint and constraint.options
        given["extra_args"] = body.vllm_xargs
        given.setdefault("output_kind", RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY)
        defaults: dict[str, Any] = {"max_tokens": None, **self.intake.defaults}
        if body.use_beam_search:  # the checkpoint's defaults are for sampling
            defaults |= {"temperature": 0, "top_p": 1, "top_k": 0, "min_p": 0}
            if body.best_of is None:  # it is `LLM.beam_search`, but with no length given it must not fill the context
                defaults |= {"length_norm": "output", "early_stopping": given["max_tokens"] is not None and "never"}
        with naming(constraint):
            params = SamplingParams(**defaults | {name: value for name, value in given.items() if value is not None})
        if len(prompts) * params.width > limits.MOST_CHOICES:
            field = "best_of" if body.best_of else "n"
            raise checks.invalid(field, f"at most {limits.MOST_CHOICES} over all the prompts", params.width)
        _check_list_sizes(params, len(prompts))

        requests, adapter = [], self.adapters.find(body.model)
        for index, prompt in enumerate(prompts):
            params.logits_processors = [
                self._processors.build(call, self.parser.tokenizer) for call in body.logits_processors
            ]
            name, salted = self.request_id(reply_id, index), prompt | {"cache_salt": body.cache_salt}
            with naming(constraint):
                request = self.intake.request(name, salted, params, body.priority, reading(body), adapter)
            requests.append(self._keeping(markers, request))
        self._check_hidden_size(requests, params)
        return requests

    def request_id(self, reply_id: str, index: int) -> str:
        """Clients choose reply ids, and may repeat them."""
        return f"{reply_id}-{index}-{next(self._serials)}"

    def _keeping(self, markers: Collection[str], request: GenerationRequest) -> GenerationRequest:
        """The request, made to write these special tokens into its text, and still to skip the others."""
        tokenizer, detokenizer = self.parser.tokenizer, copy.copy(self.intake.detokenizer)
        if tokenizer is None or detokenizer is None:
            return request
        ids = set(tokenizer.convert_tokens_to_ids(markers)) - {tokenizer.unk_token_id}
        if not (kept := ids & detokenizer.special_ids):
            return request
        detokenizer.special_ids -= kept
        return type(request)(request.first, request.params, detokenizer, request.lora_request)

    def _check_hidden_size(self, requests: list[GenerationRequest], params: SamplingParams) -> None:
        if params.hidden_states is None:
            return
        most = self.parser.max_model_len
        lengths = [
            min(most, len(r.first.prompt) + (most if params.max_tokens is None else params.max_tokens))
            for r in requests
        ]
        rows = (sum(lengths) if params.hidden_states == "all" else len(requests)) * params.width
        if (values := rows * len(params.hidden_layers or [0]) * self.parser.hidden_size) > limits.MOST_HIDDEN_VALUES:
            message = f"hidden_states would hold up to {values} numbers, and the limit is {limits.MOST_HIDDEN_VALUES}"
            raise InvalidInputError(f"{message}: ask for fewer tokens, layers or samples.", "hidden_states")


def reading(body: ReadingFields) -> dict[str, Any]:
    return {name: getattr(body, name) for name in ReadingFields.model_fields}


def reply_id(prefix: str, request: HttpRequest, chosen: str | None) -> str:
    return prefix + (request.headers.get("x-request-id") or chosen or uuid.uuid4().hex)[: limits.MOST_ID_CHARACTERS]


def _check_list_sizes(params: SamplingParams, prompts: int) -> None:
    sizes = {name: len(getattr(params, name) or ()) for name in ("allowed_token_ids", "stop_token_ids", "logit_bias")}
    sizes["bad_words"] = sum(map(len, params.bad_words or ()))
    for name, size in sizes.items():
        if size * prompts > limits.MOST_LISTED_OVER_PROMPTS:
            raise InvalidInputError(f"{name} is too long for {prompts} prompts: send fewer of either.", name)


def _clamped(bias: float) -> float:
    return bias if math.isnan(bias) else max(-100.0, min(100.0, bias))
