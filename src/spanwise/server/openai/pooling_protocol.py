"""The request bodies of the pooling routes. `EmbeddingBody` is vLLM's `EmbeddingRequest`."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, StrictInt, model_validator

from spanwise.pooling_params import SCORE_OPTIONS
from spanwise.sampling_params import MAX_LAYERS
from spanwise.server.http import limits
from spanwise.server.openai.protocol import (
    GENERATION_TENSORS,
    LATENT_AND_GUIDANCE,
    Body,
    Edits,
    Items,
    Messages,
    Prompts,
    TemplateFields,
    Tensors,
    TokenizationFields,
)
from spanwise.server.openai.scene_protocol import SceneData


class PoolingFields(Body, TokenizationFields):
    # The first rows are fields that only some of the routes take.
    refused = Body.refused | {
        **dict.fromkeys(("dimensions", "output_dimension", "task", "input_type", "aggregation_strategy")),
        **dict.fromkeys(("instruction", "messages")),
        **GENERATION_TENSORS | LATENT_AND_GUIDANCE,
        **dict.fromkeys(("max_tokens_per_query", "max_tokens_per_doc"), 0),
        "encoding_format": "float",
        # vLLM's.
        **dict.fromkeys(("step_tag_id", "returned_token_ids", "max_length", "pad_prompt_tokens", "do_lower_case")),
        **{"extra_kwargs": {}, "late_chunking_params": None},
        # Cohere's.
        **dict.fromkeys(("texts", "images", "inputs")),
        **{"embedding_types": ["float"], "output_dtype": "float", "rank_fields": ["text"], "max_chunks_per_doc": 1},
        # Jina's.
        **dict.fromkeys(("late_chunking", "return_multivector", "return_tokenized_input", "return_embeddings"), False),
        **{"embedding_type": "float", "max_doc_length": None},
        # Those of Text Embeddings Inference and sentence-transformers.
        **{"raw_scores": False, "truncation_direction": None, "prompt": None, "truncate_dim": None},
    }
    harmless = Body.harmless | {"additional_data"}

    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "activation", "softmax", "normalized")
    )
    normalize: Any = Field(None, description="Refused: send use_activation.")
    padding: Literal[False, "do_not_pad"] | None = None
    """Inputs are never padded, so this can only turn padding off."""
    truncate: bool | Literal["NONE", "START", "END"] | None = Field(
        None,
        validation_alias=AliasChoices("truncate", "truncation"),
        description="Whether to cut a text that is too long, or which end to cut off.",
    )
    prompt_name: str | None = None
    steering: Edits | None = None
    skip_reading_prefix_cache: bool | None = None
    priority: int = 0
    cache_salt: str | None = Field(None, min_length=1, max_length=limits.MAX_SALT_CHARACTERS)
    request_id: str | None = Field(None, max_length=limits.MAX_ID_CHARACTERS)


def _refused_except(base: type[Body], *taken: str) -> dict[str, Any]:
    return {name: accepted for name, accepted in base.refused.items() if name not in taken}


class ClassifyBody(PoolingFields, TemplateFields):
    refused = _refused_except(PoolingFields, "messages", "hidden_layers") | {"task": "classify"}

    input: Prompts = None
    """One input or several."""
    prompt_embeds: Tensors = None
    """Further inputs, which come before those in `input`."""
    messages: Messages | None = None
    """A conversation, in place of `input`."""
    hidden_layers: list[int] | None = Field(None, max_length=MAX_LAYERS)


class TensorsBody(ClassifyBody):
    refused = _refused_except(ClassifyBody, "dimensions", "output_dimension", "task", "input_type", "encoding_format")

    dimensions: int | None = Field(None, validation_alias=AliasChoices("dimensions", "output_dimension"))
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    """JSON numbers, base64, or a binary body. With "bytes", a `metadata` header gives its layout."""
    embed_dtype: Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"] = "float32"
    """The dtype of the values in base64 or bytes."""
    endianness: Literal["native", "little", "big"] = "native"
    """The byte order of the values in base64 or bytes."""
    input_type: str | None = Field(None, description='What the texts are, such as "query" or "document".')
    task: str | None = Field(None, description="On /pooling, the pooling task. Elsewhere, Jina's name for input_type.")


class LateChunking(BaseModel):
    chunk_size: StrictInt = Field(ge=1, lt=1 << 63, description="In tokens.")

    @model_validator(mode="before")
    @classmethod
    def _has_no_other_key(cls, fields: Any) -> Any:
        """`extra="forbid"` would make an error for each of them, however many."""
        if isinstance(fields, dict) and fields.keys() - {"chunk_size"}:
            raise ValueError("its only key is chunk_size")
        return fields


class EmbeddingBody(TensorsBody):
    refused = _refused_except(TensorsBody, "late_chunking_params")

    late_chunking_params: LateChunking | None = None
    """Gives a vector for each chunk of a text, after the model has read the whole text."""


class CohereEmbedBody(PoolingFields):
    refused = _refused_except(PoolingFields, "texts", "inputs", "input_type", "output_dimension", "embedding_types")

    texts: Items[str] | None = None
    """The texts to embed."""
    inputs: Items[dict[str, Any]] | None = None
    """In place of `texts`: items of the form `{"content": [{"type": "text", "text": ...}]}`."""
    input_type: str | None = None
    output_dimension: int | None = None
    """Cohere's name for the `dimensions` of /v1/embeddings."""
    embedding_types: Items[Literal["float", "base64", "binary", "ubinary"]] = Field(["float"], min_length=1)
    """The forms in which to return each embedding. The binary ones pack its signs, eight to a number."""
    max_tokens: int | None = Field(None, ge=1)
    """The most tokens of a text. A longer one is cut or refused, as `truncate` says."""


class PoolingBody(TensorsBody):
    refused = _refused_except(TensorsBody, "aggregation_strategy")

    aggregation_strategy: str | None = None
    data: SceneData | None = None
    """A scene to segment or to embed, in place of `input`."""

    @model_validator(mode="before")
    @classmethod
    def _gather_scene_options(cls, fields: Any) -> Any:
        """A scene's options belong in `data`, but are as easily written beside it."""
        if not isinstance(fields, dict) or not isinstance(data := fields.get("data"), dict):
            return fields
        names = SceneData.model_fields.keys() - cls.model_fields.keys() - data.keys()
        beside = {name: fields[name] for name in names if name in fields}
        return {name: value for name, value in fields.items() if name not in beside} | {"data": data | beside}


Texts = Annotated[Any, Field(description='A string, token ids or {"prompt_embeds": ...}, or a list of those.')]


class ScoringFields(PoolingFields):
    refused = _refused_except(PoolingFields, *SCORE_OPTIONS) | {"task": "score"}

    max_tokens_per_query: int | None = None
    """Keeps this many tokens from the start of each query. 0 is no limit."""
    max_tokens_per_doc: int | None = None
    """Keeps this many tokens from the start of each document. 0 is no limit."""
    instruction: str | None = None
    """The task, for a reranker whose template takes one."""
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class ScoreBody(ScoringFields):
    text_1: Texts = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    """One query, or one for each document."""
    text_2: Texts = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))
    """The documents."""


class RerankBody(ScoringFields):
    query: Texts
    """One query."""
    documents: Texts
    """The documents to rank."""
    top_n: int = Field(0, ge=0, validation_alias=AliasChoices("top_n", "top_k"))
    """How many of the best documents to return. 0 is all."""
    return_documents: bool = True
    """Whether each result repeats its document's text."""
