"""Reads the YAML file that terratorch trained a model with, for a folder that has no config.json."""

import re
from pathlib import Path
from typing import Any

import yaml

from spanwise.core.errors import CheckpointError
from spanwise.utils.files import read_text

USUAL_NAME = "config.yaml"


class _Loader(yaml.SafeLoader):
    """Reads 1e-4 as a number, as terratorch does. YAML 1.1 takes it for text."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def read_terratorch_config(paths: list[Path]) -> dict[str, Any]:
    """The config.json that vLLM would need for the model in one of these files, or `{}` if none has a model."""
    usual = [path for path in paths if path.name == USUAL_NAME]
    if not (found := _models_in(usual) or _models_in(paths)):
        return {}
    if len(found) > 1:
        raise CheckpointError(
            f"{paths[0].parent} has several terratorch configs ({', '.join(found)}): "
            f"name the one that fits the weights {USUAL_NAME}."
        )
    return {"architectures": ["Terratorch"], "pretrained_cfg": found.popitem()[1]}


def _models_in(paths: list[Path]) -> dict[str, dict[str, Any]]:
    return {path.name: saved for path in paths if (saved := _sections(path))}


def _sections(path: Path) -> dict[str, Any] | None:
    """The file's model and data, or None if it is not terratorch's."""
    if "model_args" not in (text := read_text(path)):
        return None
    try:
        saved = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = " ".join(str(error).split())
        raise CheckpointError(f"{path} is not valid YAML ({problem}): repair it, or download it again.") from error
    if not isinstance(saved, dict) or not saved.get("model"):  # such as Lightning's hparams.yaml
        return None
    return {name: saved[name] for name in ("model", "data") if name in saved}
