"""Which mmproj file goes with a GGUF model. Files are judged by their names, so that only one is downloaded."""

import functools
import glob
import os
import re
from pathlib import Path, PurePosixPath

from spanwise.core.errors import CheckpointError
from spanwise.loading.gguf.container import PART, is_gguf
from spanwise.loading.gguf.locating import COMPANION, MMPROJ, SUFFIX, absolute_name, has_tag, split_tag
from spanwise.loading.hub import ModelFiles
from spanwise.utils.checks import quoted

PRECISIONS = ("bf16", "f16", "fp16", "f32")
"""In order of preference. Towers are trained in the first, so it loses nothing."""
NOT_OF_THE_MODEL = re.compile(
    r"(?<![a-z\d])([it]?q\d\w*|b?fp?(16|32)|mxfp4\w*|ud|i1|mmproj|model|ggml|gguf)(?![a-z\d])"
)
"""The parts of a file's name that give its type or its precision."""


class Neighbours:
    """The GGUF files beside a model: in its own folder, and at the top of the folder or repository that was named."""

    def __init__(self, files: ModelFiles, model: Path) -> None:
        place, self._model = split_tag(files.name)[0], model
        if os.path.isfile(os.path.expanduser(place)):
            place, names = str(model.parent), glob.glob("*", root_dir=model.parent)
        else:
            names = files.renamed(place).known_names()
        self._place, self._is_repository = place, not os.path.isdir(os.path.expanduser(place))
        near = (name for name in sorted(names) if PurePosixPath(name).parent.name in ("", model.parent.name))
        self._names = [name for name in near if name.lower().endswith(SUFFIX)]
        self.projectors = [name for name in self._names if MMPROJ.search(name)]

    def own_projector(self) -> str | None:
        """The mmproj file that is named as the model is. Beside a single model, its name may leave words out."""
        words = _words(self._model.name)
        fitting = [name for name in self.projectors if _words(name) == words]
        models = (name for name in self._names if not COMPANION.search(name))
        if not fitting and (self._is_repository or all(_words(name) == words for name in models)):
            fitting = [name for name in self.projectors if set(_words(name)) <= set(words)]
        return self._whole_name(min(fitting, key=_precision)) if fitting else None

    def named(self, name: str) -> str:
        """Resolves the option `mmproj` to a name that holds from any working folder. It may name a neighbour."""
        return self._whole_name(name) if name in self._names and not os.path.exists(name) else absolute_name(name)

    def _whole_name(self, name: str) -> str:
        return f"{self._place}:{name}" if self._is_repository else absolute_name(os.path.join(self._place, name))


def find_mmproj(files: ModelFiles, name: str) -> Path:
    """The file that a name stands for, downloaded if need be. `files` are the model's."""
    place, tag = split_tag(name)
    if tag is None and is_gguf(path := Path(place).expanduser()):
        return path
    own = files.renamed(place, keeps_revision=place == split_tag(files.name)[0])
    return own.fetch_chosen(functools.partial(_choose, place, tag))


def _choose(place: str, tag: str | None, names: list[str]) -> list[str]:
    if tag in names:
        return [tag]
    projectors = [name for name in sorted(names) if name.lower().endswith(SUFFIX) and MMPROJ.search(name)]
    picked = [name for name in projectors if tag is None or has_tag(name, tag)]
    if len({_words(name) for name in picked}) == 1:
        return [min(picked, key=_precision)]
    if not projectors:
        raise CheckpointError(f"{place} has no mmproj file: name a file, or a folder or repository that has one.")
    choices = ", ".join(map(quoted, projectors))
    raise CheckpointError(
        f"{place} has no single mmproj file that fits: pass {place + ':FILE'!r}, with one of {choices}."
    )


def _words(name: str) -> tuple[str, ...]:
    """The words of a file's name that say which model it is for."""
    return tuple(re.findall(r"[^\W_]+", NOT_OF_THE_MODEL.sub("", PART.sub("", PurePosixPath(name).name.lower()))))


def _precision(name: str) -> int:
    return next((rank for rank, own in enumerate(PRECISIONS) if has_tag(name, own)), len(PRECISIONS))
