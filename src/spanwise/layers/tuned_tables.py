"""The embeddings and the LM head as one adapter has them. Both run outside the recorded forward pass."""

from typing import TypeVar

import numpy as np

from spanwise.core.readout import LogitEdit
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.layers.linear import Embedding, LMHead
from spanwise.layers.lora_slots import MatmulSlots, SlotChoice, pack_update
from spanwise.lora.adapter import Adapter, TableChange

Table = TypeVar("Table", bound=LMHead)


class TunedEmbedding:
    """The input embeddings with one adapter's LoRA update and trained token rows."""

    def __init__(self, table: Embedding, change: TableChange) -> None:
        self._table, self._update, self._tokens = table, change.update, change.tokens
        self._places = {token: at for at, token in enumerate(change.tokens.ids)} if change.tokens else {}
        self._up = change.update and table.kernels.pack([LazyTensor.of(change.update.up * np.float32(table.scale))])

    def lookup(self, ids: list[int]) -> Buffer:
        kernels, rows, update = self._table.kernels, self._table.lookup(ids), self._update
        if update:
            rows = kernels.linear(kernels.upload(update.down.T[ids]), self._up, residual=rows)
        if update and update.scale is not None:
            rows = kernels.elementwise(rows, times=kernels.upload(np.tile(update.scale, (len(ids), 1))))
        if self._tokens and (positions := [at for at, token in enumerate(ids) if token in self._places]):
            own = self._tokens.rows[[self._places[ids[at]] for at in positions]]
            kernels.put_rows(rows, positions, kernels.upload(own * np.float32(self._table.scale)))
        return rows


class TunedHead:
    """The LM head's matmul with one adapter's LoRA update and trained token rows."""

    def __init__(self, head: LMHead, change: TableChange) -> None:
        self._head, self._slots, self._token_ids, kernels = head, None, None, head.kernels
        if change.update:
            update = pack_update(head, [change.update])
            self._slots = MatmulSlots(head, 1, [update])
            self._slots.assign(0, update)
        if change.tokens:
            ids, rows = change.tokens
            differences = rows - kernels.download(kernels.lookup(head.matrix, ids))
            self._token_ids, self._differences = np.array(ids, np.int32), kernels.pack([LazyTensor.of(differences)])

    def __call__(self, x: Buffer, out: Buffer | None = None) -> Buffer:
        head, kernels = self._head, self._head.kernels
        if self._slots:
            logits = self._slots.apply(head, x, SlotChoice(0), out=out)
        else:
            logits = kernels.linear(x, head.matrix, out=out)
        if (ids := self._token_ids) is not None:
            gains = kernels.download(kernels.linear(x, self._differences))
            kernels.adjust_logits(logits, [LogitEdit(row, biases=[(ids, own)]) for row, own in enumerate(gains)])
        return logits


class TunedTables:
    """One adapter's `embedding` and `head`.

    Each is None if the adapter leaves it alone. Tied tables part ways, unless it gives both the same weights.
    """

    def __init__(self, adapter: Adapter, embedding: Embedding, head: LMHead | None) -> None:
        self.embedding = self.head = None
        if change := adapter.embedding:
            table = _with_weight(embedding, change)
            self.embedding = TunedEmbedding(table, change)
        if adapter.head and head:
            is_shared = change and head is embedding and change.weight is adapter.head.weight
            self.head = TunedHead(table if is_shared else _with_weight(head, adapter.head), adapter.head)


def _with_weight(table: Table, change: TableChange) -> Table:
    return table if change.weight is None else table.with_weight(change.weight)
