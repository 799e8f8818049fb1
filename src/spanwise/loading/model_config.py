"""A model's config, with the overrides that were asked for and what other files add to it."""

import copy
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from spanwise.core.errors import CheckpointError
from spanwise.loading.gguf.model import GgufModel
from spanwise.loading.rotary_overrides import SPELLINGS, with_rotary_overrides
from spanwise.models.vision.tower import image_limit
from spanwise.options import EngineArgs
from spanwise.utils.files import read_json

OLDER_SCHEME_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
CONFIG_FILES = ("config.json", "model_index.json", "generation_config.json", *PROCESSOR_FILES, *OLDER_SCHEME_FILES)
YAML_FILES = ("*.yaml", "*.yml")
"""Fetched only if there is no config.json."""
PARTS = ("text_config", "vision_config")
OUTER_ONLY = ("model_type", "architectures", *PARTS)


class _EditableConfig(SimpleNamespace):
    """What a function in `hf_overrides` gets, in place of Transformers' config."""

    def update(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)


class WholeConfig(dict[str, Any]):
    """As `hf_overrides`, takes the place of the saved config, so that a rank runs exactly what the engine read."""


def read_config(saved: Path | GgufModel, args: EngineArgs) -> dict[str, Any]:
    if isinstance(saved, Path):  # a Diffusers pipeline has only model_index.json, by which it is refused
        config = read_json(saved / "config.json") or read_json(saved / "model_index.json") or _yaml_config(saved)
    else:
        config = dict(saved.config)
    if not config:
        message = f"{args.model} has no config.json: name a checkpoint in Transformers' format, or a GGUF file."
        raise CheckpointError(message)
    config = _overridden(config, args.hf_overrides or {})
    if isinstance(saved, Path):
        _complete_config(config, saved)
    if image_limit(args.limit_mm_per_prompt) == 0:
        config["skip_tower"] = True
    # Some rotary scalings depend on it.
    return config | {"max_model_len": None if args.max_model_len == -1 else args.max_model_len}


def _yaml_config(folder: Path) -> dict[str, Any]:
    from spanwise.loading.terratorch_config import read_terratorch_config  # so that other models start without PyYAML

    return read_terratorch_config(sorted(path for pattern in YAML_FILES for path in folder.glob(pattern)))


def _overridden(saved: dict[str, Any], overrides: Any) -> dict[str, Any]:
    """Overrides are merged into the configs of a multimodal model's parts. Outer ones reach its text model too."""
    if isinstance(overrides, WholeConfig):
        return dict(overrides)
    if callable(overrides):
        editable = _EditableConfig(**copy.deepcopy(saved))  # so that what it edits can be told from what was saved
        config, nested = vars(overrides(editable) or editable), {}
    else:
        nested = {name: overrides[name] for name in PARTS if name in overrides}
        config = saved | {name: value for name, value in overrides.items() if name not in PARTS}
    if isinstance(text := config.get("text_config"), Mapping) and text:
        changed = (name for name in config if name not in saved or config[name] != saved[name])
        config["text_config"] = _merged(text, {name: config[name] for name in changed if name not in OUTER_ONLY})
    config = config | {name: _merged(config.get(name), changes) for name, changes in nested.items()}
    if isinstance(text := saved.get("text_config"), Mapping) and isinstance(config.get("text_config"), dict):
        config["text_config"] = with_rotary_overrides(text, config["text_config"])
    return with_rotary_overrides(saved, config)


def _merged(saved: Any, changes: Any) -> Any:
    """Merges nested dictionaries. Rotary settings are replaced whole, as `with_rotary_overrides` merges those."""
    if not (isinstance(saved, Mapping) and isinstance(changes, Mapping)):
        return changes
    merged = {name: own if name in SPELLINGS else _merged(saved.get(name), own) for name, own in changes.items()}
    return {**saved, **merged}


def _complete_config(config: dict[str, Any], folder: Path) -> None:
    """Adds the image processor's settings and the quantisation settings that other files hold."""
    processor, older_file = (read_json(folder / name) for name in PROCESSOR_FILES)
    config.setdefault("preprocessor_config", processor.get("image_processor") or older_file)
    if "compression_config" in config:
        config.setdefault("quantization_config", config["compression_config"])
    for name, method in OLDER_SCHEME_FILES.items():
        if older := read_json(folder / name):
            named = config.get("quantization_config") or older
            config["quantization_config"] = {"quant_method": method} | named if isinstance(named, dict) else named
