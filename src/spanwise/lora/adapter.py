"""An adapter as the engine holds it: a LoRA's matrices, or a soft prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from spanwise.core.span import Vectors


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: bytes
    """A hash of its content, so that new weights under an old name share nothing in the prefix cache."""
    updates: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Low-rank updates, by the name of the checkpoint's weight."""
    soft_prompt: Vectors | None = None
    """Tuned embeddings that go before the prompt."""
