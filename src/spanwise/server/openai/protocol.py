"""The request bodies of the OpenAI-compatible routes.

`CompletionBody` and `ChatBody` are vLLM's `CompletionRequest` and `ChatCompletionRequest`. Prompts and tensors are not
validated here, but by the one parser in `prompts/`.

A field's docstring is its text in /docs. One without takes that of its namesake: see `api_reference/schemas.py`.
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
LATENT_AND_GUIDANCE = dict.fromkeys(
    ("latent_steps", "latent_input", "latent_top_k", "guidance_scale", "negative_prompt")
)
"""These two hold fields of generation that only some routes take. The others refuse them."""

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
    """A model or adapter that /v1/models lists. The default is the first model that suits the route."""


class ProcessorCall(BaseModel):
    """A logits processor that the operator registered, and the arguments of its factory."""

    name: str = Field(validation_alias=AliasChoices("name", "qualname"))
    """Its registered name. "dry" is built in."""
    args: list[Any] | dict[str, Any] | None = None
    """Positional arguments, or keyword arguments as an object."""
    kwargs: dict[str, Any] | None = None
    """Keyword arguments."""


class SteeringFields(BaseModel):
    """One edit of the residual stream: the arguments of `Steering`."""

    vector: Annotated[
        SkipValidation[str | list[float] | list[list[float]]],
        Field(description="[H] or [positions, H]: base64 of torch.save, .npy or safetensors bytes, or a JSON list."),
    ]
    layer: StrictInt
    """The layer whose input is edited, numbered as in `hidden_layers`."""
    scale: float = 1.0
    """Multiplies the vector."""
    mode: Literal["add", "project_out", "replace"] = "add"
    """Whether to add the vector to the state, take its direction out of the state, or replace the state with it."""
    positions: Literal["all", "prompt", "output"] | Ids = "all"
    """Which positions are edited. A list counts from the prompt's start or, if negative, back from its end."""
    before_norm: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, fields: Any) -> Any:
        for name in fields if isinstance(fields, dict) else ():
            if name not in cls.model_fields:
                raise ValueError(f"an edit has the unknown key {checks.shown(name)}: use {', '.join(cls.model_fields)}")
        return fields


Edits = Annotated[list[SteeringFields], Field(max_length=MAX_EDITS, fail_fast=True)]


class StreamOptions(Fields):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool | None = None
    """Ends the stream with a chunk that has only `usage`."""
    continuous_usage_stats: bool | None = None
    """With `include_usage`, puts `usage` in every chunk."""


class TokenizationFields(BaseModel):
    add_special_tokens: bool | None = None
    """Whether to add tokens such as BOS. By default they are added to text, and not to messages."""
    truncate_prompt_tokens: int | None = None
    """Cuts a longer prompt to this many tokens. -1 keeps the most that fit."""
    truncation_side: Literal["left", "right"] | None = None
    """The end that `truncate_prompt_tokens` cuts off."""


class TemplateFields(BaseModel):
    add_generation_prompt: bool | None = None
    """Whether the template opens the assistant's turn. By default it does, but not on the pooling routes."""
    continue_final_message: bool = False
    """Leaves the last message open, so that the model continues it."""
    chat_template: str | None = None
    """A Jinja template in place of the model's. The server needs `--trust-request-chat-template`."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the chat template, such as `{"enable_thinking": false}`."""
    documents: Items[dict[str, Any]] | None = None
    """Passed to a chat template that cites documents, usually each with a `title` and a `text`."""
    tools: Items[dict[str, Any]] | None = None
    """The functions that the model may call: `{"type": "function", "function": {"name", "parameters", ...}}`."""
    reasoning_effort: str | None = None
    """Passed to the chat template, such as "low" or "high". "none" turns thinking off."""
    verbosity: str | None = None
    """Passed to the chat template."""


