"""The request and the reply of the form of /pooling that takes a scene."""

from typing import Any, Literal

from pydantic import BaseModel, Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from spanwise.geo.request import SceneRequest, unknown_fields
from spanwise.geo.result import ClassArea


class SceneData(SceneRequest):
    """A satellite scene to segment or to embed. The reply warns of any field that is not known."""

    _unknown: list[str] = PrivateAttr([])

    @model_validator(mode="wrap")
    @classmethod
    def _note_unknown(cls, fields: Any, validate: ModelWrapValidatorHandler["SceneData"]) -> "SceneData":
        data = validate(fields)
        data._unknown = unknown_fields(fields) if isinstance(fields, dict) else []
        return data

    @property
    def warnings(self) -> list[str]:
        return [f"The field {name} in data is unknown, and was ignored." for name in self._unknown]


class SceneOutputs(BaseModel):
    """Each file is in base64, or is a path if out_data_format says so."""

    data: str = Field(description="The GeoTIFF of the mask, or of the embeddings.")
    data_format: Literal["b64_json", "path"] = Field(description="The request's out_data_format.")
    type: Literal["b64_json", "path"] = Field(description="The same as data_format.")
    format: Literal["tiff"] = Field(description="The format of data.")
    request_id: str = Field(description="The request's id.")
    probabilities: str | None = Field(None, description="If asked for: a GeoTIFF with a band for each class.")
    preview: str | None = Field(None, description="If asked for: a PNG of the mask over the scene.")
    polygons: dict[str, Any] | str | None = Field(None, description="If asked for: GeoJSON itself, or its path.")
    summary: str = Field(description="Which bands, scale and dates were used, and which were guesses.")
    warnings: list[str] = Field(description="Reasons to doubt the result, such as implausible reflectance.")
    classes: list[ClassArea] = Field(description="Each class's name, colour and area.")
    embedding: list[float] | None = Field(description="For an embedding task: the mean of the scene's patches.")


class SceneReply(BaseModel):
    """The reply to a scene."""

    request_id: str = Field(description="The request's id.")
    created_at: int = Field(description="When the reply was made, in Unix seconds.")
    data: SceneOutputs = Field(description="The output files, and what is known of them.")
