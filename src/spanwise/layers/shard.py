"""One rank's share of the layers, under tensor parallelism."""

from collections.abc import Callable
from dataclasses import dataclass

from spanwise.kernels.buffer import Buffer


@dataclass(frozen=True)
class Shard:
    """A tensor-parallel rank, of `size` in all."""

    rank: int
    size: int
    all_reduce: Callable[[Buffer], None]
    """Replaces each rank's partial sums with their total."""

    def share(self, count: int, unit: int = 1) -> slice:
        """This rank's part of `count` units. With fewer units than ranks, several ranks hold the same one."""
        first = count * self.rank // self.size
        return slice(first * unit, max(first + 1, count * (self.rank + 1) // self.size) * unit)
