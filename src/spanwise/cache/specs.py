"""The kinds of state that a layer can declare. Layers that declare alike share a block table and a manager."""

import math
from dataclasses import dataclass, replace
from typing import Self

PAGE = 16
"""The positions whose keys and values are stored together. A block is a whole number of pages."""


def page_shape(num_kv_heads: int, head_dim: int, itemsize: int = 2) -> tuple[int, int, int]:
    """One layer's page: for each head, keys as `[head_dim, PAGE]` and values as `[PAGE, head_dim]`, padded.

    In int8, each of the two ends with a float32 scale for each position.
    """
    return num_kv_heads, 2, PAGE * (head_dim + -head_dim % PAGE + 4 * (itemsize == 1))


@dataclass(frozen=True)
class KeysAndValues:
    """The base of the specs whose state is paged keys and values."""

    num_kv_heads: int
    head_dim: int

    def block_bytes(self, block_size: int, itemsize: int) -> int:
        """What one layer takes of a block."""
        return math.prod(page_shape(self.num_kv_heads, self.head_dim, itemsize)) * itemsize * block_size // PAGE

    def shard(self, ranks: int) -> Self:
        """What each of this many tensor-parallel ranks holds. With too few heads, several hold the same one."""
        return replace(self, num_kv_heads=math.ceil(self.num_kv_heads / ranks))


@dataclass(frozen=True)
class Full(KeysAndValues):
    """Attention that keeps the keys and values of every position."""


@dataclass(frozen=True)
class Window(KeysAndValues):
    """Sliding-window attention, in which a position sees the last `size`, its own included."""

    size: int


@dataclass(frozen=True)
class Recurrent:
    """A float32 state of a fixed shape, which each position replaces, or such a state for each of `num_heads`."""

    shape: tuple[int, ...]
    num_heads: int | None = None

    @property
    def head_bytes(self) -> int:
        return math.ceil(math.prod(self.shape) / 16) * 64  # whole cache lines

    def heads_in(self, layers: int) -> int:
        return layers * (self.num_heads or 1)

    def shard(self, ranks: int) -> Self:
        """Ranks split the heads or, if there are none, the last axis."""
        if self.num_heads:
            return replace(self, num_heads=self.num_heads // ranks)
        return replace(self, shape=(*self.shape[:-1], self.shape[-1] // ranks))


@dataclass(frozen=True)
class Shared:
    """Attention that writes nothing, and reads the keys and values of an earlier layer."""

    layer: int


LayerSpec = Full | Window | Recurrent | Shared
GroupSpec = Full | Window | Recurrent
