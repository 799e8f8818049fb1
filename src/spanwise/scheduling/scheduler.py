"""Decides what each step computes."""

from bisect import bisect_left, insort
from operator import attrgetter

from spanwise.core.config import Capacity
from spanwise.core.sequence import Sequence
from spanwise.core.spans import Span, Tokens
from spanwise.core.step import Run, Step
from spanwise.scheduling.block_pool import BlockPool

_RANK = attrgetter("rank")


class Scheduler:
    """Each step narrows the gap between known and computed positions, best rank first, under one budget.

    Chunked prefill, decode, cache hits and resuming are all that one rule. A sequence takes blocks
    only from those that rank below it, and the pool holds a whole context, so the best always advances.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pool = BlockPool(capacity.blocks)
        self.queue: list[Sequence] = []
        """Every unfinished sequence, by rank."""
        self.running: set[Sequence] = set()
        """Those that hold blocks."""
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        """Queues a new sequence, or a fork with its parent's blocks."""
        insort(self.queue, sequence, key=_RANK)
        if sequence.blocks:
            self.pool.retain(sequence.blocks)
            self.running.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Drops a sequence, if it is queued, and releases its blocks."""
        place = bisect_left(self.queue, sequence.rank, key=_RANK)
        if self.queue[place : place + 1] == [sequence]:
            del self.queue[place]
            self._release(sequence)

    def schedule(self) -> tuple[Step, list[Sequence]]:
        """The next step and the sequences in it, whose positions count as computed from now on.

        Their blocks are findable at once: a layer writes all its keys and values before it reads
        any, so requests that arrive together compute a shared prefix once, even within one step.
        """
        budget, rows = self.capacity.token_budget, 0
        starts: dict[Sequence, int] = {}
        copies: list[tuple[int, int]] = []
        preparing = None
        for sequence in self.queue[: self.capacity.max_sequences]:
            if (unready := self._first_unready(sequence)) is not None:
                preparing = unready if preparing is None else preparing
                continue
            # What cannot be cut waits for a step with room, or has one to itself.
            if (rows and rows + (1 if sequence.causal else len(sequence)) > budget) or not self._reserve(
                sequence, copies
            ):
                break
            starts[sequence] = sequence.computed
            gap = len(sequence) - sequence.computed
            length = min(gap, budget - rows) if sequence.causal else gap
            self.advance(sequence, length)
            rows += length
        layers = {layer for sequence in starts for readout in sequence.readouts for layer in readout.layers}
        return Step(self._runs(starts, budget - rows), tuple(copies), tuple(sorted(layers)), preparing), list(starts)

    def advance(self, sequence: Sequence, length: int) -> None:
        """Counts more of its known positions as computed, such as a guess that was confirmed."""
        start, size = sequence.computed, self.capacity.block_size
        sequence.computed += length
        if self.capacity.prefix_caching:
            for index in range(start // size, sequence.computed // size):
                self.pool.publish(sequence.blocks[index], sequence.digest(index, size))

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Undoes whatever was computed past its first `length` positions."""
        size = self.capacity.block_size
        del sequence.digests[length // size :]
        sequence.computed = min(sequence.computed, length)
        kept = -(-length // size)
        self.pool.release(sequence.blocks[kept:])
        del sequence.blocks[kept:]
        for block in sequence.blocks[length // size :]:
            self.pool.withdraw(block)

    def _runs(self, starts: dict[Sequence, int], spare_rows: int) -> tuple[Run, ...]:
        runs, rows = [], 0
        for sequence, start in starts.items():
            spans = sequence.cut(start, sequence.computed)
            if sequence.guesses:
                self._fit_guesses(sequence, spare_rows if start < sequence.computed == len(sequence) else 0)
                spare_rows -= len(sequence.guesses)
                spans += [Tokens(tuple(sequence.guesses))] if sequence.guesses else []
            if length := sequence.computed - start + len(sequence.guesses):
                positions = sequence.positions(start, start + length)
                runs.append(Run(tuple(spans), start, length, tuple(sequence.blocks), positions, sequence.adapter))
                sequence.first_row = rows - start
                rows += length
        return tuple(runs)

    def _fit_guesses(self, sequence: Sequence, rows: int) -> None:
        """Guesses get only the rows and blocks that no known position needs."""
        size = self.capacity.block_size
        del sequence.guesses[min(rows, (len(sequence.blocks) + self.pool.free) * size - len(sequence)) :]
        while len(sequence.blocks) * size < len(sequence) + len(sequence.guesses):
            sequence.blocks.append(self.pool.allocate())

    def _reserve(self, sequence: Sequence, copies: list[tuple[int, int]]) -> bool:
        """Gives it blocks for all its known positions, if it can."""
        starting = sequence not in self.running
        if starting:
            self._take_cached_prefix(sequence)
        missing = -(-len(sequence) // self.capacity.block_size) - len(sequence.blocks) if sequence.causal else 0
        while self.pool.free < missing + (self._shared_write(sequence) is not None):
            victim = max(self.running, key=_RANK)
            if victim is sequence:
                if starting:
                    self._release(sequence)
                return False
            self._release(victim)
            self.preemptions += 1

        if (index := self._shared_write(sequence)) is not None:
            shared, sequence.blocks[index] = sequence.blocks[index], self.pool.allocate()
            copies.append((shared, sequence.blocks[index]))
            self.pool.release([shared])
        sequence.blocks.extend(self.pool.allocate() for _ in range(missing))
        if sequence.cached is None:
            sequence.cached = sequence.computed
        return True

    def _first_unready(self, sequence: Sequence) -> Span | None:
        """What it needs before it can start. A span that the cache holds need not be ready."""
        if sequence in self.running or all(span.is_ready for span in sequence.prompt.spans):
            return None
        uncached = sequence.cut(len(self._cached_prefix(sequence)) * self.capacity.block_size, len(sequence))
        return next((span for span in uncached if not span.is_ready), None)

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        blocks, size = list[int](), self.capacity.block_size
        if self.capacity.prefix_caching and sequence.reads_cache:
            reusable = min([len(sequence), *(readout.reusable(sequence) for readout in sequence.readouts)])
            for index in range(reusable // size):
                if (block := self.pool.find(sequence.digest(index, size))) is None:
                    break
                blocks.append(block)
        return blocks

    def _take_cached_prefix(self, sequence: Sequence) -> None:
        sequence.blocks = self._cached_prefix(sequence)
        self.pool.retain(sequence.blocks)
        sequence.computed = len(sequence.blocks) * self.capacity.block_size
        self.running.add(sequence)

    def _shared_write(self, sequence: Sequence) -> int | None:
        """The place in its table of a block that it is about to write and that a fork also holds."""
        index, written = divmod(sequence.computed, self.capacity.block_size)
        writes = written and sequence.computed < len(sequence)
        return index if writes and self.pool.holders(sequence.blocks[index]) > 1 else None

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        self.running.discard(sequence)
        sequence.blocks, sequence.computed = [], 0