class CommonSamplingFields(BaseModel):
    """The sampling parameters that every generating route takes."""

    temperature: float | None = None
    """From 0, which is greedy, to 2. Like the other sampling fields, it defaults to the model's generation config."""
    top_p: float | None = None
    """Samples from the likeliest tokens whose probabilities add up to this."""
    top_k: int | None = None
    """Samples from this many of the likeliest tokens. 0 or -1 turns it off."""
    min_p: float | None = None
    """Drops tokens whose probability is under this fraction of the likeliest one's."""
    seed: int | None = None
    """Makes sampling repeatable. Sample i uses `seed + i`."""
    presence_penalty: float | None = None
    """From -2 to 2. It is subtracted from the logit of each token that the output already has."""
    frequency_penalty: float | None = None
    """From -2 to 2. It is subtracted from a token's logit once for each time that the output has it."""
    repetition_penalty: float | None = None
    """Above 1, makes the tokens of the prompt and the output less likely."""
    ignore_eos: bool | None = None
    """Goes on after an end-of-sequence token."""
    min_tokens: int | None = None
    """Nothing stops the output before it has this many tokens."""
    thinking_token_budget: int | None = None
    allowed_token_ids: Ids | None = None
    """The only tokens that may be generated."""
    bad_words: list[Annotated[str, Field(max_length=limits.MAX_BAD_WORD_CHARACTERS)]] | None = Field(
        None, max_length=limits.MAX_BAD_WORDS
    )
    """Words that the output may not contain."""
    stop_token_ids: Ids | None = None
    """Tokens that end the output."""
    skip_special_tokens: bool | None = None
    """Whether to leave special tokens out of the text. The default is true."""
    include_stop_str_in_output: bool | None = None
    """Keeps the stop string at the end of the text."""
    steering: Edits | None = None
    """Edits of the residual stream, for this request alone."""
    latent_steps: int | None = None
    """How many positions come between the prompt and the first token, each fed by the one before it."""
    latent_input: Literal["hidden", "soft"] | None = None
    """A latent step's input: the last final hidden state, or a mix of the likeliest tokens' embeddings."""
    latent_top_k: int | None = None
    guidance_scale: float | None = None
    negative_prompt: Any = Field(None, description='A string, token ids, messages or {"prompt_embeds": ...}.')
    """What `guidance_scale` pushes away from. The default is the prompt's last position alone."""


class SamplingFields(CommonSamplingFields):
    """The fields that are passed to `SamplingParams`, unchanged but for the tensors in them."""

    n: int | None = None
    """How many outputs each prompt gets. The default is 1."""
    best_of: int | None = None
    """Draws this many samples, or searches this many beams, and returns the best `n`."""
    stop: str | Items[str] | None = None
    """The output ends before the first of these strings."""
    logprob_token_ids: Ids | None = None
    """Up to 128 tokens whose logprobs are reported in place of the likeliest ones'."""
    hidden_states: Literal["last", "all"] | None = None
    """Returns the hidden states of the last position, or of all positions."""
    hidden_layers: list[int] | None = Field(None, max_length=MAX_LAYERS)
    """Returns the inputs of these layers as `hidden_states`. One past the last gives the final hidden states."""
    attention_layers: list[int] | None = Field(None, max_length=MAX_LAYERS)
    """Returns these layers' attention probabilities as `attentions`."""
    attention_last: int | None = None
    spaces_between_special_tokens: bool | None = None
    """Whether to put spaces around special tokens in the text. The default is true."""
    skip_reading_prefix_cache: bool | None = None
    """Computes the whole prompt, even if it is in the prefix cache."""
    use_beam_search: bool | None = None
    """Searches `best_of` beams, or else `n`, instead of sampling."""
    length_penalty: float | None = None
    """A beam's score is its logprob divided by its length to this power. The default is 1."""
    length_norm: Literal["total", "output"] | None = None
    early_stopping: bool | Literal["never"] | None = None
    """Once enough beams have ended, true stops. False goes on while one is better, and "never" while one could be."""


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
    """The most tokens to generate. The default is 16 for a completion, and the rest of the context for a chat."""
    prompt_logprobs: int | None = None
    """Scores the prompt's tokens, each with this many of the likeliest alternatives. -1 is all."""
    logit_bias: Biases | None = None
    """Maps token ids to numbers from -100 to 100, which are added to their logits."""
    logits_processors: list[str | ProcessorCall] = Field([], max_length=limits.MAX_PROCESSORS)
    """Processors that the server has registered, each as a name or with arguments. They run in this order."""
    vllm_xargs: dict[str, Any] | None = Field(None, validation_alias=AliasChoices("vllm_xargs", "extra_args"))
    """Becomes `SamplingParams.extra_args`, which logits processors can read."""
    response_format: dict[str, Any] | None = None
    """Constrains the output. Its `type` is "text", "json_object", "json_schema" or "structural_tag"."""
    structured_outputs: dict[str, Any] | None = None
    """Constrains the output by one of `json`, `json_object`, `regex`, `choice`, `grammar` and `structural_tag`."""
    guided_json: dict[str, Any] | str | None = None
    """Deprecated alias of `structured_outputs.json`."""
    guided_regex: str | None = None
    """Deprecated alias of `structured_outputs.regex`."""
    guided_choice: Items[str] | None = None
    """Deprecated alias of `structured_outputs.choice`."""
    guided_grammar: str | None = None
    """Deprecated alias of `structured_outputs.grammar`."""
    guided_whitespace_pattern: str | None = None
    """Deprecated alias of `structured_outputs.whitespace_pattern`."""
    structural_tag: dict[str, Any] | str | None = None
    """Deprecated alias of `structured_outputs.structural_tag`."""
    stream: bool = False
    """Sends the output in pieces, as it is generated."""
    stream_options: StreamOptions | None = None
    """What a stream says about usage. It needs `stream`."""
    echo: bool = False
    """Puts the prompt before the output. In a chat, that is the last message, if it has the reply's role."""
    priority: int = 0
    """Lower runs first, and may preempt other requests."""
    cache_salt: str | None = Field(None, min_length=1, max_length=limits.MAX_SALT_CHARACTERS)
    """Requests with different salts share nothing in the prefix cache."""
    request_id: str | None = Field(None, max_length=limits.MAX_ID_CHARACTERS)
    """Names the response, and the request in the log. An `X-Request-Id` header wins over it."""
    return_token_ids: bool = False
    """Adds the token ids of the prompt and the output to the response."""
    return_tokens_as_token_ids: bool | None = None
    """Writes the tokens in logprobs as `token_id:N`."""
    encoding_format: Literal["float", "base64"] = Field(
        "float", description="How hidden states and attention maps come back."
    )


