"""The manager of recurrent state, which cannot be rewound and so is kept as snapshots."""

from spanwise.cache.group_manager import Copies, GroupManager
from spanwise.core.sequence import Sequence

SNAPSHOT_INTERVAL = 64  # blocks


class RecurrentManager(GroupManager[dict[int, int]]):
    """A table maps a number of positions to the block that holds the state after them.

    A step reads one block and writes others, and a block never changes once it is written. So forks share a state
    with no copy, each draft token has a state to fall back to, and a snapshot is only a block that is kept.

    The prefix cache gets a snapshot wherever prompts are likely to part: at a prompt's end, at a generation's end,
    at the end of a prefix that was found to be shared, and at a coarse interval. All lie on block boundaries.
    """

    def new_table(self) -> dict[int, int]:
        return {}

    def blocks(self, sequence: Sequence) -> list[int]:
        return list(self._table(sequence).values())

    def frozen(self, sequence: Sequence) -> tuple[tuple[int, int], ...]:
        return tuple(self._table(sequence).items())

    def match(self, sequence: Sequence, limit: int) -> int:
        counts = range(limit, sequence.num_computed // self._block_size, -1)
        return next((count for count in counts if self._pool.find(self._key(sequence, count - 1)) is not None), 0)

    def take_cached(self, sequence: Sequence, count: int) -> None:
        (found,) = self._pool.take([self._key(sequence, count - 1)])
        super().release(sequence)
        sequence.block_tables[self._group] = {count * self._block_size: found}

    def missing(self, sequence: Sequence, stop: int) -> int:
        return stop not in self._table(sequence)

    def reserve(self, sequence: Sequence, stop: int, copies: Copies) -> None:
        if stop not in (table := self._table(sequence)):
            table[stop] = self._pool.allocate()

    def reserve_spare(self, sequence: Sequence, start: int) -> None:
        size = self._block_size
        ends = range((start // size + 1) * size, sequence.num_computed + 1, size) if self._caching else range(0)
        for end in reversed(ends):
            if self._pool.free and (end == ends[-1] or self._is_worth_keeping(sequence, end)):
                self.reserve(sequence, end, [])

    def trim(self, sequence: Sequence) -> None:
        """Snapshots are published only now, so that no step reads a state that the same step writes."""
        table = self._table(sequence)
        boundaries = self._boundaries(sequence, sequence.num_settled)
        self._publish(sequence, [end for end in boundaries if self._is_worth_keeping(sequence, end)])
        # Nobody knows where a generation will end, so it holds its latest boundary.
        passed = [end for end in table if end < sequence.num_settled and end not in boundaries[-1:]]
        self._pool.release([table.pop(end) for end in passed])

    def rewind(self, sequence: Sequence, length: int) -> bool:
        table = self._table(sequence)
        self._pool.release([table.pop(end) for end in list(table) if end > sequence.num_computed])
        return sequence.num_computed == 0 or sequence.num_computed in table

    def release(self, sequence: Sequence) -> None:
        boundaries = self._boundaries(sequence, sequence.num_computed)
        self._publish(sequence, [end for end in boundaries[:-1] if self._is_worth_keeping(sequence, end)])
        self._publish(sequence, boundaries[-1:])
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
            self._pool.publish(self._table(sequence)[end], self._key(sequence, end // self._block_size - 1))
