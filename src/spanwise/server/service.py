"""What the routes share: the engine, the operator's settings, and the way from a body to requests."""

import asyncio
import contextlib
import copy
import itertools
import math
import time
import uuid
from collections.abc import AsyncIterator, Collection, Iterator
from typing import Any

from starlette.requests import Request as HttpRequest

from spanwise.async_llm import AsyncLLM
from spanwise.core.errors import InvalidInputError
from spanwise.engine.detokenizer import Detokenizer
from spanwise.engine.generation_request import GenerationRequest
from spanwise.engine.preparer import Preparer
from spanwise.engine.request_logger import RequestLogger
from spanwise.prompts.chat.conversation import Conversation
from spanwise.sampling_params import RequestOutputKind, SamplingParams, list_sizes
from spanwise.server.adapters import ServedAdapters
from spanwise.server.http import limits
from spanwise.server.http.errors import ApiError
from spanwise.server.metrics import PrometheusStatLogger
from spanwise.server.openai.constraints import Constraint, naming
from spanwise.server.openai.schemas import GenerationBody, ReadingFields, SamplingFields, TemplateFields
from spanwise.server.options import ServerArgs
from spanwise.server.processors import ProcessorRegistry
from spanwise.server.reply_size import claim_generated
from spanwise.utils import checks, preparation
from spanwise.utils.budget import Budget


class Service:
    def __init__(self, llm: AsyncLLM, args: ServerArgs, processors: ProcessorRegistry) -> None:
        self.llm, self.args = llm, args
        self.input_processor, self.parser = llm.input_processor, llm.input_processor.parser
        self.names = args.served_model_name or [self.parser.model]
        self.adapters = ServedAdapters(self.input_processor.adapters, self.names, args.lora_modules)
        self.budget, self.preparer = Budget(llm.engine_args.request_memory_bytes), Preparer()
        self.metrics = PrometheusStatLogger(llm, self.budget, self.names[0])
        llm.set_stat_logger(self.metrics)
        self.output_logger = RequestLogger(args.max_log_len) if args.enable_log_outputs else None
        self.created = int(time.time())
        self.open_requests = 0
        self._processors, self._serials = processors, itertools.count()
        self._unqueued: set[asyncio.Timeout] = set()

    @property
    def is_crowded(self) -> bool:
        """Whether requests wait for memory, or are refused for a full queue."""
        return bool(self.budget.waiting) or self.open_requests >= self.args.max_queued_requests

    def check_room(self) -> None:
        if problem := self.llm.health_problem:
            raise ApiError(503, problem)
        if self.open_requests >= self.args.max_queued_requests:
            raise ApiError(503, f"The queue is full, with {self.open_requests} prompts open: retry shortly.")

    @contextlib.contextmanager
    def place_in_queue(self, prompts: int) -> Iterator[None]:
        """Counts them as open, unless the queue is full."""
        self.check_room()
        self.open_requests += prompts
        try:
            yield
        finally:
            self.open_requests -= prompts

    @contextlib.asynccontextmanager
    async def until_closed(self) -> AsyncIterator[None]:
        """For a request that the engine does not have yet, and so cannot end at shutdown."""
        self._unqueued.add(deadline := asyncio.timeout(None))
        try:
            async with deadline:
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
            raise ApiError(503, "The engine was shut down.") from None
        finally:
            self._unqueued.discard(deadline)

    def refuse_unqueued(self) -> None:
        """Ends each of those with a 503."""
        while self._unqueued:
            self._unqueued.pop().reschedule(0)

    def check_arrival(self, has_large_body: bool) -> None:
        """Those that are not queued yet take connections too. Small bodies have room to spare beyond large ones."""
        self.check_room()
        most = self.args.max_queued_requests + (1 if has_large_body else 3) * limits.SPARE_CONNECTIONS // 4
        if (count := self.open_requests + len(self._unqueued)) >= most:
            raise ApiError(503, f"The queue is full, with {count} requests open or arriving: retry shortly.")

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
        defaults: dict[str, Any] = {"max_tokens": None, **self.input_processor.defaults}
        if body.use_beam_search:  # the checkpoint's defaults are for sampling
            defaults |= {"temperature": 0, "top_p": 1, "top_k": 0, "min_p": 0}
            if body.best_of is None:  # it is `LLM.beam_search`, but with no length given it must not fill the context
                defaults |= {"length_norm": "output", "early_stopping": given["max_tokens"] is not None and "never"}
        with naming(constraint):
            params = SamplingParams(**defaults | {name: value for name, value in given.items() if value is not None})
        if len(prompts) * params.width > limits.MAX_CHOICES:
            field = "best_of" if body.best_of else "n"
            raise checks.invalid(field, f"at most {limits.MAX_CHOICES} over all the prompts", params.width)
        _check_list_sizes(params, len(prompts))

        requests, adapter, detokenizer = [], self.adapters.find(body.model), self._keeping(markers)
        for index, prompt in enumerate(prompts):
            params.logits_processors = preparation.once(
                lambda: [self._processors.build(call, self.parser.tokenizer) for call in body.logits_processors]
            )
            name, salted = self.request_id(reply_id, index), prompt | {"cache_salt": body.cache_salt}
            with naming(constraint):
                options = body.priority, reading(body), adapter, detokenizer
                requests.append(self.input_processor.request(name, salted, params, *options, packs_logprobs=True))
        claim_generated(requests, body, self.parser.hidden_size, self.llm.max_num_seqs, max_text=self.budget.size)
        return requests

    def request_id(self, reply_id: str, index: int) -> str:
        """Clients choose reply ids, and may repeat them."""
        return f"{reply_id}-{index}-{next(self._serials)}"

    def _keeping(self, markers: Collection[str]) -> Detokenizer | None:
        """A detokenizer that writes these special tokens into the text, and still skips the others."""
        tokenizer, detokenizer = self.parser.tokenizer, copy.copy(self.input_processor.detokenizer)
        if tokenizer is not None and detokenizer is not None:
            detokenizer.special_ids -= set(tokenizer.convert_tokens_to_ids(markers)) - {tokenizer.unk_token_id}
        return detokenizer


def reading(body: ReadingFields) -> dict[str, Any]:
    return {name: getattr(body, name) for name in ReadingFields.model_fields}


def reply_id(prefix: str, request: HttpRequest, chosen: str | None) -> str:
    return prefix + (request.headers.get("x-request-id") or chosen or uuid.uuid4().hex)[: limits.MAX_ID_CHARACTERS]


def _check_list_sizes(params: SamplingParams, prompts: int) -> None:
    for name, size in list_sizes(params).items():
        if size * prompts > limits.MAX_LISTED_OVER_PROMPTS:
            raise InvalidInputError(f"{name} is too long for {prompts} prompts: send fewer of either.", name)


def _clamped(bias: float) -> float:
    return bias if math.isnan(bias) else max(-100.0, min(100.0, bias))
