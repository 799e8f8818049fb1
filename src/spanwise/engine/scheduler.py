"""Decides what each step computes."""

from itertools import groupby
from operator import attrgetter

from spanwise.cache.block_pool import BlockPool
from spanwise.config import Capacity
from spanwise.core.sequence import Sequence
from spanwise.core.span import Span, Tokens
from spanwise.core.step import Run, Step
from spanwise.engine.fair_queue import FairQueue
from spanwise.engine.step_plan import StepPlan

# A group keeps the head of the line for prefill until one of its prompts is done, or for this long.
STEPS_A_TURN, VIEWS_A_TURN = 8, 32


class Scheduler:
    """Each step narrows the gap between known and computed positions, in the queue's order, under one budget.

    Chunked prefill, decode, cache hits and resuming are all that one rule. A sequence takes blocks only
    from those behind it in the queue, and the pool holds a whole context, so the first is never short of them.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pool = BlockPool(capacity.blocks)
        self.queue = FairQueue()
        self.running: set[Sequence] = set()
        """Those that hold blocks."""
        self.preemptions = 0
        self._preparing: tuple[Sequence, Span] | None = None

    def add(self, sequence: Sequence) -> None:
        """Queues a new sequence, or a fork with its parent's blocks."""
        self.queue.add(sequence)
        if sequence.blocks:
            self.pool.retain(sequence.blocks)
            self.running.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Drops a sequence, if it is queued, and releases its blocks."""
        if self.queue.remove(sequence):
            self._release(sequence)
        if self._preparing and self._preparing[0] is sequence:
            self._preparing = None

    def schedule(self) -> tuple[Step, list[Sequence]]:
        """The next step and the sequences in it, whose positions count as computed from now on.

        Their blocks are findable at once: a layer writes all its keys and values before it reads
        any, so requests that arrive together compute a shared prefix once, even within one step.
        """
        if self._preparing and self._preparing[1].is_ready:
            self.queue.use_turn(self._preparing[0], 1 / VIEWS_A_TURN)
        self._preparing = None
        plan = StepPlan(self.capacity, self.queue.first(self.capacity.max_num_seqs), self.running)
        for _, equals in groupby(plan.slots, attrgetter("priority")):
            self._schedule_equals(plan, [each for each in equals if each.waits_for is None or each.waits_for.done()])
        layers = {layer for sequence in plan.starts for readout in sequence.readouts for layer in readout.layers}
        preparing = self._preparing and self._preparing[1]
        return Step(self._runs(plan), tuple(plan.copies), tuple(sorted(layers)), preparing), list(plan.starts)

    def _schedule_equals(self, plan: StepPlan, sequences: list[Sequence]) -> None:
        """Decoding goes first, so that no prompt stalls a stream, but it leaves prefill a share of the budget."""
        decoding, prefilling = list[Sequence](), list[Sequence]()
        for sequence in sequences:
            decodes = sequence.output_ids and len(sequence) - sequence.num_computed <= 1 and sequence in self.running
            (decoding if decodes else prefilling).append(sequence)
        kept = int(plan.share) if prefilling and plan.is_shared else 0
        early = {sequence for sequence in decoding if self._admit_decode(plan, sequence, kept)}
        for sequence in sorted(prefilling, key=self.queue.ticket):
            if not self._schedule_prefill(plan, sequence):
                break
        # Only now do they enter the step, so a prefill that is ahead of them in the queue could take their blocks.
        for sequence in decoding:
            if (sequence in early and sequence in self.running) or self._admit_decode(plan, sequence, 0):
                self._enter(plan, sequence, len(sequence) - sequence.num_computed)

    def _admit_decode(self, plan: StepPlan, sequence: Sequence, kept: int) -> bool:
        """Pays for its row and reserves its blocks, if that leaves `kept` rows of the budget."""
        is_admitted = plan.left >= kept + 1 and sequence in self.running and self._reserve(plan, sequence)
        if is_admitted:
            plan.charge_decode(sequence)
        return is_admitted

    def _schedule_prefill(self, plan: StepPlan, sequence: Sequence) -> bool:
        """Gives it what is left of the budget, if it is ready and has blocks. False if the step is full."""
        if sequence not in self.running and not plan.may_start(sequence):
            return True
        if (unready := self._first_unready(sequence)) is not None:
            self._preparing = self._preparing or (sequence, unready)
            return True
        # An encoder's prompt cannot be cut, so it waits for a step with room, or has one to itself.
        if plan.left < (1 if sequence.causal or not plan.starts else len(sequence)):
            return False
        found = self._take_cached_blocks(sequence)
        if self._reserve(plan, sequence):
            if sequence.num_cached is None:
                sequence.num_cached = sequence.num_computed
            length, cost = plan.charge_prefill(sequence, found)
            self._enter(plan, sequence, length)
            is_done = sequence.num_computed == len(sequence)
            self.queue.use_turn(
                sequence, 1 if is_done else cost / (STEPS_A_TURN * self.capacity.max_num_batched_tokens)
            )
        return True

    def _enter(self, plan: StepPlan, sequence: Sequence, length: int) -> None:
        plan.starts[sequence] = sequence.num_computed
        self.advance(sequence, length)

    def advance(self, sequence: Sequence, length: int) -> None:
        """Counts more of its known positions as computed, such as a guess that was confirmed."""
        start, size = sequence.num_computed, self.capacity.block_size
        sequence.num_computed += length
        if self.capacity.prefix_caching:
            for index in range(start // size, sequence.num_computed // size):
                self.pool.publish(sequence.blocks[index], sequence.digest(index, size))

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Undoes whatever was computed past its first `length` positions."""
        size = self.capacity.block_size
        del sequence.digests[length // size :]
        sequence.num_computed = min(sequence.num_computed, length)
        kept = -(-length // size)
        self.pool.release(sequence.blocks[kept:])
        del sequence.blocks[kept:]
        for block in sequence.blocks[length // size :]:
            self.pool.withdraw(block)

    def _runs(self, plan: StepPlan) -> tuple[Run, ...]:
        runs, rows, spare_rows = [], 0, max(0, int(plan.left))
        for sequence, start in plan.starts.items():
            spans = sequence.cut(start, sequence.num_computed)
            if sequence.draft_ids:
                self._fit_guesses(sequence, spare_rows if start < sequence.num_computed == len(sequence) else 0)
                spare_rows -= len(sequence.draft_ids)
                spans += [Tokens(tuple(sequence.draft_ids))] if sequence.draft_ids else []
            if length := sequence.num_computed - start + len(sequence.draft_ids):
                positions = sequence.positions(start, start + length)
                runs.append(Run(tuple(spans), start, length, tuple(sequence.blocks), positions, sequence.adapter))
                sequence.first_row = rows - start
                rows += length
        return tuple(runs)

    def _fit_guesses(self, sequence: Sequence, rows: int) -> None:
        """Guesses get only the rows and blocks that no known position needs."""
        size = self.capacity.block_size
        del sequence.draft_ids[min(rows, (len(sequence.blocks) + self.pool.free) * size - len(sequence)) :]
        while len(sequence.blocks) * size < len(sequence) + len(sequence.draft_ids):
            sequence.blocks.append(self.pool.allocate())

    def _reserve(self, plan: StepPlan, sequence: Sequence) -> bool:
        """Reserves KV blocks for all its known positions, preempting those behind it. False if they do not fit."""
        missing = -(-len(sequence) // self.capacity.block_size) - len(sequence.blocks) if sequence.causal else 0
        while self.pool.free < missing + (self._shared_write(sequence) is not None):
            if (victim := plan.victim_for(sequence)) is None:
                if sequence not in self.running:
                    self._release(sequence)
                return False
            self._release(victim)
            self.preemptions += 1

        if (index := self._shared_write(sequence)) is not None:
            shared, sequence.blocks[index] = sequence.blocks[index], self.pool.allocate()
            plan.copies.append((shared, sequence.blocks[index]))
            self.pool.release([shared])
        sequence.blocks.extend(self.pool.allocate() for _ in range(missing))
        self.running.add(sequence)
        return True

    def _first_unready(self, sequence: Sequence) -> Span | None:
        """What it needs before it can start. A span that the cache holds need not be ready."""
        if sequence in self.running or all(span.is_ready for span in sequence.prompt.spans):
            return None
        uncached = sequence.cut(len(self._cached_blocks(sequence)) * self.capacity.block_size, len(sequence))
        return next((span for span in uncached if not span.is_ready), None)

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        """Those that the prefix cache has, from its first block that is not wholly computed."""
        blocks, size = list[int](), self.capacity.block_size
        if self.capacity.prefix_caching and sequence.reads_cache:
            reusable = min([len(sequence), *(readout.reusable(sequence) for readout in sequence.readouts)])
            for index in range(sequence.num_computed // size, reusable // size):
                if (block := self.pool.find(sequence.digest(index, size))) is None:
                    break
                blocks.append(block)
        return blocks

    def _take_cached_blocks(self, sequence: Sequence) -> int:
        """Gives how many. Some may have come since it started, from a prompt that took turns with it."""
        if found := self._cached_blocks(sequence):
            first = sequence.num_computed // self.capacity.block_size
            places = slice(first, first + len(found))
            self.pool.retain(found)
            self.pool.release(sequence.blocks[places])
            sequence.blocks[places], sequence.num_computed = found, places.stop * self.capacity.block_size
        return len(found)

    def _shared_write(self, sequence: Sequence) -> int | None:
        """The place in its table of a block that it is about to write and that a fork also holds."""
        index, written = divmod(sequence.num_computed, self.capacity.block_size)
        writes = written and sequence.num_computed < len(sequence)
        return index if writes and self.pool.holders(sequence.blocks[index]) > 1 else None

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        self.running.discard(sequence)
        sequence.blocks, sequence.num_computed = [], 0
