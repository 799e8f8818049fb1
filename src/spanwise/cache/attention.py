"""The managers of paged keys and values, for full and sliding-window attention."""

from collections.abc import Iterable

from spanwise.cache.block_pool import BlockPool
from spanwise.cache.group_manager import Copies, GroupManager
from spanwise.core.sequence import Sequence
from spanwise.core.step import NULL_BLOCK


class FullAttentionManager(GroupManager[list[int]]):
    """Manages the blocks of layers that attend to every position.

    A table has a block for every `block_size` positions. Forks share a block until one of them writes to it.
    """

    def new_table(self) -> list[int]:
        return []

    def blocks(self, sequence: Sequence) -> list[int]:
        return self._table(sequence)

    def frozen_table(self, sequence: Sequence) -> tuple[int, ...]:
        return tuple(self._table(sequence))

    def match(self, sequence: Sequence, limit: int) -> int:
        for index in range(sequence.num_computed // self._block_size, limit):
            if self._pool.find(self._key(sequence, index)) is None:
                return index
        return limit

    def take_cached(self, sequence: Sequence, count: int) -> None:
        first, table = sequence.num_computed // self._block_size, self._table(sequence)
        found = self._pool.take([self._key(sequence, index) for index in range(first, count)])
        self._pool.release(table[first:count])
        table[first:count] = found

    def missing(self, sequence: Sequence, stop: int) -> int:
        table, (index, written) = sequence.block_tables[self._group], divmod(sequence.num_computed, self._block_size)
        if written and stop == sequence.num_computed + 1 == len(sequence):
            return self._pool.holders(table[index]) > 1  # as for most tokens: it goes in the block of the last one
        return max(0, self._needed(sequence, stop) - len(self._table(sequence))) + self._writes_shared_block(sequence)

    def reserve(self, sequence: Sequence, stop: int, copies: Copies) -> None:
        table, pool = self._table(sequence), self._pool
        if self._writes_shared_block(sequence):
            index = sequence.num_computed // self._block_size
            shared, table[index] = table[index], pool.allocate()
            copies.append((shared, table[index]))
            pool.release([shared])
        table += [pool.allocate() for _ in range(self._needed(sequence, stop) - len(table))]

    def publish(self, sequence: Sequence, full_blocks: Iterable[int]) -> None:
        """Publishes blocks before they are computed: a layer writes all its keys and values before it reads any."""
        for index in full_blocks:
            self._pool.publish(self._table(sequence)[index], self._key(sequence, index))

    def rewind(self, sequence: Sequence, length: int) -> bool:
        table, kept = self._table(sequence), -(-length // self._block_size)
        self._pool.release([block for block in table[kept:] if block != NULL_BLOCK])
        del table[kept:]
        for block in table[length // self._block_size :]:
            self._pool.unpublish(block)
        return True

    def _needed(self, sequence: Sequence, stop: int) -> int:
        """The blocks for all known positions, so that a prompt is started only if it can be finished."""
        return -(-max(stop, len(sequence)) // self._block_size)

    def _writes_shared_block(self, sequence: Sequence) -> bool:
        index, written = divmod(sequence.num_computed, self._block_size)
        writes = written > 0 and sequence.num_computed < len(sequence)
        return writes and self._pool.holders(self._table(sequence)[index]) > 1


class SlidingWindowManager(FullAttentionManager):
    """Frees the blocks that the window has passed, and leaves `NULL_BLOCK` in their places."""

    def __init__(self, pool: BlockPool, group: int, block_size: int, caching: bool, window: int) -> None:
        super().__init__(pool, group, block_size, caching)
        self._window = window

    def blocks(self, sequence: Sequence) -> list[int]:
        table = self._table(sequence)
        return table[table.count(NULL_BLOCK) :]

    def match(self, sequence: Sequence, limit: int) -> int:
        """Only the blocks within a prefix's last window need be cached."""
        own, index = sequence.num_computed // self._block_size, limit - 1
        while index >= max(own, self._first_seen(limit * self._block_size)):
            if self._pool.find(self._key(sequence, index)) is None:
                limit = index
            index -= 1
        return limit

    def take_cached(self, sequence: Sequence, count: int) -> None:
        table, own = self._table(sequence), sequence.num_computed // self._block_size
        first = max(own, self._first_seen(count * self._block_size))
        found = self._pool.take([self._key(sequence, index) for index in range(first, count)])
        self._pool.release(table[own:])
        del table[own:]
        self._free_before(table, self._first_seen(count * self._block_size))
        table += [NULL_BLOCK] * (first - own) + found

    def trim(self, sequence: Sequence) -> None:
        self._free_before(self._table(sequence), self._first_seen(sequence.num_settled))

    def rewind(self, sequence: Sequence, length: int) -> bool:
        super().rewind(sequence, length)
        first = min(self._first_seen(sequence.num_computed), sequence.num_computed // self._block_size)
        return NULL_BLOCK not in self._table(sequence)[first:]

    def _needed(self, sequence: Sequence, stop: int) -> int:
        return -(-stop // self._block_size)

    def _first_seen(self, position: int) -> int:
        """The first block that this position attends to."""
        return max(0, position + 1 - self._window) // self._block_size

    def _free_before(self, table: list[int], end: int) -> None:
        start = end = min(end, len(table))
        while start and table[start - 1] != NULL_BLOCK:
            start -= 1
        self._pool.release(table[start:end][::-1])  # the oldest is the first to be evicted
        table[start:end] = [NULL_BLOCK] * (end - start)
