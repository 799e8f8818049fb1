"""An adapter as the engine holds it: plain arrays on the host, by the part of the model that they change."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray

from spanwise.core.span import Vectors

Array = NDArray[Any]


class Update(NamedTuple):
    """Makes a matmul give `scale * (weights + up @ down) @ x + bias + shift`. All are float32."""

    down: Array
    """`[rank, inputs]`: LoRA's A."""
    up: Array
    """`[outputs, rank]`: LoRA's B, already times its `alpha / rank`."""
    scale: Array | None = None
    """`[outputs]`: DoRA's magnitudes, over the norms of the updated rows."""
    shift: Array | None = None
    """`[outputs]`: the change to the bias."""


class TokenRows(NamedTuple):
    """New float32 rows, `[ids, hidden size]`, for some tokens."""

    ids: list[int]
    rows: Array


class TableChange(NamedTuple):
    """What an adapter does to the embeddings or to the LM head, in the order of these fields."""

    weight: Array | None = None
    """`[vocabulary, hidden size]`, in place of the model's own."""
    update: Update | None = None
    """For the embeddings, the matmul's input is a one-hot token."""
    tokens: TokenRows | None = None


@dataclass(frozen=True, eq=False)
class LayerChanges:
    """What an adapter changes between the embeddings and the final hidden states, by the checkpoint's names."""

    digest: bytes
    updates: Mapping[str, Update] = field(repr=False)
    replaced: Mapping[str, Array] = field(repr=False)
    """Whole tensors, laid out as the checkpoint's."""

    @cached_property
    def scales_or_shifts(self) -> bool:
        return any(update.scale is not None or update.shift is not None for update in self.updates.values())


@dataclass(frozen=True, eq=False)
class SavedClassifier:
    tensors: Mapping[str, Array] = field(repr=False)
    """Whole tensors, by their names in Transformers. The checkpoint gives those that are left out."""
    kind: str | None
    """Whether it is a "sequence" or a "token" classifier, if the adapter says."""
    config: Mapping[str, Any]
    """The config.json that was saved beside it, if any, which may name its labels."""


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: bytes
    """A hash of its content, so that new weights under an old name share nothing in the prefix cache."""
    layers: LayerChanges | None = None
    embedding: TableChange | None = field(default=None, repr=False)
    head: TableChange | None = field(default=None, repr=False)
    classifier: SavedClassifier | None = None
    soft_prompt: Vectors | None = None
    """Tuned embeddings that go before the prompt."""

    @property
    def is_plain_lora(self) -> bool:
        """Whether it holds nothing that was computed from the model's own weights."""
        changes_more = self.layers is not None and (self.layers.replaced or self.layers.scales_or_shifts)
        return not (changes_more or self.embedding or self.head or self.classifier)
