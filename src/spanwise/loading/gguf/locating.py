"""Which GGUF file a model's name stands for."""

import functools
import os
import re
from pathlib import Path

from spanwise.core.errors import CheckpointError
from spanwise.loading.gguf.container import PART, is_gguf, part_names
from spanwise.loading.hub import ModelFiles
from spanwise.utils.checks import quoted

SUFFIX = ".gguf"
OTHER_WEIGHTS = (".safetensors", ".bin", ".pt")
MMPROJ = re.compile(r"(^|[-._/])mmproj", re.IGNORECASE)
COMPANION = re.compile(rf"{MMPROJ.pattern}|(^|/)(imatrix|mtp-)[^/]*$|\.imatrix\.gguf$", re.IGNORECASE)
"""GGUF files that lie beside a model and hold none: projectors, importance matrices and MTP heads."""
MAX_CHOICES = 40


def find_gguf(files: ModelFiles) -> Path:
    """The model's GGUF file or its first part, downloaded if need be."""
    place, tag = split_tag(files.name)
    if tag is None and is_gguf(path := Path(place).expanduser()):
        return path
    return files.renamed(place).fetch_chosen(functools.partial(_choose, place, tag))


def holds_only_gguf(files: ModelFiles) -> bool:
    """Whether a folder or a repository has GGUF files, and no other weights."""
    names = [name.lower() for name in files.known_names()]
    return any(name.endswith(SUFFIX) for name in names) and not any(name.endswith(OTHER_WEIGHTS) for name in names)


def names_gguf(name: str) -> bool:
    """Whether a model's name alone shows that it is GGUF, with no look into a folder or a repository."""
    return split_tag(name)[1] is not None or is_gguf(Path(name).expanduser())


def split_tag(name: str) -> tuple[str, str | None]:
    """A folder or a repository, and what picks a file in it: `owner/repo:Q4_K_M`, or `owner/repo/file.gguf`."""
    if os.path.exists(os.path.expanduser(name)):
        return name, None
    place, _, tag = name.rpartition(":")
    if place and tag and (os.path.isdir(os.path.expanduser(place)) or re.fullmatch(r"\w[-.\w]*/[-.\w]+", place)):
        return place, tag
    match = re.fullmatch(r"((\w[-.\w]*)/[-.\w]+)/(.+\.gguf)", name, re.IGNORECASE)
    return (match[1], match[3]) if match and not os.path.isdir(match[2]) else (name, None)


def absolute_name(name: str) -> str:
    """The same model's name from any working folder."""
    place, tag = split_tag(name)
    if not (path := Path(place).expanduser()).exists():
        return name
    return str(path.absolute()) + ("" if tag is None else f":{tag}")


def has_tag(name: str, tag: str) -> bool:
    return bool(re.search(rf"(^|[-._/]){re.escape(tag)}([-./]|$)", name, re.IGNORECASE))


def _choose(place: str, tag: str | None, names: list[str]) -> list[str]:
    """The parts of the one model that the tag picks."""
    files = [name for name in names if name.lower().endswith(SUFFIX)]
    if tag in files:
        return part_names(tag)
    firsts = {PART.sub(r"-00001-of-\2", name) for name in files if not COMPANION.search(name)}
    if not (labels := _labels(sorted(firsts))):
        raise CheckpointError(f"{place} has no GGUF file of a model: name a folder or a repository that has one.")
    picked = list(labels)
    if tag is not None:
        exact = [name for name, label in labels.items() if label.lower() == tag.lower()]
        picked = exact or [name for name in labels if has_tag(name, tag)]
    if len(picked) == 1:
        return part_names(picked[0])
    choices = [labels[name] for name in picked or labels]
    listed = ", ".join(map(quoted, choices[:MAX_CHOICES])) + ", ..." * (len(choices) > MAX_CHOICES)
    found = f"{len(picked) or 'no'} GGUF models" + ("" if tag is None else f" for the tag {tag!r}")
    raise CheckpointError(f"{place} has {found}: pass {place + ':TAG'!r}, with one of {listed} as the tag.")


def _labels(names: list[str]) -> dict[str, str]:
    """What tells each file from the others, such as `UD-Q4_K_M`, or else its whole name."""
    stems = [PART.sub("", name).rpartition("/")[2][: -len(SUFFIX)] for name in names]
    shared = os.path.commonprefix(stems)  # noqa: RUF071  (they are not paths)
    start = max(map(shared.rfind, "-.")) + 1
    return {name: stem[start:] if stems.count(stem) == 1 else name for name, stem in zip(names, stems, strict=True)}