class CompletionBody(GenerationBody):
    prompt: Prompts = None
    """One prompt or several."""
    prompt_embeds: Tensors = None
    """Further prompts, which come before those in `prompt`."""
    logprobs: int | None = None
    """Scores the generated tokens, each with this many of the likeliest alternatives. -1 is all."""


class GenerateBody(CompletionBody):
    prompt_token_ids: Ids | None = None
    """The prompt as token ids, in place of `prompt`."""


class ChatBody(GenerationBody, TemplateFields):
    refused = GenerationBody.refused | {"function_call": "none"}

    messages: Messages
    """The conversation. Each message has a `role`, and a `content` of text or of parts such as images."""
    max_completion_tokens: int | None = None
    """OpenAI's newer name for `max_tokens`, over which it wins."""
    logprobs: bool = False
    """Returns the logprob of each generated token."""
    top_logprobs: int = 0
    """With `logprobs`, how many of the likeliest tokens to report at each position. -1 is all."""
    prompt_embeds: Any = Field(None, description="Refused: send them as a content part.")
    tool_choice: str | dict[str, Any] | None = None
    """ "auto", "none", "required", or an object that names a tool or the allowed tools."""
    parallel_tool_calls: bool = True
    """Whether a reply may call several tools."""
    include_reasoning: bool = True
    """Whether the response holds the model's reasoning."""
    web_search_options: Any = Field(None, description="Skipped: the server runs no tools.")


class ChatBatchBody(ChatBody):
    refused = ChatBody.refused | {"stream": False, "n": 1}

    messages: Annotated[SkipValidation[list[Any]], Field(description="A list of conversations.")]


class LabelScoresBody(Body):
    refused = Body.refused | GENERATION_TENSORS | LATENT_AND_GUIDANCE

    query: SkipValidation[str | list[int]]
    """Text or token ids, which each item follows."""
    items: SkipValidation[list[str] | list[list[int]]]
    """The texts, or lists of token ids, to score."""
    label_token_ids: Ids = Field(min_length=1, description="The first is the one that is scored.")
    """The labels' tokens."""
    apply_softmax: bool = Field(True, description="Whether the probability is among the labels, or among all tokens.")
    item_first: bool = False
    """Puts each item before the query."""
    steering: Edits | None = None
    add_special_tokens: bool = True
    """Whether to add tokens such as BOS to the query."""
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
    """The name that requests give as `model` to use the adapter."""


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: str = Field(min_length=1)
    """The adapter's folder on the server, or its name on the Hub."""
    load_inplace: bool = Field(False, description="Replace the adapter that has this name.")


class TokenizeBody(Body, TokenizationFields, TemplateFields):
    prompt: SkipValidation[str | list[int] | None] = None
    """Text or token ids, in place of `messages`."""
    messages: Messages | None = None
    return_token_strs: bool = False
    """Also returns each token as the vocabulary spells it."""


class DetokenizeBody(Body):
    tokens: Ids
    """The token ids to decode."""


class UnembedBody(Body):
    states: Annotated[SkipValidation[str | list[Any]], Field(description="[..., H] hidden states, as prompt_embeds.")]
    norm: bool = False
    """Applies the model's final norm first, which the input of a layer needs."""
    encoding_format: Literal["float", "base64"] = "float"
    """Whether the logits come as nested lists, or as base64 of a .npy file."""


class LoadWeightsBody(Body):
    weights: Annotated[dict[str, Any], Field(description="Tensors, as prompt_embeds, by their names in Transformers.")]
