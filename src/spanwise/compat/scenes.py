"""vLLM's IO processor plugin for Prithvi: a GeoTIFF goes into `LLM.encode`, and its mask comes out."""

import base64
import contextlib
import shutil
import tempfile
import urllib.request
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spanwise.compat.images import FETCH_SECONDS
from spanwise.core.errors import InvalidInputError
from spanwise.geo import require_extra
from spanwise.geo.options import SceneOptions
from spanwise.loading.pooler import Pooler
from spanwise.outputs import PoolingRequestOutput
from spanwise.prompts.media.base64_text import decode_base64
from spanwise.utils import checks

KEYS = ("data", "data_format", "image_format", "indices", "out_data_format", "out_path")


@dataclass
class SceneOutput:
    """A mask, in vLLM's encoding. `data` is a GeoTIFF in base64, or its path."""

    data: str
    data_format: str
    type: str
    format: str = "tiff"


def segment(prompt: Mapping[str, Any], pooler: Pooler, encode: Callable[[list[Any]], list[Any]]) -> Any:
    """`prompt` has the fields of the HTTP form, or holds them as its "data". Paths and URLs are the script's own."""
    require_extra()
    from spanwise.geo.job import Job

    fields = prompt["data"] if prompt.keys() == {"data"} and isinstance(prompt["data"], Mapping) else prompt
    for name in fields:
        checks.choice("a scene's field", name, KEYS)
    checks.choice("image_format", fields.get("image_format"), (None, "", "tiff", "tif", "geotiff"))
    form = checks.choice("out_data_format", fields.get("out_data_format", "b64_json"), ("b64_json", "path"))
    if not (folder := Path(fields.get("out_path") or ".")).is_dir():
        raise InvalidInputError("out_path must be a folder that exists.", "out_path")
    with tempfile.TemporaryDirectory(prefix="spanwise-") as scratch:
        source, mask = _source(fields, Path(scratch, "scene.tif")), Path(scratch, "mask.tif")
        options = SceneOptions(bands=fields.get("indices"), vllm_encoding=True)
        with contextlib.closing(Job(pooler, source, mask, options, name="The scene in data")) as job:
            job.open()
            while prompts := job.next_prompts():
                job.write([result.outputs.data for result in encode(prompts)])
            job.commit()
        name = uuid.uuid4().hex
        if form == "path":
            data = str(shutil.move(mask, folder.absolute() / f"{name}.tiff"))
        else:
            data = base64.b64encode(mask.read_bytes()).decode()
    return PoolingRequestOutput(name, SceneOutput(data, form, form), [])


def _source(fields: Mapping[str, Any], copy: Path) -> Path:
    """The scene's own file, or else `copy`, which this writes."""
    form = checks.choice("data_format", fields.get("data_format"), ("b64_json", "path", "url"))
    if form == "path":
        return Path(fields.get("data", ""))
    data = checks.text("data", fields.get("data"))
    try:
        if form == "b64_json":
            copy.write_bytes(decode_base64("data", data))
        else:
            with urllib.request.urlopen(data, timeout=FETCH_SECONDS) as reply, copy.open("wb") as file:
                shutil.copyfileobj(reply, file)
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"data cannot be read as {form}: {error}.", "data") from error
    return copy
