"""vLLM's IO processor plugin for Prithvi: a scene goes into `LLM.encode`, and its mask comes out."""

import base64
import contextlib
import json
import shutil
import urllib.request
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from spanwise.compat.images import FETCH_SECONDS
from spanwise.core.errors import InvalidInputError
from spanwise.geo.request import SceneFiles, SceneRequest, unknown_fields
from spanwise.geo.result import SceneResult
from spanwise.geo.running import map_scene
from spanwise.loading.pooler import Pooler
from spanwise.outputs import PoolingOutput, PoolingRequestOutput
from spanwise.pooling_params import PoolingParams


@dataclass(kw_only=True)
class SceneOutput(SceneResult):
    """The fields of the HTTP reply. Each file is in base64, or is a path if `data_format` says so."""

    data: str
    data_format: str
    type: str
    format: str = "tiff"
    probabilities: str | None = None
    preview: str | None = None
    polygons: dict[str, Any] | str | None = None


def encode_scene(
    prompt: Mapping[str, Any], task: str | None, params: PoolingParams, pooler: Pooler, encode: Callable[..., list[Any]]
) -> Any:
    """`prompt` has the fields of the HTTP form, or holds them as its "data". Paths and URLs are the script's own."""
    is_wrapped = prompt.keys() == {"data"} and isinstance(prompt["data"], Mapping)
    request, name = _request(dict(prompt["data"] if is_wrapped else prompt)), uuid.uuid4().hex
    if not (folder := Path(request.out_path or ".").absolute()).is_dir():
        raise InvalidInputError("out_path must be a folder that exists.", "out_path")

    def encode_tiles(tiles: list[Any], own: PoolingParams) -> list[Any]:
        return encode(tiles, replace(params, task=own.task))

    with contextlib.ExitStack() as closing:
        files = SceneFiles(request, task, closing)
        result = map_scene(pooler, files.sources(Path, _fetch), files.outputs["data"], files.options, encode_tiles)
        if task == "embed":
            return PoolingRequestOutput(name, PoolingOutput(np.array(result.embedding, np.float32)), [])  # type: ignore[arg-type]
        outputs: dict[str, Any] = files.move_outputs(folder) if request.out_data_format == "path" else _inline(files)
    form = request.out_data_format
    return PoolingRequestOutput(name, SceneOutput(**vars(result), **outputs, data_format=form, type=form), [])


def _request(fields: dict[str, Any]) -> SceneRequest:
    if unknown := unknown_fields(fields):
        known = ", ".join(SceneRequest.model_fields)
        raise InvalidInputError(f"A scene has the unknown field {unknown[0]}: use {known}.", "data")
    try:
        return SceneRequest.model_validate_json(json.dumps(fields, default=str))  # paths and dates become text
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidInputError(f"{first['loc'][0]} is not valid: {first['msg']}.", str(first["loc"][0])) from None


def _fetch(url: str, copy: Path) -> None:
    try:
        with urllib.request.urlopen(url, timeout=FETCH_SECONDS) as reply, copy.open("wb") as file:
            shutil.copyfileobj(reply, file)
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"data cannot be fetched ({error}): check its URL.", "data") from error


def _inline(files: SceneFiles) -> dict[str, Any]:
    contents = ((name, path.read_bytes()) for name, path in files.outputs.items())
    return {name: json.loads(own) if name == "polygons" else base64.b64encode(own).decode() for name, own in contents}
