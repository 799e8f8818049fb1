"""LoRA adapters in fixed slots, so that models know of none and a change of adapter needs no new recording."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from spanwise.kernels.buffer import Buffer
from spanwise.kernels.formats.lazy_tensor import Origin
from spanwise.layers.lora_slots import MatmulSlots, PackedUpdate, SlotChoice, pack_update
from spanwise.layers.weight_registry import WeightRegistry
from spanwise.lora.adapter import LayerChanges, Update

if TYPE_CHECKING:
    from spanwise.layers.linear import Linear

MIN_SLOTS = 8

HeadMatmul = Callable[[Buffer, Buffer | None], Buffer]


class LoRAContext:
    """One model's adapter slots. The runner activates a step's adapters, and says which slot each row takes."""

    def __init__(self) -> None:
        self.version = 0
        """Changes when the slots are made anew, for more adapters in one step or for a matmul or rank not seen before.

        A recorded pass is valid for one version.
        """
        self.head: HeadMatmul | None = None
        """What runs in the place of the LM head's matmul, within `using_head`."""
        self._count = MIN_SLOTS
        # Each matmul refers to this context, and a cycle would keep a closed model's weights until it was collected.
        self._slots: WeakKeyDictionary[Linear, MatmulSlots] = WeakKeyDictionary()
        self._largest: WeakKeyDictionary[Linear, list[PackedUpdate]] = WeakKeyDictionary()
        """For each matmul, the updates that its slots were last sized by."""
        self._slot_of: OrderedDict[LayerChanges, int] = OrderedDict()  # least recently used first
        self._packed: WeakKeyDictionary[LayerChanges, Mapping[Linear, PackedUpdate]] = WeakKeyDictionary()
        self._choice: SlotChoice | None = None

    def activate(self, adapters: Sequence[LayerChanges], registry: WeightRegistry) -> list[int]:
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

    def forget(self) -> None:
        """Has each adapter packed again when it is next used, as that depends on the model's biases."""
        self._slot_of.clear()
        self._packed.clear()

    @contextmanager
    def using(self, choice: SlotChoice | None) -> Iterator[None]:
        """Applies these slots, or no adapter at all."""
        self._choice = choice
        try:
            yield
        finally:
            self._choice = None

    @contextmanager
    def using_head(self, head: HeadMatmul | None) -> Iterator[None]:
        """Replaces the LM head's matmul. The model's own code still runs around it, and may cap the logits."""
        self.head = head
        try:
            yield
        finally:
            self.head = None

    def linear(self, matmul: "Linear", x: Buffer, residual: Buffer | None, out: Buffer | None) -> Buffer:
        """Runs a matmul with the adapters in use, if any adapter has ever changed it."""
        if self._choice is None or (slots := self._slots.get(matmul)) is None:
            return matmul.kernels.linear(x, matmul.matrix, residual, out)
        return slots.apply(matmul, x, self._choice, residual, out)

    def _make_room(self, adapters: Sequence[LayerChanges]) -> None:
        """Rebuilds the slots, empty, if these adapters need more of them, a higher rank or a further matmul."""
        larger: dict[Linear, list[PackedUpdate]] = {}
        for adapter in adapters:
            for matmul, update in self._packed[adapter].items():
                if matmul not in self._slots or not self._slots[matmul].fits(update):
                    larger.setdefault(matmul, list(self._largest.get(matmul, ()))).append(update)
        if not larger and len(adapters) <= self._count:
            return
        self.version += 1
        self._slot_of.clear()
        self._largest.update(larger)
        self._slots.clear()
        while self._count < len(adapters):
            self._count *= 2
        made = {matmul: MatmulSlots(matmul, self._count, updates) for matmul, updates in self._largest.items()}
        self._slots = WeakKeyDictionary(made)

    def _load(self, adapter: LayerChanges) -> None:
        if len(self._slot_of) == self._count:
            self._slot_of.popitem(last=False)
        slot = min(set(range(self._count)).difference(self._slot_of.values()))
        for matmul, slots in self._slots.items():
            slots.assign(slot, self._packed[adapter].get(matmul))
        self._slot_of[adapter] = slot


def _pack(adapter: LayerChanges, registry: WeightRegistry) -> dict["Linear", PackedUpdate]:
    """An adapter's update to each matmul that this process holds, cut as the weights themselves were."""
    parts: dict[Linear, list[Update]] = {}
    for name, whole in adapter.updates.items():
        for matmul, part, origin in registry.entries.get(name, ()):
            if matmul.takes_lora and matmul.is_packed:
                parts.setdefault(matmul, list(map(_no_update, matmul.part_shapes)))[part] = _cut(whole, origin)
    return {matmul: pack_update(matmul, own) for matmul, own in parts.items()}


def _cut(update: Update, origin: Origin) -> Update:
    down, up, scale, shift = update
    for index in origin.columns:
        down = down[:, index]
    for index in origin.rows:
        up, scale, shift = up[index], None if scale is None else scale[index], None if shift is None else shift[index]
    return Update(down, up, scale, shift)


def _no_update(shape: tuple[int, ...]) -> Update:
    return Update(np.empty((0, shape[1]), np.float32), np.empty((shape[0], 0), np.float32))
