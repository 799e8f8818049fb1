"""Executes steps, and serves readouts from what they computed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from spanwise.core.config import Capacity
from spanwise.core.readout import Draw, Scores
from spanwise.core.sequence import Sequence
from spanwise.core.spans import Span, Tokens, Vectors
from spanwise.core.step import Run, Step
from spanwise.kernels.interface import Batch, Forward
from spanwise.runner.cache import Cache
from spanwise.runner.loading import LoadedModel

LOGITS_BYTES = 20 << 20  # at a time, so that memory does not follow prompt length times vocabulary
KEPT_RECORDINGS = 4


class Runner:
    def __init__(self, model: LoadedModel, cache: Cache, capacity: Capacity, eager: bool) -> None:
        self._decoder, self._kernels, self._shape = model.decoder, model.kernels, model.shape
        self._cache, self._most_rows, self._eager = cache, capacity.token_budget, eager
        self._forwards: LRUCache[tuple[int, ...], Forward] = LRUCache(KEPT_RECORDINGS)
        vocabulary = model.shape.vocab_size
        self._logits = torch.empty(max(1, LOGITS_BYTES // (4 * vocabulary)), vocabulary, dtype=torch.float32)
        self._layer_states: dict[int, Tensor] = {}
        self._row_of_slot: dict[int, int] = {}

    def embed(self, spans: Iterable[Span]) -> Tensor:
        """The one place where spans become rows."""
        parts, ids = [], list[int]()
        for span in (*spans, None):
            if isinstance(span, Tokens):
                ids += span.ids  # adjacent tokens are looked up together
                continue
            if ids:
                parts.append(self._decoder.embedding.lookup(ids))
                ids = []
            if isinstance(span, Vectors):
                parts.append(torch.from_numpy(span.rows))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def execute(self, step: Step) -> None:
        for source, destination in step.copies:
            self._cache.copy(source, destination)
        if not step.runs:
            return
        batch, slots = self._layout(step.runs)
        rows = self.embed(span for run in step.runs for span in run.spans)
        *picked, final = self._forward(step.layers)(rows, batch)
        self._kernels.put_rows(self._cache.states, slots, final)
        self._layer_states = dict(zip(step.layers, picked, strict=True))
        self._row_of_slot = {slot: row for row, slot in enumerate(slots)} if picked else {}

    def states(self, reads: list[tuple[Sequence, range]]) -> Tensor:
        slots = [slot for sequence, positions in reads for slot in self._cache.slots(sequence.blocks, positions)]
        return self._kernels.take_rows(self._cache.states, slots)

    def layer_states(self, sequence: Sequence, positions: range, layer: int) -> Tensor:
        rows = [self._row_of_slot[slot] for slot in self._cache.slots(sequence.blocks, positions)]
        return self._layer_states[layer][rows]

    def logits(self, states: Tensor) -> Iterator[tuple[slice, Tensor]]:
        count = states.shape[0]
        slices = -(-count // self._logits.shape[0])
        for index in range(slices):
            rows = slice(count * index // slices, count * (index + 1) // slices)
            yield rows, self._decoder.head(states[rows], out=self._logits[: rows.stop - rows.start])

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        return self._kernels.sample(logits, draws)

    def score(self, logits: Tensor, ids: list[list[int]], tops: list[int], normalise: bool = True) -> list[Scores]:
        alike = defaultdict(list)
        for row, (asked, top) in enumerate(zip(ids, tops, strict=True)):
            alike[len(asked), top].append(row)
        scores: dict[int, Scores] = {}
        for (_, top), rows in alike.items():
            chosen = logits if len(alike) == 1 else logits[rows]
            columns = self._kernels.score(chosen, torch.tensor([ids[row] for row in rows]), top, normalise)
            scores.update(zip(rows, map(Scores, *(column.tolist() for column in columns)), strict=True))
        return [scores[row] for row in range(len(ids))]

    def _layout(self, runs: tuple[Run, ...]) -> tuple[Batch, list[int]]:
        """Where each row belongs: for the kernels, and as a slot of the cache."""
        indices, tables, pages, slots = list[int](), list[int](), list[int](), list[int]()
        for run in runs:
            positions = range(run.start, run.start + run.length)
            indices += positions
            tables += [len(pages)] * run.length
            pages += self._cache.pages(run.blocks)
            slots += self._cache.slots(run.blocks, positions)
        index, table, page = (torch.from_numpy(np.array(column, np.int32)) for column in (indices, tables, pages))
        return Batch(index, index, table, page), slots

    def _forward(self, layers: tuple[int, ...]) -> Forward:
        """A pass that gives the states of `layers`, then the final ones."""
        if (known := self._forwards.get(layers)) is not None:
            return known
        decoder, caches, wanted = self._decoder, self._cache.layers, (*layers, self._shape.layers)

        def forward(rows: Tensor, batch: Batch) -> list[Tensor]:
            kept = {layer: x for layer, x in enumerate(decoder.states(rows, batch, caches)) if layer in wanted}
            return [kept[layer] for layer in wanted]

        ready = forward if self._eager else self._kernels.compile(forward, self._shape.hidden_size, self._most_rows)
        self._forwards[layers] = ready
        return ready
