"""Reads the adapters that PEFT saves: LoRA and prompt tuning."""

import hashlib
import math
import os
import re
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from cachetools import LRUCache

from spanwise.config import ModelShape
from spanwise.core.errors import CheckpointError, InvalidInputError, unsupported
from spanwise.core.span import Vectors
from spanwise.kernels.dtypes import FLOAT_TYPES, Array, name_of
from spanwise.kernels.interface import LowRank
from spanwise.layers.weight_registry import WeightRegistry
from spanwise.loading.checkpoint import open_tensors
from spanwise.loading.hub import ModelFiles
from spanwise.lora.adapter import Adapter
from spanwise.lora.request import LoRARequest
from spanwise.options import EngineArgs
from spanwise.utils import checks
from spanwise.utils.files import read_json
from spanwise.utils.narrow_floats import to_float32

T = TypeVar("T")

CONFIG, WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
KEPT_ADAPTERS = 32

UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights", "bias"),
    # These only shaped training, or say what the saved tensors show anyway.
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "peft_version"),
    *(
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "fan_in_fan_out",
        "modules_to_save",
    ),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying", "runtime_config"),
}
"""Any other setting of a LoRA that is not empty may change its arithmetic, and is refused."""
KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""The other initialisations edit the base model's weights, and suit only that edited model."""


