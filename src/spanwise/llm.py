"""`LLM`, the offline batch interface."""

import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from importlib import import_module
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from spanwise.beam_search import BeamSearchOutput, BeamSearchSequence
from spanwise.compat.keywords import takes_vllm_keywords
from spanwise.compat.llm_engine import LLMEngine
from spanwise.compat.llm_members import LLMMembers
from spanwise.core.errors import InvalidInputError
from spanwise.engine.engine import Engine
from spanwise.engine.request import Request
from spanwise.engine.scoring import Scoring
from spanwise.inputs import PromptType, Weights
from spanwise.kernels.memory import release_gpu_memory
from spanwise.lora.request import LoRARequest
from spanwise.options import EngineArgs
from spanwise.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from spanwise.pooling_params import SCORE_OPTIONS, PoolingParams
from spanwise.prompts.batches import item_name, naming_item
from spanwise.prompts.chat.conversation import Conversation
from spanwise.prompts.chat.template import template_source
from spanwise.prompts.parser import split_prompts
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams
from spanwise.utils import checks

if TYPE_CHECKING:
    from spanwise.geo.result import SceneResult
from spanwise.utils.lazy_imports import torch

R = TypeVar("R", bound=Request)


class LLM(LLMMembers):
    """A loaded model. `model` is a Hub name, a folder or a GGUF file. The keywords are those of `EngineArgs`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._loaded: Engine | None = Engine(EngineArgs(model, **options))  # type: ignore[arg-type]
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._callers: set[int] = set()
        self._stepped: set[str] = set()
        """The unfinished requests that were added through `llm_engine`."""
        if options.get("disable_log_stats") is False:
            self._keep_metrics()

    @takes_vllm_keywords
    def generate(
        self,
        prompts: PromptType | Sequence[PromptType] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        prompt_embeds: "torch.Tensor | Sequence[torch.Tensor] | None" = None,
        prompt_token_ids: list[int] | list[list[int]] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Completes the prompts as one batch, and returns their results in order.

        `sampling_params`, `lora_request` and `priority` each take one value for all the prompts, or a list with one for
        each. A lower priority runs first. If any prompt is invalid, this raises `ValueError` and runs none.
        """
        batch = _gather(prompts, prompt_embeds=prompt_embeds, prompt_token_ids=prompt_token_ids)
        if mm_processor_kwargs:  # only a dictionary can hold images
            batch = [
                _with_image_options(each, mm_processor_kwargs) if isinstance(each, Mapping) else each for each in batch
            ]
        options = priority, tokenization_kwargs, lora_request
        requests = self._requests(
            self._engine.input_processor.request, batch, ("sampling_params", sampling_params), *options
        )
        for request in requests:
            request.params.output_kind = RequestOutputKind.FINAL_ONLY
        return self._run(requests, use_tqdm)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        *,
        parse: bool = False,
        tool_choice: str | dict[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        **options: Any,
    ) -> list[RequestOutput]:
        """Generates the reply to one conversation, or to each of a list. Other keywords are those of `generate`.

        With `parse`, each output's `message` has its reasoning, content and tool calls, as the server would give them.
        `tool_choice` and `parallel_tool_calls` are OpenAI's, and imply it.
        """
        checks.choice("chat_template_content_format", chat_template_content_format, ("auto", "string", "openai"))
        items = checks.items("messages", messages, "messages, or of conversations")
        template, variables = template_source(chat_template), chat_template_kwargs or {}
        prompts: list[Any] = [
            Conversation(conversation, template, add_generation_prompt, continue_final_message, tools, variables)
            for conversation in (items if items and isinstance(items[0], list | tuple) else [items])
        ]
        sampling_params = _with_negative_chats(sampling_params, prompts[0])
        options |= {} if tokenization_kwargs is None else {"tokenization_kwargs": tokenization_kwargs}

        def generate(prompts: list[Any], params: Any) -> list[RequestOutput]:
            batch: list[Any] = [{"prompt": each, "mm_processor_kwargs": mm_processor_kwargs} for each in prompts]
            return self.generate(
                batch, params, use_tqdm=use_tqdm, lora_request=lora_request, priority=priority, **options
            )

        if not parse and tool_choice is None and parallel_tool_calls:
            return generate(prompts, sampling_params)
        from spanwise.replies.offline import parsed_chats  # the parsers are slow to import

        params = _broadcast("sampling_params", sampling_params or self.get_default_sampling_params(), len(prompts))
        parser = self._engine.input_processor.parser
        return parsed_chats(parser, prompts, params, tool_choice, parallel_tool_calls, generate)

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams | Sequence[BeamSearchParams],
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        use_tqdm: bool | Callable[..., Any] = False,
        concurrency_limit: int | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """Finds each prompt's best continuations by beam search.

        To combine beams with penalties or stop strings, call `generate` with `SamplingParams(use_beam_search=True)`.
        `concurrency_limit` changes nothing, as the scheduler already bounds what runs at once.
        """
        input_processor, batch, searches = self._engine.input_processor, split_prompts(prompts), []
        for each in _broadcast("params", params, len(batch)):
            if not isinstance(each, BeamSearchParams):
                raise checks.invalid("params", "a BeamSearchParams", each)
            searches.append(search := each.as_sampling_params())
            search.logprobs = min(2 * search.width, input_processor.max_logprobs)
        results = self.generate(batch, searches, lora_request=lora_request, use_tqdm=use_tqdm, priority=priority)
        return [
            _beam_search_output(result, input_processor.parser.tokenizer, search.skip_special_tokens)
            for result, search in zip(results, searches, strict=True)
        ]

    def encode(
        self,
        prompts: PromptType | Sequence[PromptType],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        pooling_task: str | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        prompt_name: str | None = None,
        input_type: str | None = None,
        aggregation_strategy: str | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Runs a pooling task, by default the model's own. Each result has a tensor in `.outputs.data`.

        The last three keywords set those fields of `pooling_params`. For Prithvi, a prompt may be a whole scene.
        """
        batch, tokenization = split_prompts(prompts), tokenization_kwargs or {}
        if batch and all(isinstance(prompt, Mapping) and "data" in prompt for prompt in batch):
            from spanwise.compat.scenes import encode_scene

            shared, pooler = PoolingParams.of(pooling_params), self._engine.input_processor.pooler
            tiles = functools.partial(self.encode, use_tqdm=False, lora_request=lora_request, priority=priority)
            return [encode_scene(prompt, pooling_task or shared.task, shared, pooler, tiles) for prompt in batch]
        if truncate_prompt_tokens is not None:
            tokenization = {"truncate_prompt_tokens": truncate_prompt_tokens, **tokenization}
        fields = {"prompt_name": prompt_name, "input_type": input_type, "aggregation_strategy": aggregation_strategy}
        params = [PoolingParams.of(each, **fields) for each in _broadcast("pooling_params", pooling_params, len(batch))]
        build = functools.partial(self._engine.input_processor.pooling_request, task=pooling_task)
        options = ("pooling_params", params), priority, tokenization, lora_request
        return self._run(self._requests(build, batch, *options), use_tqdm)

    def embed(self, prompts: PromptType | Sequence[PromptType], **options: Any) -> list[EmbeddingRequestOutput]:
        """Embeds each prompt as one vector, in `.outputs.embedding`. The keywords are those of `encode`.

        As in vLLM, with `late_chunking_params` it gives what `encode` does for `token_embed`.
        """
        params = options.get("pooling_params")
        if any(
            getattr(own, "late_chunking_params", None)
            for own in (params if isinstance(params, list | tuple) else [params])
        ):
            return cast(list[Any], self.encode(prompts, pooling_task="token_embed", **options))
        results = self.encode(prompts, pooling_task="embed", **options)
        return [EmbeddingRequestOutput.of(r, EmbeddingOutput(r.outputs.array.tolist())) for r in results]

    def segment(
        self,
        scene: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        mask: str | os.PathLike[str],
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
        **options: Any,
    ) -> "SceneResult":
        """Maps a satellite scene with Prithvi, and writes `mask`. `options` are the flags of `spanwise segment`."""
        from spanwise.geo.options import SceneOptions
        from spanwise.geo.running import map_scene

        tiles = functools.partial(self.encode, use_tqdm=False, lora_request=lora_request)
        return map_scene(self._engine.input_processor.pooler, scene, mask, SceneOptions(**options), tiles, use_tqdm)

    def classify(self, prompts: PromptType | Sequence[PromptType], **options: Any) -> list[ClassificationRequestOutput]:
        """Classifies each prompt, with the probability of each label in `.outputs.probs`."""
        results = self.encode(prompts, pooling_task="classify", **options)
        return [ClassificationRequestOutput.of(r, ClassificationOutput(r.outputs.array.tolist())) for r in results]

    def reward(
        self, prompts: PromptType | Sequence[PromptType], **options: Any
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Runs the classifier at every position. `.outputs.data` is `[tokens, labels]`."""
        return self.encode(prompts, pooling_task="token_classify", **options)

    @takes_vllm_keywords
    def score(
        self, data_1: PromptType | Sequence[PromptType], data_2: PromptType | Sequence[PromptType], **options: Any
    ) -> list[ScoringRequestOutput]:
        """Scores how well pairs match, in `.outputs.score`. `data_1` is one query, or one for each document.

        The keywords are those of `encode`, and the fields of `ScoreOptions`.
        """
        given = options.get("lora_request") or None
        adapters = given if isinstance(given, list | tuple) else [given]
        poolers = list(map(self._engine.input_processor.pooler_for, adapters))
        scoring = Scoring(poolers, split_prompts(data_1), split_prompts(data_2))
        fields = {name: options.pop(name, None) for name in SCORE_OPTIONS}
        fields["chat_template"] = template_source(fields["chat_template"])
        params = _broadcast("pooling_params", options.get("pooling_params") or None, scoring.pairs)
        options["pooling_params"] = scoring.for_prompts([PoolingParams.of(each, **fields) for each in params])
        if any(each.hidden_layers for each in options["pooling_params"]):
            raise checks.refusal(
                "hidden_layers", "score gives no hidden states", "leave hidden_layers out, or use encode"
            )
        options["priority"] = scoring.for_prompts(_broadcast("priority", options.get("priority") or 0, scoring.pairs))
        return scoring.combine(self.encode(scoring.prompts, pooling_task=scoring.task, **options))

    def embed_tokens(
        self, text_or_ids: "str | Sequence[int] | torch.Tensor", *, add_special_tokens: bool = True
    ) -> "torch.Tensor":
        """Looks up the model's input embeddings, as float32 `[tokens, hidden size]`.

        Passed as a prompt, they give exactly the same result as the text. To embed text for the middle of a prompt,
        pass `add_special_tokens=False`.
        """
        return self._engine.embed_tokens(text_or_ids, add_special_tokens)

    def unembed(
        self, states: "torch.Tensor", norm: bool = False, *, lora_request: LoRARequest | None = None
    ) -> "torch.Tensor":
        """Applies the output layer to `[..., hidden size]` states, and gives float32 `[..., vocabulary]` logits.

        With `norm`, the final norm comes first, as a middle layer's states need: that is the logit lens.
        """
        with self._locked():
            return torch.from_numpy(self._engine.unembed(states, norm, lora_request))

    def get_tokenizer(self) -> Tokenizer:
        return self._engine.input_processor.parser.require_tokenizer("get_tokenizer")

    def get_default_sampling_params(self) -> SamplingParams:
        """The parameters that `generate` uses when given none, from the checkpoint's generation_config.json."""
        return SamplingParams(**self._engine.input_processor.defaults)

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Forgets every cached prefix. Unlike vLLM's, it always succeeds, and `reset_connector` is ignored."""
        with self._locked():
            self._engine.forget_prefixes(reset_running_requests)
        return True

    def load_weights(self, weights: Weights) -> set[str]:
        """Replaces tensors, which come as pairs of Transformers' name and the values, or as a state dict.

        Returns the names that were loaded. Nothing cached is used again, and a refused call changes nothing.
        """
        with self._locked():
            return self._engine.load_weights(weights)

    def sleep(self, level: int = 1, mode: str = "keep") -> None:
        """Frees the KV cache and a GPU's weights, until `wake_up`.

        Level 2 frees the weights on the host too, so those that `load_weights` replaced must then be sent again.
        Requests that `llm_engine` has open are kept for later, unless `mode` is "abort".
        """
        checks.choice("mode", mode, ("abort", "keep") if self._stepped else ("abort", "wait", "keep"))
        with self._locked():
            self._engine.sleep(level)
        if mode == "abort":
            LLMEngine(self).abort_request(self._stepped)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Undoes `sleep`, for "weights", "kv_cache" or by default both."""
        with self._locked():
            self._engine.weights.wake_up(tags)

    def is_sleeping(self) -> bool:
        return bool(self._engine.weights.asleep)

    def close(self) -> None:
        """Frees the weights and the KV cache."""
        with self._locked():
            engine, self._loaded = self._loaded, None
            if engine is not None:
                engine.close()
                del engine
                release_gpu_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        if self._loaded is None:
            raise RuntimeError("This LLM is closed: make a new one.")
        return self._loaded

    def _keep_metrics(self) -> None:
        from spanwise.engine.prometheus import EngineMetrics

        engine = weakref.proxy(self._engine)  # a cycle would delay freeing it
        name = engine.input_processor.vllm_config.model_config.served_model_name
        engine.stat_logger = EngineMetrics(lambda: engine.stats(), name)

    def _requests(
        self,
        build: Callable[..., R],
        batch: list[Any],
        params: tuple[str, Any],
        priority: Any,
        tokenization: Any,
        adapter: Any,
    ) -> list[R]:
        """Builds one request for each prompt. `params` is the name of the parameters' argument, and its value."""
        given = params, ("priority", priority or 0), ("lora_request", adapter)
        rows = zip(batch, *(_broadcast(field, value, len(batch)) for field, value in given), strict=True)
        requests = []
        for index, (prompt, own_params, own_priority, own_adapter) in enumerate(rows):
            with naming_item(item_name(prompt, "Prompt", index), len(batch)):
                requests.append(
                    build(str(next(self._ids)), prompt, own_params, own_priority, tokenization, own_adapter)
                )
        return requests

    def _run(self, requests: list[R], use_tqdm: bool | Callable[..., Any]) -> list[Any]:
        """Runs the requests to the end. It empties the list, so that each request is freed as soon as it finishes."""
        if self._stepped:
            raise RuntimeError("llm_engine has unfinished requests: step it until they finish, or abort them.")
        by_id, tokens = {request.id: request for request in requests}, 0
        results = dict.fromkeys(by_id)
        requests.clear()
        bar = _progress_bar(use_tqdm, len(by_id)) if use_tqdm else None
        with (
            nullcontext() if bar is None else bar,
            self._locked(),
            closing(self._engine.run(by_id.values())) as outputs,
        ):
            for output in outputs:
                results[output.request_id] = output
                tokens += by_id.pop(output.request_id).generated
                if bar is None:
                    continue
                if tokens and (seconds := bar.format_dict["elapsed"]):
                    bar.set_postfix_str(f"{tokens / seconds:.0f} tokens/s", refresh=False)
                bar.update()
        return list(results.values())

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Locks the engine against other threads, and refuses a re-entrant call, which would deadlock."""
        if (caller := threading.get_ident()) in self._callers:
            raise RuntimeError("A logits processor or latent function cannot call its own LLM: load a second one.")
        try:
            self._callers.add(caller)
            with self._lock:
                yield
        finally:
            self._callers.discard(caller)


def _progress_bar(use_tqdm: bool | Callable[..., Any], total: int) -> Any:
    """A progress bar. `tqdm.auto` is slow to import, and differs from the plain one only under IPython."""
    if not callable(use_tqdm):
        use_tqdm = import_module("tqdm.auto" if "IPython" in sys.modules else "tqdm").tqdm
    return use_tqdm(total=total, unit="prompt", disable=False)


def _beam_search_output(result: RequestOutput, tokenizer: Tokenizer | None, skips_special: bool) -> BeamSearchOutput:
    prompt_text = None if tokenizer is None else tokenizer.decode(result.prompt_token_ids, skips_special)
    return BeamSearchOutput(
        [
            BeamSearchSequence(
                tokens=[*result.prompt_token_ids, *output.token_ids],
                logprobs=output.logprobs or [],
                lora_request=result.lora_request,
                cum_logprob=output.cumulative_logprob or 0.0,
                text=None if prompt_text is None else prompt_text + output.text,
                finish_reason=output.finish_reason,
                stop_reason=output.stop_reason,
            )
            for output in result.outputs
        ]
    )


def _with_negative_chats(params: Any, chat: Conversation) -> Any:
    """Has a `negative_prompt` that is a list of messages rendered with the options of `chat`."""
    if isinstance(params, list | tuple):
        return [_with_negative_chats(each, chat) for each in params]
    if not isinstance(params, SamplingParams) or not Conversation.are_messages(params.negative_prompt):
        return params
    return replace(params, negative_prompt=replace(chat, messages=params.negative_prompt))


def _with_image_options(prompt: Mapping[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    return {**prompt, "mm_processor_kwargs": options | (prompt.get("mm_processor_kwargs") or {})}


def _gather(prompts: Any, **keywords: Any) -> list[Any]:
    """Lists the prompts, from whichever one of the prompt arguments was given."""
    given = {name: value for name, value in {"prompts": prompts, **keywords}.items() if value is not None}
    if len(given) != 1:
        raise InvalidInputError("Pass exactly one of prompts, prompt_embeds and prompt_token_ids.", "prompts")
    ((name, value),) = given.items()
    return [prompt if name == "prompts" else {name: prompt} for prompt in split_prompts(value)]


def _broadcast(field: str, value: Any, count: int) -> list[Any]:
    """Broadcasts one value to `count` prompts, or checks that a list has one value for each."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise InvalidInputError(f"{field} has {len(value)} items for {count} prompts: pass one, or one each.", field)
    return list(value)
