"""What the manager of one group of layers provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from spanwise.cache.block_pool import BlockPool
from spanwise.core.sequence import Sequence

Table = TypeVar("Table", list[int], dict[int, tuple[int, ...]])
Copies = list[tuple[int, int]]


class GroupManager(ABC, Generic[Table]):
    """Keeps one of each sequence's `block_tables`. Lengths are in positions, and those of cache hits in blocks."""

    def __init__(self, pool: BlockPool, group: int, block_size: int, caching: bool) -> None:
        self._pool, self._group, self._block_size, self._caching = pool, group, block_size, caching
        self._suffix = group.to_bytes(2) if group else b""

    @abstractmethod
    def new_table(self) -> Table: ...

    @abstractmethod
    def blocks(self, sequence: Sequence) -> list[int]:
        """The blocks that the sequence holds."""

    @abstractmethod
    def frozen_table(self, sequence: Sequence) -> tuple[Any, ...]:
        """An immutable copy of the sequence's table, as a `Run` carries it."""

    @abstractmethod
    def match(self, sequence: Sequence, limit: int) -> int:
        """The longest prefix of at most `limit` blocks that the cache can resume from, or 0 if none is of use."""

    @abstractmethod
    def take_cached(self, sequence: Sequence, count: int) -> None:
        """Takes the cached blocks that resume the sequence after `count` blocks, which `match` has allowed."""

    @abstractmethod
    def missing(self, sequence: Sequence, stop: int) -> int:
        """How many blocks must be free for `reserve`."""

    @abstractmethod
    def reserve(self, sequence: Sequence, stop: int, copies: Copies) -> None:
        """Allocates what a step needs to compute the positions before `stop`, and lists any block to copy first."""

    @abstractmethod
    def rewind(self, sequence: Sequence, length: int) -> bool:
        """Drops what lies past `length` positions. False if what is left cannot be resumed from."""

    def reserve_snapshots(self, sequence: Sequence, start: int) -> None:
        """Takes blocks, if any are free, for the recurrent snapshots of a step that begins at `start`."""

    def publish(self, sequence: Sequence, full_blocks: Iterable[int]) -> None:
        """Offers the prefix cache the blocks that the coming step fills."""

    def trim(self, sequence: Sequence) -> None:
        """Between steps, frees what no later step will read."""

    def release(self, sequence: Sequence) -> None:
        self._pool.release(self.blocks(sequence))

    def _table(self, sequence: Sequence) -> Table:
        table: Table = sequence.block_tables[self._group]
        return table

    def _key(self, sequence: Sequence, index: int) -> bytes:
        """The prefix cache's key for this group's part of a block."""
        return sequence.digest(index, self._block_size) + self._suffix
