"""Runs a model's forward pass, through a recording of it where the back end makes one."""

import numpy as np
from cachetools import LRUCache

from spanwise.core.step import Tap
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import Batch, Forward
from spanwise.layers.context import ForwardContext, LayerCache
from spanwise.layers.lora_slots import SlotChoice
from spanwise.loading.loader import LoadedModel
from spanwise.runner.inputs import PADDING, BatchInputs

KEPT_RECORDINGS = 4


class ForwardCache:
    """Keeps a recorded pass for each recent set of taps, with and without adapters. No value is part of the key."""

    def __init__(self, loaded: LoadedModel, caches: list[LayerCache], max_rows: int | None) -> None:
        """If `max_rows` is None, nothing is recorded."""
        self._loaded, self._caches, self._max_rows = loaded, caches, max_rows if loaded.model.recordable else None
        self._forwards: LRUCache[tuple[tuple[Tap, ...], int | None, bool], Forward] = LRUCache(KEPT_RECORDINGS)

    def __call__(self, embeddings: Buffer, inputs: BatchInputs, taps: tuple[Tap, ...]) -> list[Buffer]:
        """The activations at `taps`, then the final hidden states. They are valid until the next call."""
        loaded, columns, lora_version = self._loaded, inputs.columns, None
        if inputs.adapters:
            slots = np.array([*loaded.lora.activate(inputs.adapters, loaded.registry), -1], np.int32)
            columns, lora_version = columns | {"adapters": slots[columns["adapters"]]}, loaded.lora.version
        if uses_tables := any(adapter.scales_or_shifts for adapter in inputs.adapters):
            columns = columns | {"adapter_rows": columns["adapters"] + 1}
        if (forward := self._forwards.get(key := (taps, lora_version, uses_tables))) is None:
            forward = self._forwards[key] = self._record(list(columns), taps, bool(inputs.adapters))
        return forward(loaded.kernels.batch(embeddings, columns, inputs.page_table))

    def _record(self, columns: list[str], taps: tuple[Tap, ...], uses_lora: bool) -> Forward:
        model, lora, caches = self._loaded.model, self._loaded.lora, self._caches
        for key in [key for key in self._forwards if key[1] not in (None, lora.version)]:
            del self._forwards[key]

        def forward(batch: Batch) -> list[Buffer]:
            context = ForwardContext(batch, caches, taps)
            choice = SlotChoice(batch.columns["adapters"], batch.columns.get("adapter_rows")) if uses_lora else None
            with lora.using(choice):
                final = context.tap("residual", len(caches), model.forward(context))
            return [*(context.tapped[tap] for tap in taps), final]

        if self._max_rows is None:
            return forward
        padding = {name: PADDING.get(name, -1) for name in columns}
        width = self._loaded.shape.hidden_size + (model.extra_inputs.width if model.extra_inputs else 0)
        return self._loaded.kernels.compile(forward, width, padding, self._max_rows)
