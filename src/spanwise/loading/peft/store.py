"""Finds, reads and keeps the adapters that requests name."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from cachetools import LRUCache

from spanwise.config import ModelShape
from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.core.span import Vectors
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.layers.weight_registry import WeightRegistry
from spanwise.loading.checkpoint import open_tensors
from spanwise.loading.hub import ModelFiles
from spanwise.loading.peft.base_model import BaseModel
from spanwise.loading.peft.config import CONFIG, check_settings
from spanwise.loading.peft.fitting import fit_adapter
from spanwise.loading.peft.modules import read_finite, read_modules
from spanwise.lora.adapter import Adapter
from spanwise.lora.request import LoRARequest
from spanwise.options import EngineArgs
from spanwise.utils import checks, machine
from spanwise.utils.files import read_json
from spanwise.utils.narrow_floats import to_float32

T = TypeVar("T")

WEIGHTS, MODEL_CONFIG = ("adapter_model.safetensors", "adapter_model.bin"), "config.json"
KEPT_ADAPTERS = 32


class AdapterStore:
    def __init__(self, args: EngineArgs, shape: ModelShape, registry: WeightRegistry) -> None:
        self._args, self._width = args, shape.hidden_size
        self._base = BaseModel(args.model, registry)
        self.check: Callable[[Adapter], object] | None = None
        """Called with each adapter as it is read, and may refuse it."""
        self._lock = threading.Lock()
        self._reading = threading.Lock()
        """Held for a download or a read, which the adapters in memory must not wait for."""
        self._folders: LRUCache[str, Path] = LRUCache(KEPT_ADAPTERS)
        self._known: LRUCache[tuple[Any, ...], Adapter] = LRUCache(max(KEPT_ADAPTERS, args.max_cpu_loras or 0))

    def load(self, request: Any) -> Adapter | None:
        """A `LoRARequest`'s adapter, which is read and checked again only if its files changed. It is thread-safe."""
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise checks.invalid("lora_request", "a LoRARequest", request)
        try:
            paths = self._paths(request.lora_path)
            key = tuple((path, (info := path.stat()).st_size, info.st_mtime_ns, info.st_ctime_ns) for path in paths)
            return self._cached(self._known, key, lambda: self._read(*paths))
        except (InvalidInputError, CheckpointError, OSError) as error:
            message = f"The adapter {request.lora_name!r} cannot be used. {error}"
            raise InvalidInputError(message, "lora_request") from error

    def forget(self) -> None:
        """Has each adapter read again when it is next named, as it was fitted to the model's weights."""
        self._known = LRUCache(self._known.maxsize)  # a read that is under way then lands in the old one

    def _cached(self, cache: LRUCache[Any, T], key: Any, make: Callable[[], T]) -> T:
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

    def _paths(self, name: str) -> list[Path]:
        if (folder := Path(os.path.expanduser(name))).is_dir() or not name:
            folder = folder.absolute()
        elif folder.exists() or name.startswith((".", "/", "~")):
            raise CheckpointError(f"{name!r} is not a folder: name the one that holds {CONFIG}.")
        else:
            files = ModelFiles(name, None, self._args.download_dir, self._args.hf_token)
            folder = self._cached(self._folders, name, lambda: files.fetch([CONFIG, *WEIGHTS, MODEL_CONFIG]))
        weights = [folder / file for file in WEIGHTS if (folder / file).exists()]
        if not weights or not (folder / CONFIG).exists():
            raise CheckpointError(f"{name!r} lacks {CONFIG} or {WEIGHTS[0]}: name a folder that PEFT saved.")
        return [folder / CONFIG, weights[0], *folder.glob(MODEL_CONFIG)]

    def _read(self, config_path: Path, weights_path: Path, model_config_path: Path | None = None) -> Adapter:
        check_settings(config := read_json(config_path))
        tensors = open_tensors(weights_path)
        is_prompt = config.get("peft_type") == "PROMPT_TUNING"
        soft_prompt = self._soft_prompt(tensors.pop("prompt_embeddings", None)) if is_prompt else None
        model_config = read_json(model_config_path) if model_config_path else {}
        adapter = fit_adapter(self._base, config, read_modules(config, tensors), model_config, soft_prompt)
        self._check_room(adapter)
        if self.check:
            self.check(adapter)
        return adapter

    def _soft_prompt(self, rows: LazyTensor | None) -> Vectors:
        if rows is None or rows.shape[1:] != (self._width,) or not rows.shape[0]:
            raise CheckpointError(f"It is for another model: its prompt_embeddings are not [tokens, {self._width}].")
        return Vectors(to_float32(read_finite("prompt_embeddings", rows)))

    def _check_room(self, adapter: Adapter) -> None:
        """The adapter's first step packs its whole tensors, and must not run out of memory beside other requests."""
        needed = sum(own.weight.nbytes for own in (adapter.embedding, adapter.head) if own and own.weight is not None)
        if layers := adapter.layers:
            registry = self._base.registry
            scaled = [name for name, update in layers.updates.items() if update.scale is not None]
            bare = {own for own in registry.users(scaled) if own.activates and own.bare_matrix is None}
            needed += sum(own.format.size for own in (*bare, *registry.users(layers.replaced)))
            needed += registry.unpacked_bytes if layers.replaced else 0
        if needed > (available := machine.available_memory()):
            raise CheckpointError(
                f"It needs {needed >> 20} MiB, and {available >> 20} MiB of memory is available: "
                "leave more beside the KV cache, or merge it into the checkpoint."
            )
