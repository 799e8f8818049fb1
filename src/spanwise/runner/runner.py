"""Executes steps, and serves readouts from what they computed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from spanwise.core.config import Capacity
from spanwise.core.engine_args import EngineArgs
from spanwise.core.readout import Draw, Scores
from spanwise.core.sequence import Sequence
from spanwise.core.spans import Media, Picture, Span, Tokens, Vectors, View
from spanwise.core.step import Run, Step
from spanwise.kernels.interface import Batch, Forward
from spanwise.models.vision import Stages
from spanwise.runner.cache import Cache, Scratch
from spanwise.runner.capacity import cache_dtype
from spanwise.runner.loading import LoadedModel

LOGITS_BYTES = 20 << 20  # at a time, so that memory does not follow prompt length times vocabulary
KEPT_RECORDINGS = 4


class Runner:
    def __init__(self, loaded: LoadedModel, args: EngineArgs, capacity: Capacity) -> None:
        self._model, self._kernels, self._shape = loaded.model, loaded.kernels, loaded.shape
        self.cache: Cache | Scratch = (
            Cache(self._shape, cache_dtype(args), capacity, self._kernels)
            if self._shape.causal
            else Scratch(self._shape, capacity, self._kernels)
        )
        self._most_rows, self._eager = capacity.most_rows, args.enforce_eager
        self._forwards: LRUCache[tuple[int, ...], Forward] = LRUCache(KEPT_RECORDINGS)
        vocabulary = self._shape.vocab_size
        self._logits = torch.empty(max(1, LOGITS_BYTES // (4 * vocabulary)), vocabulary, dtype=torch.float32)
        self._layer_states: dict[int, Tensor] = {}
        self._begun: tuple[View, Stages] | None = None

    def embed(self, spans: Iterable[Span]) -> Tensor:
        """The one place where spans become rows."""
        parts, ids = [], list[int]()
        for span in (*spans, None):
            if isinstance(span, Tokens):
                ids += span.ids  # adjacent tokens are looked up together
                continue
            if ids:
                parts.append(self._model.embedding.lookup(ids))
                ids = []
            if isinstance(span, Vectors):
                parts.append(torch.from_numpy(span.rows))
            elif isinstance(span, Picture) and span.view.rows is not None:
                parts.append(torch.from_numpy(span.view.rows[span.rows.start : span.rows.stop]))
            elif isinstance(span, Media):
                parts.append(self._model.embed_media(span))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def execute(self, step: Step) -> None:
        self.cache.copy(step.copies)
        self._prepare(step.preparing)
        if step.runs:
            rows = self.embed(span for run in step.runs for span in run.spans)
            *picked, final = self._forward(step.layers)(rows, self._layout(step.runs))
            self.cache.keep(step.runs, final)
            self._layer_states = dict(zip(step.layers, picked, strict=True))

    def states(self, reads: list[tuple[Sequence, range]]) -> Tensor:
        return self.cache.states(reads)

    def layer_states(self, sequence: Sequence, positions: range, layer: int) -> Tensor:
        return self._layer_states[layer].narrow(0, sequence.first_row + positions.start, len(positions)).clone()

    def logits(self, states: Tensor) -> Iterator[tuple[slice, Tensor]]:
        count = states.shape[0]
        slices = -(-count // self._logits.shape[0])
        for index in range(slices):
            rows = slice(count * index // slices, count * (index + 1) // slices)
            yield rows, self._model.head(states[rows], out=self._logits[: rows.stop - rows.start])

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

    def _prepare(self, span: Span | None) -> None:
        """Runs the tower's next stage. Work on one view is dropped only when another comes first."""
        if isinstance(span, Picture) and (pixels := (view := span.view).pixels) is not None:
            begun, self._begun = self._begun, None  # so that an interrupted stage is never resumed
            stages = begun[1] if begun and begun[0] is view else self._model.tower.encode(pixels)
            try:
                next(stages)
                self._begun = view, stages
            except StopIteration as end:
                view.rows, view.pixels = end.value.numpy(), None

    def _layout(self, runs: tuple[Run, ...]) -> Batch:
        columns = positions, segments, indices, visible, tables, pages = [list[int]() for _ in Batch._fields]
        for run in runs:
            stop = run.start + run.length
            positions += run.positions
            segments += [span.segment for span in run.spans for _ in range(len(span))]
            indices += range(run.start, stop)
            visible += range(run.start + 1, stop + 1) if self._shape.causal else [stop] * run.length
            tables += [len(pages)] * run.length
            pages += self.cache.pages(run, len(pages))
        return Batch(*(torch.from_numpy(np.array(column, np.int32)) for column in columns))

    def _forward(self, layers: tuple[int, ...]) -> Forward:
        """A pass that gives the states of `layers`, then the final ones."""
        if (known := self._forwards.get(layers)) is not None:
            return known
        model, caches, wanted = self._model, self.cache.layers, (*layers, self._shape.layers)

        def forward(rows: Tensor, batch: Batch) -> list[Tensor]:
            kept = {layer: x for layer, x in enumerate(model.states(rows, batch, caches)) if layer in wanted}
            return [kept[layer] for layer in wanted]

        ready = forward if self._eager else self._kernels.compile(forward, self._shape.hidden_size, self._most_rows)
        self._forwards[layers] = ready
        return ready
