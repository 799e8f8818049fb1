"""Gives each row the embeddings and the LM head of its own adapter."""

from collections import defaultdict
from collections.abc import Sequence
from typing import cast
from weakref import WeakKeyDictionary

from spanwise.kernels.buffer import Buffer
from spanwise.layers.linear import Embedding
from spanwise.layers.tuned_tables import TunedEmbedding, TunedTables
from spanwise.loading.loader import LoadedModel
from spanwise.lora.adapter import Adapter
from spanwise.models.model import ComputeLogits


class Tables:
    """Adapters' embeddings and LM heads. Each is packed when first needed, and lasts as long as its adapter."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded, self._embedding = loaded, cast(Embedding, loaded.model.embedding)
        self._tuned: WeakKeyDictionary[Adapter, TunedTables] = WeakKeyDictionary()

    def embedding(self, adapter: Adapter | None) -> Embedding | TunedEmbedding:
        return (adapter and adapter.embedding and self._of(adapter).embedding) or self._embedding

    def logits(self, states: Buffer, adapters: Sequence[Adapter | None], out: Buffer) -> Buffer:
        """Fills `out`, `[rows, vocabulary]`, with one matmul for each head. `adapters` has each row's."""
        kernels, rows_of = self._loaded.kernels, defaultdict(list)
        for row, adapter in enumerate(adapters):
            rows_of[self._of(adapter).head if adapter and adapter.head else None].append(row)
        lm_head = cast(ComputeLogits, self._loaded.model.lm_head)
        for head, rows in rows_of.items():
            with self._loaded.lora.using_head(head):
                if len(rows_of) == 1:
                    return lm_head(states, out=out)
                kernels.put_rows(out, rows, lm_head(kernels.take_rows(states, rows)))
        return out

    def _of(self, adapter: Adapter) -> TunedTables:
        if adapter not in self._tuned:
            self._tuned[adapter] = TunedTables(adapter, self._embedding, self._loaded.registry.head)
        return self._tuned[adapter]


def changes_head(adapters: Sequence[Adapter | None]) -> bool:
    return any(adapter.head for adapter in filter(None, adapters))
