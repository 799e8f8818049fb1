"""The manager of recurrent state, which cannot be rewound and so is kept as snapshots."""

from collections.abc import Iterator

from spanwise.cache.block_pool import BlockPool
from spanwise.cache.group_manager import Copies, GroupManager
from spanwise.cache.layout import RECURRENT_STATES
from spanwise.core.sequence import Sequence

SNAPSHOT_INTERVAL = 64  # blocks
State = tuple[int, ...]
"""The blocks that hold one state."""


class RecurrentManager(GroupManager[dict[int, State]]):
    """Manages recurrent state. A sequence's table maps a number of positions to the state after them.

    A step reads one state and writes others, and a state never changes once it is written. So forks share a state
    with no copy, each draft token has a state to fall back to, and a snapshot is only a state that is kept.

    The prefix cache gets a snapshot wherever prompts are likely to part: at a prompt's end, at a generation's end,
    at the end of a prefix that was found to be shared, and at a coarse interval. All lie on block boundaries.
    """

    def __init__(self, pool: BlockPool, group: int, block_size: int, caching: bool, state_blocks: int) -> None:
        super().__init__(pool, group, block_size, caching)
        self._parts = [part.to_bytes(4) for part in range(state_blocks)]
        self._started: set[Sequence] = set()

    def new_table(self) -> dict[int, State]:
        return {}

    def blocks(self, sequence: Sequence) -> list[int]:
        return [block for state in self._table(sequence).values() for block in state]

    def frozen_table(self, sequence: Sequence) -> tuple[tuple[int, State], ...]:
        return tuple(self._table(sequence).items())

    def match(self, sequence: Sequence, limit: int) -> int:
        counts = range(limit, sequence.num_computed // self._block_size, -1)
        return next((count for count in counts if self._is_cached(sequence, count)), 0)

    def take_cached(self, sequence: Sequence, count: int) -> None:
        found = tuple(self._pool.take(list(self._keys(sequence, count))))
        super().release(sequence)
        sequence.block_tables[self._group] = {count * self._block_size: found}

    def missing(self, sequence: Sequence, stop: int) -> int:
        """The blocks for one more state or, for a new sequence, for all that it and the started ones may come to hold.

        With less room than that, a new sequence would soon be preempted.
        """
        if stop in self._table(sequence):
            return 0
        if sequence in self._started:
            return len(self._parts)
        most = RECURRENT_STATES if self._caching else RECURRENT_STATES - 1
        return len(self._parts) * sum(max(0, most - len(self._table(own))) for own in (sequence, *self._started))

    def reserve(self, sequence: Sequence, stop: int, copies: Copies) -> None:
        self._started.add(sequence)
        if stop not in (table := self._table(sequence)):
            table[stop] = tuple([self._pool.allocate() for _ in self._parts])

    def reserve_snapshots(self, sequence: Sequence, start: int) -> None:
        size = self._block_size
        ends = range((start // size + 1) * size, sequence.num_computed + 1, size) if self._caching else range(0)
        for end in reversed(ends):
            if self._pool.free >= len(self._parts) and (end == ends[-1] or self._is_worth_keeping(sequence, end)):
                self.reserve(sequence, end, [])

    def trim(self, sequence: Sequence) -> None:
        """Publishes the snapshots worth keeping, and frees older states.

        Snapshots are published only now, so that no step reads a state that the same step writes.
        """
        self._started.add(sequence)  # a fork starts here
        table = self._table(sequence)
        boundaries = self._boundaries(sequence, sequence.num_settled)
        self._publish(sequence, [end for end in boundaries if self._is_worth_keeping(sequence, end)])
        # Nobody knows where a generation will end, so it holds its latest boundary.
        passed = [end for end in table if end < sequence.num_settled and end not in boundaries[-1:]]
        self._pool.release([block for end in passed for block in table.pop(end)])

    def rewind(self, sequence: Sequence, length: int) -> bool:
        table = self._table(sequence)
        self._pool.release([block for end in list(table) if end > sequence.num_computed for block in table.pop(end)])
        return sequence.num_computed == 0 or sequence.num_computed in table

    def release(self, sequence: Sequence) -> None:
        boundaries = self._boundaries(sequence, sequence.num_computed)
        self._publish(sequence, [end for end in boundaries[:-1] if self._is_worth_keeping(sequence, end)])
        self._publish(sequence, boundaries[-1:])
        self._started.discard(sequence)
        super().release(sequence)

    def _boundaries(self, sequence: Sequence, limit: int) -> list[int]:
        """The positions up to `limit` at which it holds a state that the prefix cache could use, in order."""
        table = self._table(sequence) if self._caching else {}
        return sorted(end for end in table if end <= limit and end % self._block_size == 0)

    def _is_worth_keeping(self, sequence: Sequence, end: int) -> bool:
        # Two at a prompt's end, since a chat template may write its last tokens differently on the next turn.
        is_prompt_end = 0 <= len(sequence.prompt) - end < 2 * self._block_size
        return is_prompt_end or end == sequence.shared_prefix or end % (SNAPSHOT_INTERVAL * self._block_size) == 0

    def _publish(self, sequence: Sequence, ends: list[int]) -> None:
        for end in ends:
            for block, key in zip(
                self._table(sequence)[end], self._keys(sequence, end // self._block_size), strict=True
            ):
                self._pool.publish(block, key)

    def _is_cached(self, sequence: Sequence, count: int) -> bool:
        return all(self._pool.find(key) is not None for key in self._keys(sequence, count))

    def _keys(self, sequence: Sequence, count: int) -> Iterator[bytes]:
        """The prefix cache's key for each block of the state after `count` blocks of positions."""
        key = self._key(sequence, count - 1)
        return (key + part for part in self._parts)
