"""The request bodies of the OpenAI-compatible routes.

`CompletionBody` and `ChatBody` are vLLM's `CompletionRequest` and `ChatCompletionRequest`. Prompts and tensors are not
validated here, but by the one parser in `prompts/`.
"""

import functools
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, Field, SkipValidation, StrictInt, model_validator

from spanwise.sampling_params import MAX_LAYERS, unsupported_defaults
from spanwise.server.http import limits
from spanwise.server.http.errors import RefusedFieldError
from spanwise.steering import MAX_EDITS
from spanwise.utils import checks
from spanwise.utils.logs import warn_once

T = TypeVar("T")
MAX_LOGGED_FIELDS = 16  # of one body

# These types stop at their first bad item, since an error takes a kilobyte and a body may hold millions of items.
Items = Annotated[list[T], Field(fail_fast=True)]
Biases = Annotated[dict[str, float], Field(fail_fast=True)]

Prompts = Annotated[
    SkipValidation[str | list[str] | list[int] | list[list[int]] | None],
    Field(description="A string, strings, token ids or lists of token ids."),
]
Tensors = Annotated[
    SkipValidation[str | list[str] | list[list[float]] | list[list[list[float]]] | None],
    Field(description="[T, H] embeddings: base64 of torch.save, .npy or safetensors bytes, or a JSON list."),
]
Messages = SkipValidation[list[dict[str, Any]]]
Ids = Annotated[list[StrictInt], Field(max_length=limits.MAX_LISTED_IDS, fail_fast=True)]

GENERATION_TENSORS = dict.fromkeys(("hidden_states", "hidden_layers", "attention_layers", "attention_last"))
BEFORE_TOKENS = dict.fromkeys(("latent_steps", "latent_input", "latent_top_k", "guidance_scale", "negative_prompt"))
"""Both hold fields of generation that only some routes take. The others refuse them."""

