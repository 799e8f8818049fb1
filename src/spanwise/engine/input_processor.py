"""Checks a prompt and its parameters against the model, and builds the request with its readouts."""

import random
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from spanwise.compat.configs import VllmConfig
from spanwise.compat.request_defaults import RequestDefaults
from spanwise.config import Capacity
from spanwise.core.errors import InvalidInputError
from spanwise.core.readout import Readout
from spanwise.core.sequence import Companion, Sequence
from spanwise.core.span import Encoded, Prompt
from spanwise.engine.beam_request import BeamRequest
from spanwise.engine.detokenizer import Detokenizer
from spanwise.engine.edit_resolver import fits_any_prompt, resolve_edits
from spanwise.engine.entities import TAGGED_BYTES, Tagger
from spanwise.engine.generation_request import GenerationRequest
from spanwise.engine.inspection import attention_readout, hidden_states_readout
from spanwise.engine.late_chunking import describe_chunks
from spanwise.engine.request import PoolingRequest, Request
from spanwise.loading.loader import LoadedModel
from spanwise.loading.peft.classifiers import AdapterPoolers
from spanwise.loading.pooler import Pooler
from spanwise.lora.adapter import Adapter
from spanwise.models.vision.tower import NO_IMAGES
from spanwise.options import EngineArgs
from spanwise.pooling_params import PoolingParams
from spanwise.prompts.assembly import build_parser
from spanwise.prompts.chat.conversation import Conversation
from spanwise.prompts.parser import PromptParser, TokenizeOptions
from spanwise.prompts.pooling_parser import PoolingParser
from spanwise.readouts.adjustments import Adjustments, Bans
from spanwise.readouts.beams import Beam
from spanwise.readouts.guidance import GuidedBeam, GuidedSampler, NewestState
from spanwise.readouts.latent import LatentSteps
from spanwise.readouts.pooling import Pooling
from spanwise.readouts.prompt_scores import PromptScorer, ScoreCache
from spanwise.readouts.sampling import Sampler, SamplingPlan
from spanwise.readouts.thinking_budget import ThinkingBudget
from spanwise.sampling_params import SamplingParams, list_sizes
from spanwise.steering import Steering
from spanwise.utils import checks, machine, preparation

if TYPE_CHECKING:
    from spanwise.readouts.grammars import Grammar, Grammars
    from spanwise.readouts.guide import Guide

S = TypeVar("S", bound=Sequence)

# A request's memory, beside its inputs and outputs: itself, each position of its prompt, and each item in its lists.
REQUEST_BYTES, POSITION_BYTES, LISTED_BYTES = 8 << 10, 32, 128


