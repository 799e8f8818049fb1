"""The request bodies of the OpenAI-compatible routes.

`CompletionBody`, `ChatBody` and `EmbeddingBody` are vLLM's `CompletionRequest`, `ChatCompletionRequest` and
`EmbeddingRequest`. Prompts and tensors are not validated here, but by the one parser in `prompts/`.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, Field, SkipValidation, StrictInt, model_validator

from spanwise.server.http import limits
from spanwise.server.http.errors import RefusedFieldError

T = TypeVar("T")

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


class Body(BaseModel):
    """The base of every request body. Unknown fields are ignored, and null means the default."""

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_would_be_ignored(cls, fields: Any) -> Any:
        for name, harmless in REFUSED.items() if isinstance(fields, dict) else ():
            applies = name.startswith(("mm_", "multi_modal")) or issubclass(cls, GenerationBody)
            if applies and fields.get(name) not in (None, harmless):
                raise RefusedFieldError(name)
        return fields

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class ProcessorCall(BaseModel):
    """A logits processor that the operator registered, and the arguments of its factory."""

    name: str = Field(validation_alias=AliasChoices("name", "qualname"))
    args: list[Any] | dict[str, Any] | None = None
    kwargs: dict[str, Any] | None = None


class StreamOptions(BaseModel):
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


class SamplingFields(CommonSamplingFields):
    """The fields that are passed to `SamplingParams` unchanged."""

    n: int | None = None
    best_of: int | None = None
    allowed_token_ids: Ids | None = None
    bad_words: list[Annotated[str, Field(max_length=limits.MAX_BAD_WORD_CHARACTERS)]] | None = Field(
        None, max_length=limits.MAX_BAD_WORDS
    )
    min_tokens: int | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Ids | None = None
    logprob_token_ids: Ids | None = None
    hidden_states: Literal["last", "all"] | None = None
    hidden_layers: list[int] | None = Field(None, max_length=limits.MAX_LAYERS)
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_reading_prefix_cache: bool | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    length_norm: Literal["total", "output"] | None = None
    early_stopping: bool | Literal["never"] | None = None


class GenerationBody(Body, TokenizationFields, SamplingFields):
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
    encoding_format: Literal["float", "base64"] = Field("float", description="How hidden states come back.")


REFUSED: dict[str, Any] = {
    "suffix": "",
    "functions": [],
    "modalities": ["text"],
    "flat_logprobs": False,
    **dict.fromkeys(("stream_interval", "prompt_logprob_start", "watermarking")),
    "mm_processor_kwargs": {},
    "multi_modal_data": {},
    **dict.fromkeys(("thinking_token_budget", "repetition_detection", "prompt_logprob_token_ids")),
}
"""Fields that would change the result but are not supported. Each is accepted only as null or the value given here."""


class CompletionBody(GenerationBody):
    prompt: Prompts = None
    prompt_embeds: Tensors = None
    logprobs: int | None = None


class GenerateBody(CompletionBody):
    prompt_token_ids: Ids | None = None


class ChatBody(GenerationBody, TemplateFields):
    messages: Messages
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    prompt_embeds: Any = Field(None, description="Refused: send them as a content part.")
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


class TranslatedBody(Body, CommonSamplingFields):
    """The fields that the Responses and Messages APIs pass to a chat body unchanged."""

    stream: bool = False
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


class PoolingFields(Body, TokenizationFields):
    use_activation: bool | None = None
    normalize: Any = Field(None, description="Refused: send use_activation.")
    priority: int = 0
    cache_salt: str | None = Field(None, min_length=1, max_length=limits.MAX_SALT_CHARACTERS)
    request_id: str | None = Field(None, max_length=limits.MAX_ID_CHARACTERS)


class ClassifyBody(PoolingFields, TemplateFields):
    input: Prompts = None
    prompt_embeds: Tensors = None
    messages: Messages | None = None


class EmbeddingBody(ClassifyBody):
    dimensions: int | None = None
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    embed_dtype: Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"


class SceneData(BaseModel):
    """A GeoTIFF to segment."""

    data: str
    data_format: Literal["b64_json", "path", "url"]
    out_data_format: Literal["b64_json", "path"] = "b64_json"
    indices: list[int] | None = Field(None, max_length=64)
    image_format: Literal["tiff", "tif", "geotiff", ""] | None = None
    out_path: str | None = None


class PoolingBody(EmbeddingBody):
    task: str | None = None
    data: SceneData | None = None


Texts = Annotated[Any, Field(description='A string, token ids or {"prompt_embeds": ...}, or a list of those.')]


class ScoreBody(PoolingFields):
    text_1: Texts = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: Texts = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))


class RerankBody(PoolingFields):
    query: Texts
    documents: Texts
    top_n: int = Field(0, ge=0)
