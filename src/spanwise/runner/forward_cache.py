"""Runs a model's forward pass, through a recording of it where the back end makes one."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from spanwise.core.step import Tap
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.interface import AttentionSpec, Batch, Forward, HeadNorms, ScoreTerms
from spanwise.layers.context import ForwardContext, LayerCache, Queries
from spanwise.layers.lora_slots import SlotChoice
from spanwise.loading.loader import LoadedModel
from spanwise.runner.edit_slots import EditSlots
from spanwise.runner.inputs import PADDING, BatchInputs

KEPT_RECORDINGS = 4


class _Key(NamedTuple):
    """What a recorded pass depends on. A version is None if the pass has no adapters, or no edits."""

    taps: tuple[Tap, ...]
    lora_version: int | None
    uses_tables: bool
    edits_version: int | None


class ForwardCache:
    """Keeps a recorded pass for each recent set of taps, with and without adapters and edits, whatever their values."""

    def __init__(self, loaded: LoadedModel, caches: list[LayerCache], max_rows: int | None) -> None:
        """If `max_rows` is None, nothing is recorded."""
        self.loaded, self._caches, self._max_rows = loaded, caches, max_rows if loaded.model.recordable else None
        self._forwards: LRUCache[_Key, Forward] = LRUCache(KEPT_RECORDINGS)
        self._weights_version, self._edits = loaded.registry.version, EditSlots(loaded.kernels, loaded.shape)
        self._attention: dict[int, tuple[bool, AttentionSpec, HeadNorms | None, ScoreTerms]] = {}
        """By layer: whether its queries have angles, and the rest of them that is the same in every step."""
        self._tapped: tuple[Batch, dict[int, Queries]] | None = None
        """The last pass that had "attention" taps, and the queries at each."""

    def __call__(self, embeddings: Buffer, inputs: BatchInputs, taps: tuple[Tap, ...]) -> list[Buffer]:
        """The activations at the "residual" `taps`, then the final hidden states, valid until the next call."""
        loaded, columns, page_table = self.loaded, inputs.columns, inputs.page_table
        lora_version = edits_version = self._tapped = None
        if self._weights_version != loaded.registry.version:
            self._forwards.clear()
            self._weights_version = loaded.registry.version
        if inputs.adapters:
            slots = np.array([*loaded.lora.activate(inputs.adapters, loaded.registry), -1], np.int32)
            columns, lora_version = columns | {"adapters": slots[columns["adapters"]]}, loaded.lora.version
        if uses_tables := any(adapter.scales_or_shifts for adapter in inputs.adapters):
            columns = columns | {"adapter_rows": columns["adapters"] + 1}
        if inputs.edits:
            page_table, offsets = self._edits.activate(inputs.edits, page_table)
            columns, edits_version = columns | {"edits": offsets[columns["edits"]]}, self._edits.version
        if (forward := self._forwards.get(key := _Key(taps, lora_version, uses_tables, edits_version))) is None:
            forward = self._forwards[key] = self._record(list(columns), key)
        results = forward(batch := loaded.kernels.batch(embeddings, columns, page_table))
        if not (layers := [tap.layer for tap in taps if tap.name == "attention"]):
            return results
        rest = iter(results)
        self._tapped = batch, {layer: self._queries(layer, rest) for layer in layers}
        return list(rest)

    def attention(self, layer: int, rows: range, length: int) -> Array:
        """`[rows, heads, length]`: the map of one sequence's rows of the last pass, at one of its taps."""
        if self._tapped is None:
            raise RuntimeError("The last forward pass had no attention taps.")
        (batch, queries), kernels = self._tapped, self.loaded.kernels
        columns = {name: column.rows(rows.start, rows.stop) for name, column in batch.columns.items()}
        kv = ForwardContext(batch._replace(columns=columns), self._caches).kv(layer)
        qkv, angles, spec, norms, terms = queries[layer]
        own = qkv.rows(rows.start, rows.stop), None if angles is None else angles.rows(rows.start, rows.stop)
        probabilities = kernels.attention_map(*own, spec, kv, length, norms, terms)
        return kernels.download(probabilities).reshape(len(rows), -1, length)

    def _queries(self, layer: int, results: Iterator[Buffer]) -> Queries:
        has_angles, spec, norms, terms = self._attention[layer]
        return Queries(next(results), next(results) if has_angles else None, spec, norms, terms)

    def _record(self, columns: list[str], key: _Key) -> Forward:
        model, lora, caches, edits = self.loaded.model, self.loaded.lora, self._caches, self._edits
        for old in list(self._forwards):
            if old.lora_version not in (None, lora.version) or old.edits_version not in (None, edits.version):
                del self._forwards[old]
        attention = self._attention  # a reference to `self` would be a cycle, and keep a closed model's weights

        def forward(batch: Batch) -> list[Buffer]:
            context = ForwardContext(
                batch, caches, key.taps, None if key.edits_version is None else edits.steerer(batch)
            )
            uses_lora = key.lora_version is not None
            choice = SlotChoice(batch.columns["adapters"], batch.columns.get("adapter_rows")) if uses_lora else None
            with lora.using(choice):
                final = context.tap("residual", len(caches), model.forward(context))
            queries = {tap.layer: context.attended[tap.layer].queries for tap in key.taps if tap.name == "attention"}
            for layer, own in queries.items():
                attention[layer] = own.angles is not None, own.spec, own.norms, own.terms
            parts = [part for own in queries.values() for part in (own.qkv, own.angles) if part is not None]
            return [*parts, *(context.tapped[tap] for tap in key.taps if tap.name == "residual"), final]

        if self._max_rows is None:
            return forward
        padding = {name: PADDING.get(name, -1) for name in columns}
        width = self.loaded.shape.hidden_size + (model.extra_inputs.width if model.extra_inputs else 0)
        return self.loaded.kernels.compile(forward, width, padding, self._max_rows)
