"""Where each of a checkpoint's matrices goes in a model."""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from spanwise.kernels.formats.lazy_tensor import Origin

if TYPE_CHECKING:
    from spanwise.layers.linear import Linear


class WeightEntry(NamedTuple):
    """One use of a checkpoint's matrix: the cuts of `origin` become one of the parts of a fused matmul."""

    destination: "Linear"
    part: int
    origin: Origin


class WeightRegistry:
    """Layers register as a model is built. No matrix is read until it is packed, so the loader can first size them."""

    def __init__(self) -> None:
        self.matrices: list[Linear] = []
        self.entries: defaultdict[str, list[WeightEntry]] = defaultdict(list)
        """By the checkpoint's name."""
        self.unused: list[str] = []
        """The checkpoint's modules that are never run, so that an adapter's change to them can be ignored."""
        self.after_packing: list[Callable[[], None]] = []

    def add(self, matrix: "Linear", origins: list[Origin | None]) -> None:
        self.matrices.append(matrix)
        for part, origin in enumerate(origins):
            if origin is not None:
                self.entries[origin.name].append(WeightEntry(matrix, part, origin))

    @property
    def arithmetic(self) -> set[str]:
        """That of the matrices' formats."""
        return {matrix.format.arithmetic for matrix in self.matrices}

    def lora_targets(self) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the matrices that an adapter may change."""
        uses = ((name, entry) for name, entries in self.entries.items() for entry in entries)
        return {name: entry.origin.shape for name, entry in uses if entry.destination.takes_lora}
