"""A scene as vLLM's Prithvi plugin takes it: a dictionary that holds or names its files, and asks for outputs.

`/pooling` and `LLM.encode` both take this form.
"""

import contextlib
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal
from urllib.parse import unquote, urlsplit

from pydantic import BaseModel, Field, model_validator

from spanwise.core.errors import InvalidInputError
from spanwise.geo.options import EMBEDDING_TASKS, MAX_FILES, MAX_LISTED, OUTPUT_FILES, SceneOptions
from spanwise.prompts.media.base64_text import decode_base64
from spanwise.utils import checks
from spanwise.utils.declarations import options_of

SUFFIXES = {"data": ".tiff", "probabilities": ".probabilities.tiff", "preview": ".png", "polygons": ".geojson"}
MAX_NAME_BYTES = 240
MAX_UNKNOWN_FIELDS = 16
_OPTIONS = options_of(SceneOptions)
_Listed = Field(max_length=MAX_LISTED, fail_fast=True)


def _shared(name: str) -> Any:
    """A field that is an option of `SceneOptions`, with that option's default and help."""
    text = str(_OPTIONS[name].help)
    return Field(_OPTIONS[name].default, description=f"{text[0].upper()}{text[1:]}.")


class SceneRequest(BaseModel):
    """A satellite scene to segment or to embed."""

    data: str | Annotated[list[str], _Listed] | Annotated[dict[str, str], _Listed] = Field(
        description="One file, or an object of several by their names. Paths and URLs may also be a list."
    )
    data_format: Literal["b64_json", "path", "url"] = Field(description="Whether data holds base64, paths or URLs.")
    image_format: Literal["tiff", "tif", "geotiff", "jp2", "vrt", ""] | None = Field(
        None, description="Has no effect, as a file declares its own format."
    )
    out_data_format: Literal["b64_json", "path"] = Field(
        "b64_json", description="Whether the reply holds the output files, or their paths."
    )
    out_path: str | None = Field(None, description="The folder to write the output files to.")
    indices: Annotated[list[int], _Listed] | None = Field(None, description="vLLM's name for bands, by position.")
    bands: Annotated[list[int], _Listed] | Annotated[list[str], _Listed] | str | None = _shared("bands")
    scale: float | None = _shared("scale")
    offset: float | None = _shared("offset")
    nodata: float | Literal["nan"] | None = _shared("nodata")
    dates: Annotated[list[Any], _Listed] | str | None = _shared("dates")
    bbox: Annotated[list[float], _Listed] | str | None = _shared("bbox")
    clouds: bool = _shared("clouds")
    tile: int | None = _shared("tile")
    overlap: int = _shared("overlap")
    pooling_task: str | None = _shared("pooling_task")
    mask_encoding: Literal["vllm", "classes"] = Field(
        "vllm",
        description='"vllm" is 255 for any class but 0, and 0 for both class 0 and no data. "classes" is a '
        "cloud-optimised GeoTIFF of class numbers, with 255 for no data.",
    )
    probabilities: bool = Field(False, description="Also return a GeoTIFF with each class's probability.")
    preview: bool = Field(False, description="Also return a PNG of the mask drawn over the scene.")
    polygons: bool = Field(False, description="Also return the mask's regions as GeoJSON.")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return (
            {name: value for name, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class SceneFiles:
    """A request's input and output files, in a temporary folder that `closing` removes.

    `task` is the request's pooling task, and `limits` are further `SceneOptions`.
    """

    def __init__(self, request: SceneRequest, task: str | None, closing: contextlib.ExitStack, **limits: Any) -> None:
        self._request = request
        scratch = Path(closing.enter_context(tempfile.TemporaryDirectory(prefix="spanwise-"))).resolve()
        self.uploads = scratch / "scene"
        self.outputs = {
            name: scratch / f"output{suffix}"
            for name, suffix in SUFFIXES.items()
            if getattr(request, name) or name == "data"
        }
        if request.indices is not None and request.bands is not None:
            raise InvalidInputError("indices and bands are two names for one option: send only bands.", "bands")
        given = {name: getattr(request, name) for name in SceneRequest.model_fields.keys() & _OPTIONS.keys()}
        given |= {name: self.outputs.get(name) for name in OUTPUT_FILES}
        given["bands"] = request.indices if request.bands is None else request.bands
        given["pooling_task"] = _task(request.pooling_task, task)
        self.options = SceneOptions(**given, vllm_encoding=request.mask_encoding == "vllm", **limits)

    def sources(self, local: Callable[[str], Path], fetch: Callable[[str, Path], object]) -> list[Path]:
        """The scene's paths. `local` checks a path, and `fetch` writes the content of a URL to a file."""
        form, data = self._request.data_format, self._request.data
        if not 0 < (count := 1 if isinstance(data, str) else len(data)) <= MAX_FILES:
            raise InvalidInputError(f"data has {count} files: send from 1 to {MAX_FILES}.", "data")
        if form == "path":
            if isinstance(data, dict):
                raise InvalidInputError("data is an object, and paths have names of their own: send a list.", "data")
            return [local(path) for _, path in self._entries()]
        self.uploads.mkdir()
        paths = []
        for name, content in self._entries():
            if (path := self.uploads / name) in paths:
                raise InvalidInputError(
                    f"data has two files called {checks.quoted(name)}: give each its own name.", "data"
                )
            paths.append(path)
            if form == "url":
                fetch(content, path)
            else:
                path.write_bytes(_decoded(content))
        vrts = [path for path in paths if path.suffix.lower() == ".vrt"]  # the other files are then their sources
        return vrts or paths

    def move_outputs(self, folder: Path) -> dict[str, str]:
        """Moves the outputs to a folder under a new name, and returns their paths."""
        stem = folder / uuid.uuid4().hex
        return {name: str(shutil.move(path, f"{stem}{SUFFIXES[name]}")) for name, path in self.outputs.items()}

    def _entries(self) -> Iterator[tuple[str, str]]:
        """Each file's name, which may tell its band and date, and its content, path or URL."""
        form, data = self._request.data_format, self._request.data
        if isinstance(data, dict):
            for name, content in data.items():
                if not _is_file_name(name):
                    raise InvalidInputError(
                        f"{checks.quoted(name)} in data is not a plain file name: leave its folders out.", "data"
                    )
                yield name, content
            return
        for at, content in enumerate([data] if isinstance(data, str) else data):
            name = ""
            if form == "url":
                with contextlib.suppress(ValueError):
                    name = PurePosixPath(unquote(urlsplit(content).path)).name
            yield name if _is_file_name(name) else f"scene{at or ''}.tif", content


def unknown_fields(fields: dict[str, Any]) -> list[str]:
    names = (name for name in fields if name not in SceneRequest.model_fields and name != "request_id")
    return [checks.quoted(name) for name, _ in zip(names, range(MAX_UNKNOWN_FIELDS), strict=False)]


def _task(own: str | None, pooling_task: str | None) -> str | None:
    """The scene's task, from its own field or the request's. The other pooling tasks mean the model's default."""
    if pooling_task not in EMBEDDING_TASKS:
        return own
    if own not in (None, pooling_task):
        raise InvalidInputError(f"Two tasks are given, {checks.quoted(own)} and {pooling_task!r}: keep one.", "task")
    return pooling_task


def _is_file_name(name: str) -> bool:
    is_plain = name.isprintable() and not {"/", "\\"} & set(name) and name.strip(".")
    return bool(is_plain) and len(name.encode()) <= MAX_NAME_BYTES


def _decoded(content: str) -> bytes:
    try:
        return decode_base64("data", content)
    except InvalidInputError:
        raise
    except ValueError as error:
        raise InvalidInputError(f"data is not base64 ({error}): send a GeoTIFF's bytes.", "data") from None
