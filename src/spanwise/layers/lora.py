"""Low-rank adapters: which matrices can take one, and which are in use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.kernels.interface import Kernels, LowRank
from spanwise.lora.adapter import Adapter


class LoRAContext:
    """One for a model. The runner says which adapters a pass uses, so that models need not know of any."""

    def __init__(self) -> None:
        self.targets: dict[str, tuple[int, ...]] = {}
        """The shapes of the checkpoint's matrices that an adapter may change."""
        self.unused: list[str] = []
        """The checkpoint's modules that are never run. What an adapter does to them can change no result."""
        self.adapters: tuple[Adapter, ...] = ()
        self.choices: Tensor | None = None

    @contextmanager
    def using(self, adapters: tuple[Adapter, ...], choices: Tensor | None = None) -> Iterator[None]:
        """Without `choices`, one for each row, every row takes the first."""
        self.adapters, self.choices = adapters, choices
        try:
            yield
        finally:
            self.adapters, self.choices = (), None


class LoRADelta:
    """What the adapters in use add to one fused product. An adapter is packed when it is first used."""

    def __init__(self, kernels: Kernels[Any], lora: LoRAContext, parts: list[LazyTensor]) -> None:
        self._kernels, self._lora = kernels, lora
        self._parts = [(part.origin, part.shape) for part in parts]
        self._packed: WeakKeyDictionary[Adapter, Any] = WeakKeyDictionary()
        lora.targets.update({part.origin.name: part.origin.shape for part in parts if part.origin})

    def __call__(self, x: Tensor) -> Tensor | None:
        for adapter in self._lora.adapters:
            if adapter not in self._packed:
                self._packed[adapter] = self._pack(adapter)
        packed = [self._packed[adapter] for adapter in self._lora.adapters]
        if all(update is None for update in packed):
            return None
        return self._kernels.low_rank(x, packed, self._lora.choices, sum(shape[0] for _, shape in self._parts))

    def _pack(self, adapter: Adapter) -> Any:
        parts = []
        for origin, (outputs, inputs) in self._parts:
            down, up = adapter.updates.get((origin and origin.name) or "", (None, None))
            if origin is None or down is None:
                down, up = torch.zeros(0, inputs), torch.zeros(outputs, 0)
            else:
                for index in origin.columns:
                    down = down[:, index]
                for index in origin.rows:
                    up = up[index]
            parts.append(LowRank(down.float(), up.float()))
        return self._kernels.pack_update(parts) if any(len(part.down) for part in parts) else None
