"""Decides what each step computes."""

from itertools import groupby
from operator import attrgetter

from spanwise.cache.manager import KVCacheManager
from spanwise.config import Capacity
from spanwise.core.sequence import Sequence
from spanwise.core.span import Tile, Tokens
from spanwise.core.step import Run, Step
from spanwise.engine.fair_queue import FairQueue
from spanwise.engine.step_plan import StepPlan

# A group keeps the head of the line for prefill until one of its prompts is done, or for this long.
STEPS_PER_TURN, TILES_PER_TURN = 8, 32


class Scheduler:
    """Each step narrows the gap between known and computed positions, in the queue's order, under one token budget.

    Chunked prefill, decode, cache hits and resuming are all that one rule. A sequence preempts only those behind it
    in the queue, and the pool holds a whole context, so the first is never short of blocks.
    """

    def __init__(self, capacity: Capacity, preemptions: int = 0) -> None:
        """`preemptions` is the count of the scheduler that this one replaces, so that the metric only grows."""
        self.capacity = capacity
        self.cache = KVCacheManager(capacity)
        self.pool = self.cache.pool
        self.queue = FairQueue()
        self.running: set[Sequence] = set()
        """The sequences that hold blocks."""
        self.parked: set[Sequence] = set()
        """Sequences that left the queue to wait for a companion. They keep their blocks, but are preempted first."""
        self.preemptions = preemptions
        self._encoding: tuple[Sequence, Tile] | None = None
        self._to_trim: set[Sequence] = set()

    def add(self, sequence: Sequence) -> None:
        """Queues a new sequence, or a fork with its parent's blocks."""
        self.queue.add(sequence)
        if sequence.block_tables:
            self.cache.fork(sequence)
            self.running.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Drops a sequence, if it is queued or parked, and releases its blocks."""
        if self.queue.remove(sequence) or sequence in self.parked:
            self.parked.discard(sequence)
            self._release(sequence)
        if self._encoding and self._encoding[0] is sequence:
            self._encoding = None

    def park(self, sequence: Sequence) -> None:
        if self.queue.remove(sequence):
            self.parked.add(sequence)

    def unpark(self, sequence: Sequence) -> None:
        if sequence in self.parked:
            self.parked.remove(sequence)
            self.queue.add(sequence)

    def preempt_all(self) -> None:
        """Takes every sequence's blocks, so that each is computed again."""
        for sequence in list(self.running):
            self._release(sequence)

    def schedule(self) -> tuple[Step, list[Sequence]]:
        """The next step and the sequences in it, whose positions count as computed from now on."""
        for sequence in sorted(self._to_trim, key=attrgetter("id")):
            self.cache.trim(sequence)
        if self._encoding and self._encoding[1].embeddings is not None:
            self.queue.use_turn(self._encoding[0], 1 / TILES_PER_TURN)
        self._encoding = None
        plan = StepPlan(self.capacity, self.queue.first(self.capacity.max_num_seqs), self.running)
        for _, equals in groupby(plan.slots, attrgetter("priority")):
            self._schedule_priority(plan, [each for each in equals if each.waits_for is None or each.waits_for.done()])
        self._to_trim = set(plan.starts if self.cache.frees_early else ())
        taps = {tap for sequence in plan.starts for readout in sequence.readouts for tap in readout.taps}
        to_encode = self._encoding and self._encoding[1]
        return Step(self._runs(plan), tuple(plan.copies), tuple(sorted(taps)), to_encode), list(plan.starts)

    def confirm_draft_token(self, sequence: Sequence) -> None:
        """Counts the next draft token of the last step as computed."""
        self.cache.advance(sequence, 1)

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Undoes whatever was computed past the first `length` positions, such as rejected draft tokens."""
        if not self.cache.rewind(sequence, length):
            self._release(sequence)

    def _schedule_priority(self, plan: StepPlan, sequences: list[Sequence]) -> None:
        """Schedules one priority's sequences. Decoding goes first, but leaves prefill a share of the budget."""
        decoding, prefilling = list[Sequence](), list[Sequence]()
        for sequence in sequences:
            decodes = sequence.output_ids and len(sequence) - sequence.num_computed <= 1 and sequence in self.running
            (decoding if decodes else prefilling).append(sequence)
        kept = int(plan.share) if prefilling and plan.is_shared else 0
        early = {sequence for sequence in decoding if self._admit_decode(plan, sequence, kept)}
        for sequence in sorted(prefilling, key=self.queue.ticket):
            if not self._schedule_prefill(plan, sequence):
                break
        # Only now do they enter the step, so a prefill that is ahead of them in the queue could preempt them.
        for sequence in decoding:
            if (sequence in early and sequence in self.running) or self._admit_decode(plan, sequence, 0):
                self._enter(plan, sequence, len(sequence) - sequence.num_computed)

    def _admit_decode(self, plan: StepPlan, sequence: Sequence, kept: int) -> bool:
        """Charges for one decode row and reserves its KV blocks, if that leaves `kept` rows of the budget."""
        if plan.left < kept + 1 or sequence not in self.running:
            return False
        if self.cache.missing(sequence, stop := len(sequence)) and not self._reserve(plan, sequence, stop):
            return False
        plan.charge_decode(sequence)
        return True

    def _schedule_prefill(self, plan: StepPlan, sequence: Sequence) -> bool:
        """Gives a prefill the rest of the budget, if it is ready and its blocks fit. False if the step is full."""
        if sequence not in self.running and not plan.may_start(sequence):
            return True
        if (tile := self._awaited_tile(sequence)) is not None:
            self._encoding = self._encoding or (sequence, tile)
            return True
        # An encoder's prompt cannot be cut, so it waits for a step with room, or has one to itself.
        if plan.left < (1 if sequence.causal or not plan.starts else len(sequence)):
            return False
        found = self.cache.take_cached(sequence)
        length = plan.prefill_length(sequence)
        if self._reserve(plan, sequence, sequence.num_computed + length):
            if sequence.num_cached is None:
                sequence.num_cached = sequence.num_computed
            cost = plan.charge_prefill(sequence, length, found)
            self._enter(plan, sequence, length)
            is_done, turn = (
                sequence.num_computed == len(sequence),
                STEPS_PER_TURN * self.capacity.max_num_batched_tokens,
            )
            self.queue.use_turn(sequence, 1 if is_done else cost / turn)
        return True

    def _enter(self, plan: StepPlan, sequence: Sequence, length: int) -> None:
        plan.starts[sequence] = sequence.num_computed
        self.cache.advance(sequence, length)

    def _runs(self, plan: StepPlan) -> tuple[Run, ...]:
        runs, spare_rows = [], max(0, int(plan.left))
        for sequence, start in plan.starts.items():
            spans = sequence.cut(start, stop := sequence.num_computed)
            if sequence.draft_ids:
                self._fit_draft_tokens(sequence, spare_rows if start < stop == len(sequence) else 0)
                spare_rows, stop = spare_rows - len(sequence.draft_ids), stop + len(sequence.draft_ids)
                spans += [Tokens(tuple(sequence.draft_ids))] if sequence.draft_ids else []
            if stop > start:
                tables, positions = self.cache.tables_for_step(sequence, start), sequence.positions(start, stop)
                place = start, stop - start, tables, positions
                runs.append(Run(sequence.id, tuple(spans), *place, sequence.adapter, sequence.edits))
        return tuple(runs)

    def _fit_draft_tokens(self, sequence: Sequence, rows: int) -> None:
        """Draft tokens get only the rows and blocks that no known position needs."""
        count = 0
        for stop in range(len(sequence) + 1, len(sequence) + min(rows, len(sequence.draft_ids)) + 1):
            if self.cache.missing(sequence, stop) > self.pool.free:
                break
            self.cache.reserve(sequence, stop, [])
            count += 1
        del sequence.draft_ids[count:]

    def _reserve(self, plan: StepPlan, sequence: Sequence, stop: int) -> bool:
        """Reserves KV blocks to compute up to `stop`, preempting sequences behind it. False if they do not fit."""
        while (missing := self.cache.missing(sequence, stop)) and missing > self.pool.free:
            if (victim := plan.victim_for(sequence)) is None:
                if sequence not in self.running:
                    self._release(sequence)
                return False
            self._release(victim)
            self.preemptions += 1
            victim.num_preemptions += 1
        if missing:
            self.cache.reserve(sequence, stop, plan.copies)
        self.running.add(sequence)
        return True

    def _awaited_tile(self, sequence: Sequence) -> Tile | None:
        """The first image tile to encode before the sequence can start. Those in the prefix cache are skipped."""
        if sequence in self.running or not any(span.awaited_tile for span in sequence.prompt.spans):
            return None
        uncached = sequence.cut(self.cache.cached_length(sequence), len(sequence))
        return next((tile for span in uncached if (tile := span.awaited_tile)), None)

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        self.running.discard(sequence)
        self._to_trim.discard(sequence)
