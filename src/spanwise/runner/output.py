"""What a step computed, and the logits that readouts make from it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from spanwise.core.readout import Scores
from spanwise.core.sequence import Sequence
from spanwise.core.step import Tap
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.interface import Kernels
from spanwise.lora.adapter import Adapter
from spanwise.models.model import ComputeLogits
from spanwise.runner.cache_tensors import CacheTensors
from spanwise.runner.tables import Tables, changes_head
from spanwise.runner.variants import variant_of


@dataclass
class RunnerOutput:
    """The runner's `StepOutput`."""

    kernels: Kernels[Any]
    lm_head: ComputeLogits | None
    tables: Tables
    logits_buffer: Buffer
    cache: CacheTensors | None
    """Holds the final hidden states of every computed position. An encoder has none, and is read from `final`."""
    attention_map: Callable[[bytes | None, int, range, int], Array]
    """As `VariantForwards.attention`."""
    final: Buffer | None = None
    taps: dict[Tap, Buffer] = field(default_factory=dict)
    first_rows: dict[int, int] = field(default_factory=dict)
    """By sequence id: its position i is row `first_rows[id] + i` of `final` and of the taps."""
    pass_rows: dict[bytes | None, int] = field(default_factory=dict)
    """By `variant_of`: the first of those rows that each forward pass computed."""
    single_rows: list[tuple[int, int]] | None = None
    """If each run had one row, as in decoding: their sequence ids and positions."""
    encoded: Array | None = None
    """The embeddings of `Step.to_encode`, if this step finished them."""

    def hidden_states(self, reads: list[tuple[Sequence, range]]) -> Buffer:
        if self.cache is not None:
            return self.cache.hidden_states([(sequence.block_tables[0], positions) for sequence, positions in reads])
        rows = [self.first_rows[sequence.id] + position for sequence, positions in reads for position in positions]
        return self.kernels.take_rows(cast(Buffer, self.final), rows)

    def tapped(self, tap: Tap, sequence: Sequence, positions: range) -> Buffer:
        first = self.first_rows[sequence.id]
        return self.taps[tap].rows(first + positions.start, first + positions.stop)

    def attention(self, layer: int, sequence: Sequence, positions: range) -> Array:
        first = self.first_rows[sequence.id] - self.pass_rows[variant := variant_of(sequence.adapter)]
        return self.attention_map(
            variant, layer, range(first + positions.start, first + positions.stop), positions.stop
        )

    def embeddings(self, sequence: Sequence, ids: list[int]) -> Buffer:
        return self.tables.embedding(sequence.adapter).lookup(ids)

    def logits_at(self, reads: list[tuple[Sequence, range]]) -> Iterator[tuple[slice, Buffer]]:
        if self.single_rows == [(sequence.id, positions.start) for sequence, positions in reads]:
            return self.logits(cast(Buffer, self.final), [sequence.adapter for sequence, _ in reads])
        adapters = [sequence.adapter for sequence, positions in reads for _ in positions]
        return self.logits(self.hidden_states(reads), adapters)

    def logits(self, hidden_states: Buffer, adapters: Items[Adapter | None] = ()) -> Iterator[tuple[slice, Buffer]]:
        is_tuned, lm_head = changes_head(adapters), cast(ComputeLogits, self.lm_head)
        for rows, out in self._slices(len(hidden_states)):
            states = hidden_states.rows(rows.start, rows.stop)
            yield rows, self.tables.logits(states, adapters[rows], out) if is_tuned else lm_head(states, out=out)

    def _slices(self, count: int) -> Iterator[tuple[slice, Buffer]]:
        """Even slices of the rows, each with room for its logits."""
        slices = -(-count // len(self.logits_buffer))
        for index in range(slices):
            start, stop = count * index // slices, count * (index + 1) // slices
            yield slice(start, stop), self.logits_buffer.rows(0, stop - start)

    def score(self, logits: Buffer, ids: list[list[int]], tops: list[int], normalise: bool = True) -> list[Scores]:
        alike = defaultdict(list)
        for row, (asked, top) in enumerate(zip(ids, tops, strict=True)):
            alike[len(asked), top].append(row)
        scores: dict[int, Scores] = {}
        for (_, top), rows in alike.items():
            chosen = logits if len(alike) == 1 else self.kernels.take_rows(logits, rows)
            columns = self.kernels.score(chosen, np.array([ids[row] for row in rows], np.int64), top, normalise)
            scores.update(zip(rows, map(Scores, *(column.tolist() for column in columns)), strict=True))
        return [scores[row] for row in range(len(ids))]
