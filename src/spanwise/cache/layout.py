"""How a model's layers are dealt into groups whose blocks all have one size, so that they can share one pool."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from spanwise.cache.specs import PAGE, Full, GroupSpec, KeysAndValues, LayerSpec, Recurrent, Shared, Window

RECURRENT_STATES = 3  # the state that a step reads, the one that it writes, and the latest snapshot


class CacheGroup(NamedTuple):
    """Layers that declare alike and lie in the same blocks."""

    spec: GroupSpec
    layers: tuple[int, ...]


@dataclass(frozen=True)
class CacheLayout:
    """The cache groups of a model's layers, and the size of the blocks that they share.

    The first group is always `Full`, if need be with no layers: its blocks also hold the final hidden states.

    That group sets the size of a block. Other attention is split into as many groups as it takes to fit that size. A
    recurrent state can be as large as the keys and values of a thousand positions, so it takes several blocks.
    """

    groups: tuple[CacheGroup, ...]
    block_size: int
    itemsize: int = 2
    """The bytes of one element of a key or value."""
    hidden_size: int = 0
    """The width of the final hidden states, or 0 where they are not kept."""
    state_blocks: Mapping[int, int] = field(default_factory=dict)
    """The blocks that one state takes, by the number of its recurrent group."""
    shared: Mapping[int, int] = field(default_factory=dict)
    """The layer that each `Shared` one reads."""

    @classmethod
    def of(cls, specs: Sequence[LayerSpec], block_size: int, itemsize: int, hidden_size: int) -> "CacheLayout":
        """Groups layers by the state that each declares in `specs`."""
        alike, shared, state_blocks = defaultdict[GroupSpec, list[int]](list), {}, {}
        for layer, spec in enumerate(specs):
            if isinstance(spec, Shared):
                shared[layer] = spec.layer
            else:
                alike[spec].append(layer)
        first = next((spec for spec in alike if isinstance(spec, Full)), Full(0, 0))
        groups = [CacheGroup(first, tuple(alike.pop(first, ())))]
        room = cls(tuple(groups), block_size, itemsize, hidden_size).used_bytes(0)
        for spec, layers in alike.items():
            if isinstance(spec, Recurrent):
                heads_a_block = max(1, round(room / spec.head_bytes))
                count, state_blocks[len(groups)] = 1, math.ceil(spec.heads_in(len(layers)) / heads_a_block)
            else:
                count = math.ceil(len(layers) / max(1, room // max(1, spec.block_bytes(block_size, itemsize))))
            groups += [CacheGroup(spec, tuple(layers[at::count])) for at in range(count)]
        return cls(tuple(groups), block_size, itemsize, hidden_size, state_blocks, shared)

    @property
    def block_bytes(self) -> int:
        """The size of every block in the pool: that of the largest group, padded.

        A page is an odd number of heads long: at a stride of a power of two, one head's pages evict each other.
        """
        pages = self.block_size // PAGE
        dims = [spec.head_dim for spec, layers in self.groups if layers and isinstance(spec, KeysAndValues)]
        unit = Full(1, dims[0]).block_bytes(PAGE, self.itemsize) if dims else 64
        largest = max(map(self.used_bytes, range(len(self.groups))))
        return (math.ceil(largest / pages / unit) | 1) * unit * pages

    def used_bytes(self, group: int) -> int:
        """How much of a block this group fills."""
        spec, layers = self.groups[group]
        if isinstance(spec, Recurrent):
            return math.ceil(spec.heads_in(len(layers)) / self.state_blocks[group]) * spec.head_bytes
        hidden_states = 0 if group else 4 * self.block_size * self.hidden_size
        return len(layers) * spec.block_bytes(self.block_size, self.itemsize) + hidden_states

    def blocks_for(self, length: int, chunk: int) -> int:
        """The most blocks that a sequence of this length holds, if a step computes at most `chunk` positions."""
        return sum(self._group_blocks_for(group, length, chunk) for group in range(len(self.groups)))

    def tokens_in(self, blocks: int, chunk: int) -> int:
        """The inverse of `blocks_for`."""
        lengths = range(1, blocks * self.block_size + 1)
        return bisect_right(lengths, blocks, key=lambda length: self.blocks_for(length, chunk))

    def _group_blocks_for(self, group: int, length: int, chunk: int) -> int:
        if isinstance(spec := self.groups[group].spec, Recurrent):
            return RECURRENT_STATES * self.state_blocks[group]
        whole = math.ceil(length / self.block_size)
        return min(whole, math.ceil((spec.size + chunk) / self.block_size) + 1) if isinstance(spec, Window) else whole

    def for_rank(self, ranks: int) -> "CacheLayout":
        """What one of this many tensor-parallel ranks holds: its share of each layer, and no hidden states."""
        groups = tuple(CacheGroup(spec.shard(ranks), layers) for spec, layers in self.groups)
        return replace(self, groups=groups, hidden_size=0)

    def without_layers(self) -> "CacheLayout":
        """What the ranks' caller holds: only the hidden states."""
        return replace(self, groups=tuple(CacheGroup(spec, ()) for spec, _ in self.groups), shared={})