class AdapterStore:
    def __init__(self, args: EngineArgs, shape: ModelShape, registry: WeightRegistry) -> None:
        self._args, self._width = args, shape.hidden_size
        self._targets, self._unused = registry.lora_targets(), registry.unused
        self._lock = threading.Lock()
        self._reading = threading.Lock()
        """Held for a download or a read, which the adapters in memory must not wait for."""
        self._folders: LRUCache[str, Path] = LRUCache(KEPT_ADAPTERS)
        self._known: LRUCache[tuple[Any, ...], Adapter] = LRUCache(max(KEPT_ADAPTERS, args.max_cpu_loras or 0))

    def load(self, request: Any) -> Adapter | None:
        """Reads and checks a `LoRARequest`'s adapter, unless its files are as they were. Any thread may call it."""
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise checks.invalid("lora_request", "a LoRARequest", request)
        try:
            paths = self._paths(request.lora_path)
            key = tuple((path, (info := path.stat()).st_size, info.st_mtime_ns, info.st_ctime_ns) for path in paths)
            return self._kept(self._known, key, lambda: self._read(*paths))
        except (InvalidInputError, CheckpointError, OSError) as error:
            message = f"The adapter {request.lora_name!r} cannot be used. {error}"
            raise InvalidInputError(message, "lora_request") from error

    def _kept(self, cache: LRUCache[Any, T], key: Any, make: Callable[[], T]) -> T:
        with self._lock:
            if key in cache:
                return cache[key]
        with self._reading:
            with self._lock:
                if key in cache:
                    return cache[key]
            value = make()
            with self._lock:
                cache[key] = value
            return value

    def _paths(self, name: str) -> tuple[Path, Path]:
        if (folder := Path(os.path.expanduser(name))).is_dir() or not name:
            folder = folder.absolute()
        elif folder.exists() or name.startswith((".", "/", "~")):
            raise CheckpointError(f"{name!r} is not a folder: name the one that holds {CONFIG}.")
        else:
            place = name, None, self._args.download_dir, self._args.hf_token
            folder = self._kept(self._folders, name, lambda: ModelFiles(*place).fetch([CONFIG, *WEIGHTS]))
        weights = [folder / file for file in WEIGHTS if (folder / file).exists()]
        if not weights or not (folder / CONFIG).exists():
            raise CheckpointError(f"{name!r} lacks {CONFIG} or {WEIGHTS[0]}: name a folder that PEFT saved.")
        return folder / CONFIG, weights[0]

    def _read(self, config_path: Path, weights_path: Path) -> Adapter:
        config = read_json(config_path)
        kind = checks.choice("peft_type", config.get("peft_type", "LORA"), ("LORA", "PROMPT_TUNING"))
        tensors = {}
        for name, saved in open_tensors(weights_path).items():
            if saved.dtype.names and saved.dtype not in FLOAT_TYPES.values():
                raise CheckpointError(f"{name} is {name_of(saved.dtype)}: save it in 16 or 32 bits.")
            tensors[name] = to_float32(saved.read())
            if not np.isfinite(tensors[name]).all():
                raise CheckpointError(f"{name} holds NaN or infinity: train or save it again.")
        if kind == "PROMPT_TUNING":
            return Adapter(b"", soft_prompt=self._soft_prompt(tensors))  # its rows are in the prompt's own digests
        updates, content = self._updates(config, tensors), hashlib.sha256()
        for name, (down, up) in sorted(updates.items()):
            content.update(repr((name, len(down))).encode() + down.tobytes() + up.tobytes())
        return Adapter(content.digest(), updates)

    def _soft_prompt(self, tensors: dict[str, Array]) -> Vectors:
        rows = tensors.pop("prompt_embeddings", None)
        if tensors:
            raise unsupported(f"The tensor {min(tensors)}", "merge it into the checkpoint")
        if rows is None or rows.shape[1:] != (self._width,) or not len(rows):
            raise CheckpointError(f"It is for another model: prompt_embeddings must be [tokens, {self._width}].")
        return Vectors(rows)

    def _updates(self, config: dict[str, Any], tensors: dict[str, Array]) -> dict[str, LowRank]:
        remedy = "merge the adapter into the checkpoint"
        if unknown := sorted(name for name, value in config.items() if value and name not in UNDERSTOOD):
            raise unsupported(unknown[0], remedy)
        checks.choice("bias", config.get("bias", "none"), ["none"])
        checks.choice("init_lora_weights", config.get("init_lora_weights", True), KEEPS_THE_BASE)
        updates = {}
        for name in sorted(tensors):
            if not (match := re.fullmatch(r"(?:base_model\.model\.)?(.+)\.lora_[AB]\.weight", name)):
                raise unsupported(f"The tensor {name} (modules_to_save, or LoRA on embeddings or the head)", remedy)
            if any(f".{unused}." in f".{name}" for unused in self._unused):
                continue
            if (target := self._target(module := match[1])) not in updates:
                down, up = (tensors.get(f"{name[: match.end(1)]}.lora_{part}.weight") for part in "AB")
                outputs, inputs = self._targets[target]
                if down is None or up is None or down.shape[1:] != (inputs,) or up.shape != (outputs, len(down)):
                    raise CheckpointError(f"It is for another model: here {module} is {outputs} by {inputs}.")
                updates[target] = LowRank(down, up * _scale(config, module, len(down)))
        if not updates:
            raise CheckpointError("It holds no tensor for any layer that this model runs: save it again.")
        self._check_depth(config, updates.keys())
        return updates

    def _check_depth(self, config: dict[str, Any], changed: Collection[str]) -> None:
        """Some families have sizes of one width. Unless layers were picked, PEFT tunes a module in every layer."""
        modules = config.get("target_modules")
        is_picked = config.get("layers_to_transform") is not None or config.get("exclude_modules")
        if is_picked or "peft_version" not in config or not isinstance(modules, list):
            return
        endings = tuple(f".{module}.weight" for module in modules if not re.search(r"(^|\.)\d+\.", str(module)))
        kinds = {re.sub(r"\.\d+\.", ".", name) for name in changed}
        for name in self._targets:
            if name not in changed and name.endswith(endings) and re.sub(r"\.\d+\.", ".", name) in kinds:
                raise CheckpointError(f"It is for another model, with fewer layers: it has no update for {name}.")

    def _target(self, module: str) -> str:
        """A model's body is saved with or without the name that it has under a head."""
        name = f"{module}.weight"
        older = name.replace("model.language_model.", "language_model.model.", 1)  # as Transformers 4 nested it
        for known in (name, older, name.partition(".")[2], *(t for t in self._targets if t.partition(".")[2] == name)):
            if known in self._targets:
                return known
        raise CheckpointError(
            f"It changes {module}, which {self._args.model} lacks or cannot tune: adapters apply to attention and "
            "feed-forward layers, not to embeddings, heads or experts. Check that it was made for this model."
        )


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    def setting(name: str, patterns: str) -> Any:
        try:
            own = [v for key, v in (config.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)]
        except (re.error, AttributeError):
            raise checks.invalid(
                patterns, "a dictionary from regular expressions to numbers", config[patterns]
            ) from None
        return own[0] if own else config.get(name, 8)

    if not rank or setting("r", "rank_pattern") != rank:
        raise CheckpointError(
            f"{module} has rank {rank}, and {CONFIG} says otherwise: check that they belong together."
        )
    alpha = checks.number("lora_alpha", setting("lora_alpha", "alpha_pattern"), -1e30, 1e30)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