OPENAI_HARMLESS = frozenset(
    {"metadata", "store", "service_tier", "safety_identifier"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)


class Fields(BaseModel):
    """A body, or an object within one. Null means the default, and an unknown field is logged once and ignored."""

    refused: ClassVar[dict[str, Any]] = {}
    """Fields that would change the result but are not supported. Each is accepted only as null or the value here."""
    harmless: ClassVar[frozenset[str]] = frozenset()
    """Fields of the original API that cannot change the result, and so are ignored without a word."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name, accepted in cls.refused.items():
            if given.get(name, accepted) != accepted:
                raise RefusedFieldError(name)
        known = _known_fields(cls)
        for name in islice((name for name in given if name not in known), MAX_LOGGED_FIELDS):
            warn_once("The request field %r is unknown, and is ignored.", str(name)[:100])
        return given


@functools.cache
def _known_fields(schema: type[Fields]) -> frozenset[Any]:
    aliases = (field.validation_alias for field in schema.model_fields.values())
    others = (name for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices)
    return schema.harmless.union(schema.refused, schema.model_fields, others)


class Body(Fields):
    """The base of every request body."""

    refused = {name: {} for name in ("mm_processor_kwargs", "multi_modal_data", "media_io_kwargs")}
    harmless = frozenset({"user"})

    model: str | None = None


class ProcessorCall(BaseModel):
    """A logits processor that the operator registered, and the arguments of its factory."""

    name: str = Field(validation_alias=AliasChoices("name", "qualname"))
    args: list[Any] | dict[str, Any] | None = None
    kwargs: dict[str, Any] | None = None


class SteeringFields(BaseModel):
    """One edit of the residual stream: the arguments of `Steering`."""

    vector: Annotated[
        SkipValidation[str | list[float] | list[list[float]]],
        Field(description="[H] or [positions, H]: base64 of torch.save, .npy or safetensors bytes, or a JSON list."),
    ]
    layer: StrictInt
    scale: float = 1.0
    mode: Literal["add", "project_out", "replace"] = "add"
    positions: Literal["all", "prompt", "output"] | Ids = "all"
    before_norm: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, fields: Any) -> Any:
        for name in fields if isinstance(fields, dict) else ():
            checks.choice("each key", name, cls.model_fields)
        return fields


Edits = Annotated[list[SteeringFields], Field(max_length=MAX_EDITS, fail_fast=True)]


class StreamOptions(Fields):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class TokenizationFields(BaseModel):
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None


class TemplateFields(BaseModel):
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Items[dict[str, Any]] | None = None
    tools: Items[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None


class CommonSamplingFields(BaseModel):
    """The sampling parameters that every generating route takes."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    thinking_token_budget: int | None = None
    allowed_token_ids: Ids | None = None
    bad_words: list[Annotated[str, Field(max_length=limits.MAX_BAD_WORD_CHARACTERS)]] | None = Field(
        None, max_length=limits.MAX_BAD_WORDS
    )
    stop_token_ids: Ids | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    steering: Edits | None = None
    latent_steps: int | None = None
    latent_input: Literal["hidden", "soft"] | None = None
    latent_top_k: int | None = None
    guidance_scale: float | None = None
    negative_prompt: Any = Field(None, description='A string, token ids, messages or {"prompt_embeds": ...}.')


class SamplingFields(CommonSamplingFields):
    """The fields that are passed to `SamplingParams`, unchanged but for the tensors in them."""

    n: int | None = None
    best_of: int | None = None
    stop: str | Items[str] | None = None
    logprob_token_ids: Ids | None = None
    hidden_states: Literal["last", "all"] | None = None
    hidden_layers: list[int] | None = Field(None, max_length=MAX_LAYERS)
    attention_layers: list[int] | None = Field(None, max_length=MAX_LAYERS)
    attention_last: int | None = None
    spaces_between_special_tokens: bool | None = None
    skip_reading_prefix_cache: bool | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    length_norm: Literal["total", "output"] | None = None
    early_stopping: bool | Literal["never"] | None = None


class GenerationBody(Body, TokenizationFields, SamplingFields):
    refused = {
        **Body.refused,
        **unsupported_defaults(),
        **{"suffix": "", "functions": [], "modalities": ["text"], "detokenize": True},
        **{"routed_experts_prompt_start": 0, "return_token_offsets": False, "return_prompt_text": False},
        **dict.fromkeys(("audio", "moderation", "guided_decoding", "kv_transfer_params", "ec_transfer_params")),
    }
    harmless = Body.harmless | OPENAI_HARMLESS | {"prediction", "session_id", "guided_decoding_backend"}

    max_tokens: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: Biases | None = None
    logits_processors: list[str | ProcessorCall] = Field([], max_length=limits.MAX_PROCESSORS)
    vllm_xargs: dict[str, Any] | None = Field(None, validation_alias=AliasChoices("vllm_xargs", "extra_args"))
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    priority: int = 0
    cache_salt: str | None = Field(None, min_length=1, max_length=limits.MAX_SALT_CHARACTERS)
    request_id: str | None = Field(None, max_length=limits.MAX_ID_CHARACTERS)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    encoding_format: Literal["float", "base64"] = Field(
        "float", description="How hidden states and attention maps come back."
    )


class CompletionBody(GenerationBody):
    prompt: Prompts = None
    prompt_embeds: Tensors = None
    logprobs: int | None = None


class GenerateBody(CompletionBody):
    prompt_token_ids: Ids | None = None


class ChatBody(GenerationBody, TemplateFields):
    refused = GenerationBody.refused | {"function_call": "none"}

    messages: Messages
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    prompt_embeds: Any = Field(None, description="Refused: send them as a content part.")
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    web_search_options: Any = Field(None, description="Skipped: the server runs no tools.")


class ChatBatchBody(ChatBody):
    refused = ChatBody.refused | {"stream": False, "n": 1}

    messages: Annotated[SkipValidation[list[Any]], Field(description="A list of conversations.")]


class LabelScoresBody(Body):
    refused = Body.refused | GENERATION_TENSORS | BEFORE_TOKENS

    query: SkipValidation[str | list[int]]
    items: SkipValidation[list[str] | list[list[int]]]
    label_token_ids: Ids = Field(min_length=1, description="The first is the one that is scored.")
    apply_softmax: bool = Field(True, description="Whether the probability is among the labels, or among all tokens.")
    item_first: bool = False
    steering: Edits | None = None
    add_special_tokens: bool = True
    priority: int = 0
    cache_salt: str | None = Field(None, min_length=1, max_length=limits.MAX_SALT_CHARACTERS)
    request_id: str | None = Field(None, max_length=limits.MAX_ID_CHARACTERS)


class TranslatedBody(Body, CommonSamplingFields):
    """The fields that the Responses and Messages APIs pass to a chat body unchanged."""

    refused = GenerationBody.refused | GENERATION_TENSORS | {"n": 1, "use_beam_search": False}
    harmless = Body.harmless | {"session_id"}

    stream: bool = False
    include_reasoning: bool = True
    vllm_xargs: dict[str, Any] | None = None
    logit_bias: Biases | None = None
    logits_processors: Items[str | ProcessorCall] = []
    structured_outputs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    priority: int = 0
    cache_salt: str | None = None
    request_id: str | None = None


class TranslatedChat(ChatBody):
    """A chat body that was translated from the Responses or Messages API."""

    format_field: str
    """That API's name for `response_format`, for error messages."""


class UnloadAdapterBody(Body):
    lora_name: str


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: str = Field(min_length=1)
    load_inplace: bool = Field(False, description="Replace the adapter that has this name.")


class TokenizeBody(Body, TokenizationFields, TemplateFields):
    prompt: SkipValidation[str | list[int] | None] = None
    messages: Messages | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: Ids


class UnembedBody(Body):
    states: Annotated[SkipValidation[str | list[Any]], Field(description="[..., H] hidden states, as prompt_embeds.")]
    norm: bool = False
    encoding_format: Literal["float", "base64"] = "float"


class LoadWeightsBody(Body):
    weights: Annotated[dict[str, Any], Field(description="Tensors, as prompt_embeds, by their names in Transformers.")]
