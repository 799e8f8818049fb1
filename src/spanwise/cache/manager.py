"""The scheduler's view of the KV cache: every group of layers at once, over one pool of blocks."""

from typing import Any

from spanwise.cache.attention import FullAttentionManager, SlidingWindowManager
from spanwise.cache.block_pool import BlockPool
from spanwise.cache.group_manager import Copies, GroupManager
from spanwise.cache.layout import CacheLayout
from spanwise.cache.recurrent import RecurrentManager
from spanwise.cache.specs import Recurrent, Window
from spanwise.config import Capacity
from spanwise.core.sequence import Sequence


class KVCacheManager:
    """Allocates, shares and frees sequences' blocks. An encoder has no cache groups, so for it nothing happens."""

    def __init__(self, capacity: Capacity) -> None:
        self.pool = BlockPool(capacity.blocks)
        self._block_size, self._caching = capacity.block_size, capacity.prefix_caching
        self._groups = [self._manager(capacity.layout, index) for index in range(len(capacity.layout.groups))]
        self.frees_early = any(type(group) is not FullAttentionManager for group in self._groups)
        """Whether `trim` has anything to do."""

    def cached_length(self, sequence: Sequence) -> int:
        """The longest prefix that every group can resume from, or else what the sequence has computed."""
        if not (self._caching and sequence.reads_cache):
            return sequence.num_computed
        reusable = min([len(sequence), *(readout.reusable(sequence) for readout in sequence.readouts)])
        first, *others = self._groups
        count = first.match(sequence, reusable // self._block_size)
        if count * self._block_size > sequence.num_computed:
            sequence.shared_prefix = count * self._block_size
        agreed = None
        while count != agreed and count * self._block_size > sequence.num_computed:
            agreed = count
            for group in others:
                count = group.match(sequence, count)
        return max(count * self._block_size, sequence.num_computed)

    def take_cached(self, sequence: Sequence) -> int:
        """Skips what the prefix cache holds, and returns the number of blocks skipped.

        Some may have come since the sequence started, from a prompt that took turns with it.
        """
        sequence.block_tables = sequence.block_tables or [group.new_table() for group in self._groups]
        if (length := self.cached_length(sequence)) == (start := sequence.num_computed):
            return 0
        for group in self._groups:
            group.take_cached(sequence, length // self._block_size)
        sequence.num_computed = length
        return length // self._block_size - start // self._block_size

    def missing(self, sequence: Sequence, stop: int) -> int:
        """How many more blocks the sequence needs to compute the positions before `stop`."""
        count = 0
        for group in self._groups:
            count += group.missing(sequence, stop)
        return count

    def reserve(self, sequence: Sequence, stop: int, copies: Copies) -> None:
        """Allocates the blocks that `missing` counted, and adds any copy-on-write to `copies`."""
        for group in self._groups:
            group.reserve(sequence, stop, copies)

    def tables_for_step(self, sequence: Sequence, start: int) -> tuple[tuple[Any, ...], ...]:
        """The block tables for a step that begins at `start`. Call it last: it may take blocks for snapshots."""
        if not self.frees_early:
            if (tables := sequence.block_tables) != sequence.last_tables[0]:  # far cheaper than a copy
                sequence.last_tables = list(map(list, tables)), tuple(map(tuple, tables))
            return sequence.last_tables[1]
        for group in self._groups:
            group.reserve_snapshots(sequence, start)
        return tuple([group.frozen_table(sequence) for group in self._groups])

    def advance(self, sequence: Sequence, length: int) -> None:
        """Counts more positions as computed, and offers the blocks that they fill to the prefix cache."""
        start, size = sequence.num_computed, self._block_size
        sequence.num_computed += length
        if start % size + length >= size and self._caching:
            for group in self._groups:
                group.publish(sequence, range(start // size, sequence.num_computed // size))

    def trim(self, sequence: Sequence) -> None:
        """Between steps, frees the blocks that a window has passed and the recurrent states that are done with."""
        for group in self._groups:
            group.trim(sequence)

    def fork(self, sequence: Sequence) -> None:
        """Counts a fork as a holder of the blocks in the tables that it copied."""
        for group in self._groups:
            self.pool.retain(group.blocks(sequence))
        self.trim(sequence)

    def rewind(self, sequence: Sequence, length: int) -> bool:
        """Undoes whatever was computed past `length` positions. False if the sequence must then be released."""
        del sequence.digests[length // self._block_size :]
        sequence.num_computed = min(sequence.num_computed, length)
        resumable = [group.rewind(sequence, length) for group in self._groups if sequence.block_tables]
        return all(resumable)

    def release(self, sequence: Sequence) -> None:
        """Frees all the sequence's blocks, and resets its computed positions to 0."""
        for group in self._groups if sequence.block_tables else ():
            group.release(sequence)
        sequence.block_tables, sequence.last_tables, sequence.num_computed = [], ([], ()), 0

    def blocks(self, sequence: Sequence) -> list[int]:
        """Every block that the sequence holds."""
        return [block for group in self._groups if sequence.block_tables for block in group.blocks(sequence)]

    def _manager(self, layout: CacheLayout, index: int) -> GroupManager[Any]:
        spec, shared = layout.groups[index].spec, (self.pool, index, self._block_size, self._caching)
        if isinstance(spec, Window):
            return SlidingWindowManager(*shared, spec.size)
        if isinstance(spec, Recurrent):
            return RecurrentManager(*shared, layout.state_blocks[index])
        return FullAttentionManager(*shared)
