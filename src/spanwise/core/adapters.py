"""An adapter as a caller names it, and as the engine holds it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from spanwise.core import checks
from spanwise.core.spans import Vectors


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int = field(compare=False)
    lora_path: str = field(compare=False)
    """A folder that PEFT saved, or a Hub name."""

    def __post_init__(self) -> None:
        checks.text("lora_name", self.lora_name)
        checks.integer("lora_int_id", self.lora_int_id, 1)
        if isinstance(self.lora_path, os.PathLike):
            object.__setattr__(self, "lora_path", os.fspath(self.lora_path))
        checks.text("lora_path", self.lora_path)


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: bytes
    """Of its content, so that new weights under an old name share nothing cached."""
    updates: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Low-rank updates, by the name of the checkpoint's weight."""
    opening: Vectors | None = None
    """Tuned rows that go before the prompt."""
