"""The names that `model` may hold: the base model's, and those of the adapters that are served beside it."""

import itertools
import json
import threading
from collections.abc import Callable
from typing import cast

from spanwise.core.errors import InvalidInputError
from spanwise.engine.input_processor import InputProcessor
from spanwise.lora.request import LoRARequest
from spanwise.server.abilities import Abilities
from spanwise.server.http import limits
from spanwise.server.http.errors import ApiError
from spanwise.utils import checks

_NAMING = threading.Lock()  # one for all models, as no two may serve the same name


class ServedAdapters:
    """The LoRA adapters that requests may name. They stay served while their model is not loaded.

    A running request holds its adapter's weights, so a name may be unloaded or replaced at any time.
    """

    def __init__(self, base_names: list[str], entries: list[str], is_taken: Callable[[str], bool]) -> None:
        """`entries` are those of --lora-modules. `is_taken` tells whether any of the server's models has a name."""
        self.base_names, self._is_taken = base_names, is_taken
        self.named: dict[str, LoRARequest] = {}
        self.abilities: dict[str, Abilities] = {}
        """By name. An adapter may bring a classifier of its own."""
        self._unread, self._ids = list(map(_name_and_path, entries)), itertools.count(1)
        self._processor: InputProcessor | None = None

    def attach(self, processor: InputProcessor) -> None:
        """Takes the model that has just been loaded. The first time, it reads and checks --lora-modules."""
        self._processor = processor
        while self._unread:
            self.load(*self._unread.pop(0))

    def detach(self) -> None:
        self._processor = None

    def serves(self, name: str) -> bool:
        return name in self.base_names or name in self.named

    def find(self, model: str | None) -> LoRARequest | None:
        """The adapter that `model` names, or None for the base model. An unknown name raises a 404."""
        if not model or model in self.base_names:
            return None
        if (adapter := self.named.get(model)) is None:
            raise unknown_model(model, self.base_names[:1])
        return adapter

    def served_name(self, model: str | None) -> str:
        return model if model and model not in self.base_names else self.base_names[0]

    def load(self, name: str, path: str, replaces: bool = False) -> None:
        """Loads an adapter and serves it as `name`. It reads files, so call it off the event loop."""
        self._check_name(name, replaces)
        adapter = LoRARequest(name, next(self._ids), path)
        processor = cast(InputProcessor, self._processor)  # whoever calls this keeps the model loaded
        abilities = Abilities.of(processor, processor.pooler_for(adapter))
        with _NAMING:
            self._check_name(name, replaces)  # another load may have taken it meanwhile
            self.abilities[name] = abilities
            self.named = self.named | {name: adapter}

    def unload(self, name: str) -> None:
        with _NAMING:
            if name not in self.named:
                raise ApiError(404, f"No adapter is named {name[:200]!r}: /v1/models lists them.", "lora_name")
            self.named = {other: adapter for other, adapter in self.named.items() if other != name}
            del self.abilities[name]

    def _check_name(self, name: str, replaces: bool) -> None:
        if not 0 < len(name) <= limits.MAX_ID_CHARACTERS:
            raise checks.invalid("lora_name", f"from 1 to {limits.MAX_ID_CHARACTERS} characters", name)
        if self._is_taken(name) and not (replaces and name in self.named):
            raise InvalidInputError(f"lora_name {name!r} is already served: choose another name.", "lora_name")
        if name not in self.named and len(self.named) >= limits.MAX_ADAPTERS:
            raise InvalidInputError(f"{limits.MAX_ADAPTERS} adapters are served already: unload one.", "lora_name")


def unknown_model(name: str, served: list[str]) -> ApiError:
    return ApiError(404, f"The model {name[:200]!r} does not exist: ask for {' or '.join(map(repr, served))}.", "model")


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
