"""Low-rank adapters: which matrices can take one, and which are in use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from spanwise.core.adapters import Adapter
from spanwise.kernels.interface import Kernels
from spanwise.kernels.stored import Stored


class LowRank(NamedTuple):
    """A change of `up @ down` to a matrix."""

    down: Tensor
    up: Tensor


class Tuning:
    """One for a model. The runner says which adapters a pass uses, so that models need not know of any."""

    def __init__(self) -> None:
        self.targets: dict[str, tuple[int, ...]] = {}
        """The shapes of the checkpoint's matrices that an adapter may change."""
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


class _Packed(NamedTuple):
    down: Any
    up: Any
    rank: int


class Updates:
    """What the adapters in use add to one fused product. An adapter is packed when it is first used."""

    def __init__(self, kernels: Kernels[Any], tuning: Tuning, parts: list[Stored]) -> None:
        self._kernels, self._tuning = kernels, tuning
        self._parts = [(part.origin, part.shape) for part in parts]
        self._packed: WeakKeyDictionary[Adapter, _Packed | None] = WeakKeyDictionary()
        tuning.targets.update({part.origin.name: part.origin.shape for part in parts if part.origin})

    def __call__(self, x: Tensor) -> Tensor | None:
        kernels, choices = self._kernels, self._tuning.choices
        for adapter in self._tuning.adapters:
            if adapter not in self._packed:
                self._packed[adapter] = self._pack(adapter)
        packed = [self._packed[adapter] for adapter in self._tuning.adapters]
        if not (present := [pair for pair in packed if pair is not None]):
            return None
        if choices is None:
            return kernels.linear(kernels.linear(x, present[0].down), present[0].up)
        rank, width = max(pair.rank for pair in present), sum(shape[0] for _, shape in self._parts)
        narrow = kernels.chosen_linear(x, [pair and pair.down for pair in packed], choices, rank)
        return kernels.chosen_linear(narrow, [pair and pair.up for pair in packed], choices, width)

    def _pack(self, adapter: Adapter) -> _Packed | None:
        downs, ups = [], []
        for origin, (outputs, inputs) in self._parts:
            down, up = adapter.updates.get((origin and origin.name) or "", (None, None))
            if origin is None or down is None:
                down, up = torch.zeros(0, inputs), torch.zeros(outputs, 0)
            else:
                for index in origin.columns:
                    down = down[:, index]
                for index in origin.rows:
                    up = up[index]
            downs.append(down.float())
            ups.append(up.float())
        if not (rank := sum(map(len, downs))):
            return None
        down, up = (
            self._kernels.pack([Stored.of(matrix)], lasting=False)
            for matrix in (torch.cat(downs), torch.block_diag(*ups))
        )
        return _Packed(down, up, rank)
