"""Runs a model's layers over a step's rows."""

from typing import Any

from cachetools import LRUCache
from torch import Tensor

from spanwise.kernels.interface import Batch, Forward, Kernels
from spanwise.layers.lora import LoRAContext
from spanwise.lora.adapter import Adapter
from spanwise.models.model import Model

KEPT_RECORDINGS = 4


class ForwardCache:
    """Keeps a recorded pass for each recent choice of layers to report and adapters to apply."""

    def __init__(
        self, model: Model, kernels: Kernels[Any], lora: LoRAContext, caches: list[Tensor], size: tuple[int, int] | None
    ) -> None:
        """`size` is the most rows and their width, or None to record nothing."""
        self._model, self._kernels, self._lora, self._caches = model, kernels, lora, caches
        self._size = size if model.recordable else None
        self._forwards: LRUCache[tuple[Any, ...], Forward] = LRUCache(KEPT_RECORDINGS)

    def __call__(
        self, rows: Tensor, columns: list[list[int]], layers: tuple[int, ...], adapters: tuple[Adapter, ...]
    ) -> list[Tensor]:
        """The states of `layers`, then the final ones. They are valid until the next call."""
        if (forward := self._forwards.get((layers, adapters))) is None:
            forward = self._forwards[layers, adapters] = self._forward(layers, adapters)
        return forward(rows, self._kernels.batch(columns))

    def _forward(self, layers: tuple[int, ...], adapters: tuple[Adapter, ...]) -> Forward:
        model, lora, caches, wanted = self._model, self._lora, self._caches, (*layers, len(self._caches))

        def forward(rows: Tensor, batch: Batch) -> list[Tensor]:
            with lora.using(adapters, batch.adapters):
                kept = {layer: x for layer, x in enumerate(model.states(rows, batch, caches)) if layer in wanted}
            return [kept[layer] for layer in wanted]

        return forward if self._size is None else self._kernels.compile(forward, self._size[1], self._size[0])