def _default_budget(parser: PromptParser) -> int:
    """The default request memory: twice what one prompt's images may take, as far as the machine's memory allows."""
    if parser.image_processor is None:
        return preparation.DEFAULT_BUDGET_BYTES
    wanted = 2 * parser.image_processor.max_bytes(parser.max_model_len)
    return max(preparation.DEFAULT_BUDGET_BYTES, min(wanted, machine.available_memory() // 4))


def _added_positions(params: SamplingParams) -> int | None:
    """How many positions follow the prompt, which `truncate_prompt_tokens=-1` leaves room for."""
    if not params.latent_steps:
        return params.max_tokens
    return params.latent_steps + (1 if params.max_tokens is None else params.max_tokens)


class InputProcessor:
    """Builds requests. It queues nothing and touches no block, so any thread may use it."""

    def __init__(self, args: EngineArgs, model: LoadedModel, capacity: Capacity) -> None:
        shape, tokenizer = model.shape, model.tokenizer
        reason = model.config.get(NO_IMAGES)
        self.parser = build_parser(args, model.model, shape, tokenizer, capacity.max_model_len, reason)
        self.request_memory_bytes = args.request_memory_bytes or _default_budget(self.parser)
        """The size of the budget that open requests share."""
        self.pooler, self.adapters, self._model = model.pooler, model.adapters, model.model
        self._poolers = AdapterPoolers(args, model)
        self.adapters.check = self._poolers.of
        self.detokenizer = None if tokenizer is None else Detokenizer(tokenizer)
        self.score_cache = ScoreCache(capacity.block_size) if capacity.prefix_caching else None
        self.max_logprobs = shape.vocab_size if args.max_logprobs == -1 else args.max_logprobs
        self.defaults = model.generation.defaults
        self._args, self.shape, self.capacity = args, shape, capacity
        self._eos_id = None if tokenizer is None else tokenizer.eos_token_id
        self._eos_ids = {token for token in model.generation.ending_ids(tokenizer) if 0 <= token < shape.vocab_size}
        self._seeds = random.Random(args.seed)
        self.weights_version = 0
        """Counts the changes of the model's weights. A request keeps the count at which its building began."""
        self._grammars: Grammars | None = None
        self._grammars_lock = threading.Lock()
        self.vllm_config = VllmConfig(args, model.config, shape, capacity)
        self._request_defaults = RequestDefaults(args, self.vllm_config)

    @property
    def tasks(self) -> tuple[str, ...]:
        """What the model can do: "generate", and its pooling tasks."""
        return (*(["generate"] if self._model.lm_head is not None else []), *self.pooler.tasks)

    def request(
        self,
        request_id: str,
        prompt: Any,
        params: Any,
        priority: int = 0,
        tokenization: dict[str, Any] | None = None,
        adapter: Any = None,
        packs_logprobs: bool = False,
    ) -> GenerationRequest:
        """Builds a generation request from any prompt, a `SamplingParams` or None, and a `LoRARequest` or None."""
        if self._model.lm_head is None:
            remedy = f"use it for pooling ({', '.join(self.pooler.tasks)})"
            raise InvalidInputError(
                f"{self.parser.model} cannot generate text, as it has no lm_head: {remedy}.", "model"
            )
        version, params = self.weights_version, SamplingParams(**self.defaults) if params is None else params
        if not isinstance(params, SamplingParams):
            raise checks.invalid("sampling_params", "a SamplingParams", params)
        params = params.clone()  # the caller may have edited it since it was checked, and may again
        self._request_defaults.apply(params)
        for field, count in list_sizes(params).items():
            preparation.hold(count * LISTED_BYTES, field)
        structure = params.structured_outputs
        preparation.hold(8 * len(structure.choice or ()) if structure else 0, "structured_outputs")
        grammar = None if structure is None else self.grammars().compile(structure)
        options = TokenizeOptions.from_options(tokenization or {}, params.truncate_prompt_tokens)
        options = replace(options, adapter=self.adapters.load(adapter))
        parsed = self.parser.parse(prompt, options, _added_positions(params))
        preparation.hold(REQUEST_BYTES + len(parsed) * POSITION_BYTES, "prompt")
        reads_cache = not params.skip_reading_prefix_cache
        image_options = prompt.get("mm_processor_kwargs") if isinstance(prompt, Mapping) else None
        negative = self._negative_prompt(params, parsed, options, image_options)
        latent_steps = self._latent_steps(params, parsed)
        fixed_length = len(parsed) + (0 if callable(params.latent_input) else latent_steps)
        sampler = self._sampler(params, parsed, grammar, max(fixed_length, len(negative or ())))
        max_length = min(len(parsed) + latent_steps + sampler.plan.max_tokens, self.parser.max_model_len)
        readouts: list[Readout] = [sampler]
        if latent_steps:
            readouts.append(LatentSteps(parsed, latent_steps, params.latent_input, params.latent_top_k, max_length))
        if params.prompt_logprobs is not None:
            top = self.top_count("prompt_logprobs", params.prompt_logprobs)
            readouts.append(PromptScorer(top, self.score_cache if reads_cache else None))
        if params.hidden_states is not None:
            readouts.append(hidden_states_readout(params.hidden_layers, params.hidden_states == "all", self.shape))
        if params.attention_layers is not None:
            readouts.append(attention_readout(params, self.shape, max_length, self.request_memory_bytes))
        sequence = self._sequence(request_id, parsed, readouts, priority, reads_cache, options.adapter, Sequence)
        self._steer(sequence, params.steering, max_length)
        if negative is not None:
            own = priority, reads_cache, options.adapter
            sequence.lead(companion := self._sequence(request_id, negative, [NewestState()], *own, Companion))
            shared = [edit for edit in params.steering or () if fits_any_prompt(edit)]
            self._steer(companion, shared, self.parser.max_model_len)
        kind = BeamRequest if params.use_beam_search else GenerationRequest
        detokenizer = self.detokenizer if params.detokenize else None
        request = kind(sequence, params, detokenizer, adapter, packs_logprobs)
        request.weights_version = version
        return request

    def pooling_request(
        self,
        request_id: str,
        prompt: Any,
        params: Any,
        priority: int = 0,
        tokenization: dict[str, Any] | None = None,
        adapter: Any = None,
        task: str | None = None,
    ) -> PoolingRequest:
        """Builds a pooling request for `task`, or else for the task of `params`, or else for the model's default."""
        version, params = self.weights_version, PoolingParams.of(params).for_task(task)
        pooler = self._poolers.of(loaded := self.adapters.load(adapter))
        readout, task = pooler.readout(params), params.task or pooler.default_task
        # An adapter's classifier changes how texts are written for it, and not for embedding.
        parser = PoolingParser(self.parser, (self.pooler if task.endswith("embed") else pooler).format)
        options = parser.options(tokenization or {}, params, loaded)
        parsed, start = parser.parse(prompt, task, params, options)
        preparation.hold(REQUEST_BYTES + len(parsed) * POSITION_BYTES, "prompt")
        if isinstance(readout, Pooling) and task == "embed":
            readout.start = start
        tagger = None
        if isinstance(readout, Pooling) and task == "token_classify" and "classify" not in pooler.tasks:
            pieces = parser.pieces(prompt, parsed, options)
            tagger = Tagger(readout, self.parser.tokenizer, pieces, params.aggregation_strategy)
            preparation.hold(len(parsed) * TAGGED_BYTES, "prompt")
        elif params.aggregation_strategy is not None:
            raise checks.refusal(
                "aggregation_strategy",
                "aggregation_strategy is only for a token classifier's token_classify task",
                "leave it out",
            )
        chunks = None
        if params.late_chunking_params is not None:
            if not isinstance(readout, Pooling) or task != "token_embed":
                raise checks.refusal(
                    "late_chunking_params",
                    f"late_chunking_params is only for the token_embed task, and this is {task}",
                    "leave it out",
                )
            readout.chunk_size = size = params.late_chunking_params.chunk_size
            preparation.hold(len(parsed) * TAGGED_BYTES, "prompt")
            chunks = describe_chunks(len(parsed), size, *parser.sentence_pieces(prompt, parsed, options))
        reads_cache = not params.skip_reading_prefix_cache
        readouts: list[Readout] = [readout]
        if params.hidden_layers is not None:
            readouts.append(hidden_states_readout(params.hidden_layers, True, self.shape))
        sequence = self._sequence(request_id, parsed, readouts, priority, reads_cache, options.adapter, Sequence)
        self._steer(sequence, params.steering, len(parsed))
        request = PoolingRequest(sequence, params, readout, adapter, tagger, chunks)
        request.weights_version = version
        return request

    def forget_images(self) -> None:
        if (images := self.parser.image_processor) is not None:
            images.forget()

    def note_new_weights(self) -> None:
        """Drops the cached adapters, which were fitted to the old weights, and bumps `weights_version`."""
        self.adapters.forget()
        self._poolers.forget()
        self.weights_version += 1

    def refit(self, request: Request) -> None:
        """Gives a request that was built before the weights changed its adapter as it fits them now."""
        request.weights_version = self.weights_version
        if (earlier := request.first.adapter) is None:
            return
        try:
            adapter = self.adapters.load(request.lora_request)
        except InvalidInputError:  # trainers delete old checkpoints
            if not earlier.is_plain_lora:
                raise
            return
        for sequence in (own for each in request.open for own in (each, each.companion) if own is not None):
            sequence.adapter, sequence.digests = adapter, []
            for tile in sequence.prompt.tiles:
                tile.adapter = tile.adapter and adapter
        if isinstance(request, PoolingRequest) and isinstance(request.readout, Pooling):
            request.readout.recipe = cast(Pooling, self._poolers.of(adapter).readout(request.params)).recipe

    def pooler_for(self, adapter: Any) -> Pooler:
        """The pooling tasks under a `LoRARequest` or None. An adapter may bring a classifier of its own."""
        return self._poolers.of(self.adapters.load(adapter))

    def _sequence(
        self,
        request_id: str,
        prompt: Prompt,
        readouts: list[Readout],
        priority: int,
        reads_cache: bool,
        adapter: Adapter | None,
        kind: type[S],
    ) -> S:
        for span in prompt.spans:
            self._model.check_span(span)
        priority = checks.integer("priority", priority, -(2**63), 2**63 - 1)
        return kind(
            prompt,
            readouts,
            request_id,
            priority=priority,
            reads_cache=reads_cache,
            causal=self.shape.causal,
            adapter=adapter,
        )

    def _steer(self, sequence: Sequence, steering: list[Steering] | None, max_length: int) -> None:
        if steering:
            if not self._model.takes_steering:
                raise checks.refusal(
                    "steering",
                    f"The Transformers fallback cannot find the layers of {self.parser.model} to steer",
                    "leave it out",
                )
            sequence.edits = resolve_edits(steering, self.shape, len(sequence), max_length)

    def _latent_steps(self, params: SamplingParams, prompt: Prompt) -> int:
        """The most latent steps. With a callable `latent_input`, they may go on while one token still fits."""
        room, steps = self.parser.max_model_len - len(prompt) - (params.max_tokens != 0), params.latent_steps
        if callable(params.latent_input):
            return room if steps is None else min(steps, room)
        if steps is not None and steps > room:
            raise checks.refusal(
                "latent_steps",
                f"latent_steps is {checks.shown(steps)}, and the prompt leaves room for {room} in max_model_len",
                "ask for fewer, or shorten the prompt",
            )
        preparation.hold(8 * (steps or 0) * self.shape.hidden_size, "latent_steps")
        return steps or 0

    def _negative_prompt(
        self, params: SamplingParams, prompt: Prompt, options: TokenizeOptions, image_options: Any
    ) -> Prompt | None:
        """The prompt of guidance's other branch, or None if it needs none. Its images are processed as `prompt`'s."""
        if (given := params.negative_prompt) is None:
            if not params.is_guided:
                return None
            (last,) = prompt.cut(len(prompt) - 1, len(prompt))
            if isinstance(last, Encoded):
                raise checks.refusal(
                    "negative_prompt",
                    "guidance_scale has no default negative_prompt for a prompt that ends in an image",
                    "send one",
                )
            return Prompt((last,), cache_salt=prompt.cache_salt)
        try:
            given = Conversation(given) if Conversation.are_messages(given) else given
            if image_options and isinstance(given, Mapping | Conversation):
                own = given if isinstance(given, Mapping) else {"prompt": given}
                given = {"mm_processor_kwargs": image_options, **own}
            parsed = self.parser.parse(given, options, params.max_tokens)
        except InvalidInputError as error:
            raise InvalidInputError(f"negative_prompt cannot be used. {error}", "negative_prompt") from error
        preparation.hold(REQUEST_BYTES + len(parsed) * POSITION_BYTES, "negative_prompt")
        return replace(parsed, cache_salt=parsed.cache_salt or prompt.cache_salt) if params.is_guided else None

    def _sampler(self, params: SamplingParams, prompt: Prompt, grammar: "Grammar | None", taken: int) -> Sampler:
        """Builds the sampling readout. `taken` is how much of the context is used before the first token."""
        vocab_size = self.shape.vocab_size
        for field in ("stop_token_ids", "allowed_token_ids", "logprob_token_ids", "logit_bias"):
            checks.token_ids(field, list(getattr(params, field) or ()), vocab_size)
        if params.stop:
            self.parser.require_tokenizer("stop", "use stop_token_ids")
        stop_ids = set(params.stop_token_ids or ())
        bans = Bans(params, vocab_size, stop_ids | self._eos_ids, self._bad_word_ids(params))
        top = None if params.logprobs is None else self.top_count("logprobs", params.logprobs)
        if params.samples > params.n:
            if not self._args.logprobs_mode.endswith("logprobs"):
                raise InvalidInputError("best_of ranks by logprob, and logprobs_mode gives logits: use n.", "best_of")
            top = top or 0
        is_filtered = params.top_k > 0 or params.top_p < 1 or params.min_p or grammar or params.allowed_token_ids
        if self._args.return_sampling_mask and not (is_filtered and params.temperature):
            message = "return_sampling_mask needs a temperature above 0, and top_k, top_p, min_p or a grammar."
            raise InvalidInputError(message, "return_sampling_mask")
        room = self.parser.max_model_len - taken
        plan = SamplingPlan(
            params=params,
            seed=preparation.once(lambda: self._seeds.getrandbits(64)) if params.seed is None else params.seed,
            max_tokens=room if params.max_tokens is None else min(params.max_tokens, room),
            eos_id=None if params.ignore_eos else self._eos_id,
            ending_ids=frozenset(stop_ids if params.ignore_eos else stop_ids | self._eos_ids),
            top_logprobs=0 if params.logprob_token_ids else top,
            logprobs_mode=self._args.logprobs_mode,
            reports_candidates=self._args.return_sampling_mask,
        )
        guide = None if grammar is None else self._guide(grammar, plan.ending_ids, bans)
        adjustments = Adjustments(params, prompt, bans, self._thinking_budget(params))
        if params.is_guided:
            return (GuidedBeam if params.use_beam_search else GuidedSampler)(plan, adjustments, guide)
        return (Beam if params.use_beam_search else Sampler)(plan, adjustments, guide)

    def _thinking_budget(self, params: SamplingParams) -> ThinkingBudget | None:
        if params.thinking_token_budget in (None, -1):
            return None
        if params.reasoning_markers is None:
            message = "thinking_token_budget needs reasoning_markers: set them, or use chat, with parse=True in Python."
            raise InvalidInputError(message, "thinking_token_budget")
        tokenizer = self.parser.require_tokenizer("thinking_token_budget", "leave it out")
        encode = partial(tokenizer.encode, add_special_tokens=False)
        return ThinkingBudget(params.thinking_token_budget or 0, params.reasoning_markers, encode, tokenizer.decode)

    def grammars(self) -> "Grammars":
        """The grammar compiler. The first call indexes the vocabulary."""
        from spanwise.readouts.grammars import Grammars

        self.parser.require_tokenizer("structured_outputs", "use allowed_token_ids")
        detokenizer = cast(Detokenizer, self.detokenizer)
        vocab_size = self.shape.vocab_size
        with self._grammars_lock:
            if self._grammars is None:
                # The bytes are the detokenizer's, so a grammar judges exactly the text that is returned.
                pieces = [detokenizer.bytes_of(token) for token in range(vocab_size)]
                controls = {name: id for name, id in detokenizer.control_ids().items() if id < vocab_size}
                for name, token in controls.items():
                    pieces[token] = name.encode()
                self._grammars = Grammars(pieces, controls)
            return self._grammars

    def _guide(self, grammar: "Grammar", ending_ids: frozenset[int], bans: Bans) -> "Guide":
        from spanwise.readouts.guide import Guide

        guide = Guide(self.grammars(), grammar, ending_ids)
        mask: Any = guide.mask() if bans.mask is None else guide.mask() & bans.mask
        allowed = np.unpackbits(mask, count=self.shape.vocab_size, bitorder="little")
        allowed[bans.banned_after([])] = 0
        if not allowed.any():
            message = "The request's stop ids and bans rule out every token that structured_outputs can start with."
            raise InvalidInputError(f"{message} Relax one.", "structured_outputs")
        return guide

    def _bad_word_ids(self, params: SamplingParams) -> list[list[int]]:
        if not params.bad_words:
            return []
        tokenizer = self.parser.require_tokenizer("bad_words", "use logit_bias")
        forms = {form for word in params.bad_words for form in (word.lstrip(), " " + word.lstrip(), word) if form}
        words = [tokenizer.encode(form, add_special_tokens=False) for form in sorted(forms)]
        return [checks.token_ids("bad_words", ids, self.shape.vocab_size) for ids in words if ids]

    def top_count(self, field: str, asked: int) -> int:
        """Checks a number of top logprobs against `max_logprobs`, and resolves -1 to the whole vocabulary."""
        vocab_size, cap = self.shape.vocab_size, self._args.max_logprobs
        count = vocab_size if asked == -1 else asked
        if cap != -1 and count > cap:
            raise checks.refusal(
                field,
                f"{field} asks for {count} tokens, and the limit is {cap}",
                "ask for fewer, or raise max_logprobs",
            )
        return min(count, vocab_size)
