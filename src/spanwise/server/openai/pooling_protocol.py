"""The request bodies of the pooling routes. `EmbeddingBody` is vLLM's `EmbeddingRequest`."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, Field

from spanwise.server.http import limits
from spanwise.server.openai.protocol import Body, Messages, Prompts, TemplateFields, Tensors, TokenizationFields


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
