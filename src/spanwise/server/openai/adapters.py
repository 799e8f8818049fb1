"""The names that `model` may hold: the base model's, and those of the adapters that are served beside it."""

import itertools
import json
import threading

from spanwise.core.errors import InvalidInputError
from spanwise.loading.peft import AdapterStore
from spanwise.lora.request import LoRARequest
from spanwise.server.http import limits
from spanwise.server.http.errors import ApiError
from spanwise.utils import checks


class ServedAdapters:
    """The LoRA adapters that requests may name.

    A running request holds its adapter's weights, so a name may be unloaded or replaced at any time.
    """

    def __init__(self, store: AdapterStore, base_names: list[str], entries: list[str]) -> None:
        self.named: dict[str, LoRARequest] = {}
        self._store, self._base_names = store, base_names
        self._ids, self._lock = itertools.count(1), threading.Lock()
        for entry in entries:
            self.load(*_name_and_path(entry))

    def find(self, model: str | None) -> LoRARequest | None:
        """The adapter that `model` names, or None for the base model. An unknown name raises a 404."""
        if not model or model in self._base_names:
            return None
        if (adapter := self.named.get(model)) is None:
            raise ApiError(404, f"The model {model[:200]!r} does not exist: ask for {self._base_names[0]!r}.", "model")
        return adapter

    def served_name(self, model: str | None) -> str:
        return model if model and model not in self._base_names else self._base_names[0]

    def load(self, name: str, path: str, replaces: bool = False) -> None:
        """Loads an adapter and serves it as `name`. It reads files, so call it off the event loop."""
        self._check_name(name, replaces)
        adapter = LoRARequest(name, next(self._ids), path)
        self._store.load(adapter)
        with self._lock:
            self._check_name(name, replaces)  # another load may have taken it meanwhile
            self.named = self.named | {name: adapter}

    def unload(self, name: str) -> None:
        with self._lock:
            if name not in self.named:
                raise ApiError(404, f"No adapter is named {name[:200]!r}: /v1/models lists them.", "lora_name")
            self.named = {other: adapter for other, adapter in self.named.items() if other != name}

    def _check_name(self, name: str, replaces: bool) -> None:
        if not 0 < len(name) <= limits.MAX_ID_CHARACTERS:
            raise checks.invalid("lora_name", f"from 1 to {limits.MAX_ID_CHARACTERS} characters", name)
        if name in self._base_names or (name in self.named and not replaces):
            raise InvalidInputError(f"lora_name {name!r} is already served: choose another name.", "lora_name")
        if name not in self.named and len(self.named) >= limits.MAX_ADAPTERS:
            raise InvalidInputError(f"{limits.MAX_ADAPTERS} adapters are served already: unload one.", "lora_name")


def _name_and_path(entry: str) -> tuple[str, str]:
    name, _, path = entry.partition("=")
    try:
        fields = json.loads(entry) if entry.lstrip().startswith("{") else {"name": name, "path": path}
    except json.JSONDecodeError:
        fields = None
    match fields:
        case {"name": str(name), "path": str(path)} if name and path:
            return name, path
    raise checks.invalid("--lora-modules", 'name=path or {"name": ..., "path": ...}', entry)
