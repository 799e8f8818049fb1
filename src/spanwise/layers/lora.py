"""LoRA adapters in fixed slots, so that models know of none and a change of adapter records nothing anew."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import LoRASlots, LowRank
from spanwise.layers.weight_registry import WeightRegistry
from spanwise.lora.adapter import Adapter

if TYPE_CHECKING:
    from spanwise.layers.linear import Linear

MIN_SLOTS = 8


class LoRAContext:
    """One model's adapter slots. The runner activates a step's adapters, and says which slot each row takes."""

    def __init__(self) -> None:
        self.version = 0
        """Changes when the slots are made anew, for more adapters in one step or for a matmul or rank not seen before.

        A recorded pass is valid for one version.
        """
        self._count = MIN_SLOTS
        # Each matmul refers to this context, and a cycle would keep a closed model's weights until it was collected.
        self._slots: WeakKeyDictionary[Linear, LoRASlots] = WeakKeyDictionary()
        self._largest: WeakKeyDictionary[Linear, list[Any]] = WeakKeyDictionary()
        """For each matmul, the updates that its slots were last sized by."""
        self._slot_of: OrderedDict[Adapter, int] = OrderedDict()  # least recently used first
        self._packed: WeakKeyDictionary[Adapter, Mapping[Linear, Any]] = WeakKeyDictionary()
        self._slot_ids: Buffer | int | None = None

    def activate(self, adapters: Sequence[Adapter], registry: WeightRegistry) -> list[int]:
        """Loads these adapters in the place of the least recently used, and gives their slots."""
        for adapter in adapters:
            if adapter in self._slot_of:
                self._slot_of.move_to_end(adapter)
            elif adapter not in self._packed:
                self._packed[adapter] = WeakKeyDictionary(_pack(adapter, registry))
        if not all(adapter in self._slot_of for adapter in adapters):
            self._make_room(adapters)
        for adapter in adapters:
            if adapter not in self._slot_of:
                self._load(adapter)
        return [self._slot_of[adapter] for adapter in adapters]

    @contextmanager
    def using(self, slot_ids: Buffer | int | None) -> Iterator[None]:
        """Applies a slot for each row (-1 for none), one slot to every row, or no adapter at all."""
        self._slot_ids = slot_ids
        try:
            yield
        finally:
            self._slot_ids = None

    def delta(self, matmul: "Linear", x: Buffer) -> Buffer | None:
        """What the adapters in use add to this matmul, or None if no adapter has ever changed it."""
        if self._slot_ids is None or (slots := self._slots.get(matmul)) is None:
            return None
        return slots(x, self._slot_ids)

    def _make_room(self, adapters: Sequence[Adapter]) -> None:
        larger: dict[Linear, list[Any]] = {}
        for adapter in adapters:
            for matmul, update in self._packed[adapter].items():
                if matmul not in self._slots or not self._slots[matmul].fits(update):
                    larger.setdefault(matmul, []).append(update)
        if not larger and len(adapters) <= self._count:
            return
        self.version += 1
        self._slot_of.clear()
        self._largest.update(larger)
        self._slots.clear()
        while self._count < len(adapters):
            self._count *= 2
        made = {matmul: matmul.lora_slots(self._count, updates) for matmul, updates in self._largest.items()}
        self._slots = WeakKeyDictionary(made)

    def _load(self, adapter: Adapter) -> None:
        if len(self._slot_of) == self._count:
            self._slot_of.popitem(last=False)
        slot = min(set(range(self._count)).difference(self._slot_of.values()))
        for matmul, slots in self._slots.items():
            slots.assign(slot, self._packed[adapter].get(matmul))
        self._slot_of[adapter] = slot


def _pack(adapter: Adapter, registry: WeightRegistry) -> dict["Linear", Any]:
    """An adapter's update to each matmul that this process holds, cut as the weights themselves were."""
    parts: dict[Linear, list[LowRank]] = {}
    for name, (whole_down, whole_up) in adapter.updates.items():
        for matmul, part, origin in registry.entries.get(name, ()):
            if matmul.takes_lora and matmul.is_packed:
                down, up = whole_down, whole_up
                for index in origin.columns:
                    down = down[:, index]
                for index in origin.rows:
                    up = up[index]
                parts.setdefault(matmul, list(map(_no_update, matmul.part_shapes)))[part] = LowRank(down, up)
    return {matmul: matmul.kernels.pack_lora(own) for matmul, own in parts.items()}


def _no_update(shape: tuple[int, ...]) -> LowRank:
    return LowRank(np.empty((0, shape[1]), np.float32), np.empty((shape[0], 0), np.float32))
