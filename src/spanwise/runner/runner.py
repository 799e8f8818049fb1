"""Executes steps, and serves readouts from what they computed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from spanwise.core.readout import Draw, Scores
from spanwise.core.sequence import Sequence
from spanwise.core.span import Media, Picture, Span, Tile, Tokens, Vectors
from spanwise.core.step import Run, Step
from spanwise.kernels.interface import Batch
from spanwise.loading.capacity import cache_dtype, gpu_room, plan_capacity
from spanwise.loading.loader import LoadedModel
from spanwise.lora.adapter import Adapter
from spanwise.models.vision.tower import Stages
from spanwise.options import EngineArgs
from spanwise.runner.cache_tensors import Cache, Scratch
from spanwise.runner.forward_cache import ForwardCache

LOGITS_BYTES = 20 << 20  # at a time, so that memory does not follow prompt length times vocabulary
IDLE_ADAPTERS = 7


class Runner:
    def __init__(self, loaded: LoadedModel, args: EngineArgs, draft: LoadedModel | None = None) -> None:
        """A `draft` model on the same GPU is left room for a cache of its own."""
        self._model, self._kernels, self._shape = loaded.model, loaded.kernels, loaded.shape
        self.loaded, self._ranks, shape = loaded, None, self._shape
        draft_shape, draft_bytes = (draft.shape, draft.gpu_bytes) if draft else (None, 0)
        if args.tensor_parallel_size > 1:
            from spanwise.runner.distributed.group import WorkerGroup

            self._ranks = WorkerGroup(replace(loaded, gpu_bytes=loaded.gpu_bytes + draft_bytes), args, draft_shape)
            capacity, shape = self._ranks.capacity, replace(shape, layers=0)  # only final states are kept here
        else:
            gpu = gpu_room(args, self._kernels.device, loaded.gpu_bytes + draft_bytes)
            capacity = plan_capacity(args, shape, gpu, draft_shape)
        self.capacity = capacity
        self.cache: Cache | Scratch = (
            Cache(shape, cache_dtype(args, shape), capacity, self._kernels)
            if shape.causal
            else Scratch(shape, capacity, self._kernels)
        )
        self.cache_bytes = self.cache.bytes + (self._ranks.cache_bytes if self._ranks else 0)
        size = None if args.enforce_eager else (capacity.max_rows, shape.hidden_size)
        self._passes = self._ranks or ForwardCache(self._model, self._kernels, loaded.lora, self.cache.layers, size)
        self._lora, self._device = loaded.lora, self._kernels.device
        self._adapters: tuple[Adapter, ...] = ()
        vocabulary = self._shape.vocab_size
        # On a GPU, each slice of a step's logits would be one more wait for the device.
        least_rows = capacity.max_num_seqs if self._device.type == "cuda" and shape.causal else 1
        self._logits = torch.empty(
            max(least_rows, LOGITS_BYTES // (4 * vocabulary)), vocabulary, dtype=torch.float32, device=self._device
        )
        self._layer_states: dict[int, Tensor] = {}
        self._begun: tuple[Tile, Stages] | None = None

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
                parts.append(torch.as_tensor(span.rows, device=self._device))
            elif isinstance(span, Picture) and span.view.rows is not None:
                parts.append(torch.as_tensor(span.view.rows[span.rows.start : span.rows.stop], device=self._device))
            elif isinstance(span, Media):
                parts.append(self._model.embed_media(span))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def execute(self, step: Step) -> None:
        self.cache.copy(step.copies)
        if self._ranks:
            self._ranks.copy(step.copies)
        self._prepare(step.preparing)
        if step.runs:
            rows = self.embed(span for run in step.runs for span in run.spans)
            adapters = self._adapters_for(step.runs)
            *picked, final = self._passes(rows, self._layout(step.runs, adapters), step.layers, adapters)
            self.cache.keep(step.runs, final)
            self._layer_states = dict(zip(step.layers, picked, strict=True))

    def close(self) -> None:
        """Ends whatever it runs outside this process."""
        if self._ranks:
            self._ranks.close()

    def interrupt(self) -> None:
        """Ends a step that waits for other processes, and them. Any thread may call it."""
        if self._ranks:
            self._ranks.interrupt()

    @property
    def failure(self) -> str | None:
        """Why it can execute no more steps, if it cannot."""
        return self._ranks.failure if self._ranks else None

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
            columns = self._kernels.score(
                chosen, torch.tensor([ids[row] for row in rows], device=self._device), top, normalise
            )
            scores.update(zip(rows, map(Scores, *(column.tolist() for column in columns)), strict=True))
        return [scores[row] for row in range(len(ids))]

    def _prepare(self, span: Span | None) -> None:
        """Runs the tower's next stage. Work on one view is dropped only when another comes first."""
        if isinstance(span, Picture) and (pixels := (view := span.view).pixels) is not None:
            begun, self._begun = self._begun, None  # so that an interrupted stage is never resumed
            stages = begun[1] if begun and begun[0] is view else self._model.tower.encode(pixels())
            try:
                with self._lora.using((view.adapter,) if view.adapter else ()):
                    next(stages)
                self._begun = view, stages
            except StopIteration as end:
                view.rows, view.pixels, view.adapter = end.value.cpu().numpy(), None, None

    def _layout(self, runs: tuple[Run, ...], adapters: tuple[Adapter, ...]) -> list[list[int]]:
        """The columns of a `Batch`."""
        columns = positions, segments, indices, visible, tables, choices, pages = [list[int]() for _ in Batch._fields]
        for run in runs:
            stop = run.start + run.length
            positions += run.positions
            segments += [span.segment for span in run.spans for _ in range(len(span))]
            indices += range(run.start, stop)
            visible += range(run.start + 1, stop + 1) if self._shape.causal else [stop] * run.length
            tables += [len(pages)] * run.length
            choices += [adapters.index(run.adapter) if run.adapter in adapters else -1] * run.length
            pages += self.cache.pages(run, len(pages))
        return columns

    def _adapters_for(self, runs: tuple[Run, ...]) -> tuple[Adapter, ...]:
        """The step's adapters. Recent ones stay beside them, so that the pass is seldom recorded anew."""
        used = dict.fromkeys(run.adapter for run in runs if run.adapter and run.adapter.updates)
        if not all(adapter in self._adapters for adapter in used):
            self._adapters = (*used, *[adapter for adapter in self._adapters if adapter not in used][:IDLE_ADAPTERS])
        return self._adapters if used else ()
