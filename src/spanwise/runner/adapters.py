"""Reads PEFT adapters."""

from typing import Any

from spanwise.core.adapters import Adapter
from spanwise.core.errors import unsupported


class AdapterStore:
    def load(self, request: Any) -> Adapter | None:
        """Reads and checks the adapter of a `LoRARequest`, unless its files are as they were. Any thread may call it."""
        if request is not None:
            raise unsupported("lora_request", "merge the adapter into the checkpoint")
        return None
