"""A step while it is being scheduled: its token budget, and the sequences that are in it."""

from spanwise.config import Capacity
from spanwise.core.sequence import Sequence

SECONDS_PER_ROW = 0.001  # the Python time that is charged as one row, so that a full step stalls nobody for long
DECODE_ATTENTION = 2  # a decode row's attention cost, in prefill rows, which share their reads of the KV cache
LOOKUPS_PER_ROW = 8  # the prefix cache hits, in blocks, that are charged as one row


class StepPlan:
    """The budget is in rows of the forward pass, and readouts are charged to it for what they have left to read.

    While groups share the engine, each also pays for its attention, its cache lookups and its time in Python. Those
    can take many times as long as its rows, and would be everyone's wait.
    """

    def __init__(self, capacity: Capacity, slots: list[Sequence], running: set[Sequence]) -> None:
        """`slots` are the sequences that may take part, in the queue's order."""
        self.slots = {sequence: place for place, sequence in enumerate(slots)}
        self.starts: dict[Sequence, int] = {}
        """The scheduled sequences, each with the first position that the step computes."""
        self.copies: list[tuple[int, int]] = []
        self.left: float = capacity.max_num_batched_tokens
        groups = len({sequence.group for sequence in slots})
        self.is_shared, self.share = groups > 1, capacity.max_num_batched_tokens / (groups + 1)
        """A share of the budget: there is one for each group's decoding, and one for prefill."""
        self._break_even, self._running = capacity.attention_break_even, running
        self._victims: list[Sequence] | None = None
        self._first_blocked = len(slots)

    def charge_decode(self, sequence: Sequence) -> None:
        """Charges at most a share, so that every group's first sequence has a row in every step."""
        if self.is_shared and self.share > 1:
            extra = DECODE_ATTENTION * sequence.num_computed / self._break_even + sequence.overhead / SECONDS_PER_ROW
            self.left -= min(1 + extra, self.share)
        else:
            self.left -= 1

    def prefill_length(self, sequence: Sequence) -> int:
        """How many positions fit in the rest of the budget. A span that cannot be chunked may overdraw it."""
        start = sequence.num_computed
        if not sequence.causal:
            return len(sequence) - start
        stop = min(len(sequence), start + max(1, int(self.left / self._row_cost(sequence))))
        return sequence.prompt.chunk_end(start, stop) - start

    def charge_prefill(self, sequence: Sequence, length: int, blocks_found: int) -> float:
        """Charges for computing `length` positions, and gives the cost."""
        gap, row_cost = len(sequence) - sequence.num_computed, self._row_cost(sequence)
        cost = max(1, length) * row_cost + sum(readout.backlog(sequence, length) for readout in sequence.readouts)
        if self.is_shared:
            cost += blocks_found / LOOKUPS_PER_ROW + (length == gap) * sequence.overhead / SECONDS_PER_ROW
        self.left -= cost
        return cost

    def may_start(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence may start: not if one ahead of it is short of blocks, and would preempt it."""
        return self.slots[sequence] < self._first_blocked

    def victim_for(self, sequence: Sequence) -> Sequence | None:
        """The sequence to preempt: the last in the queue that holds blocks and is not in the step, if it is behind."""
        if self._victims is None:
            self._victims = [*self.slots, *sorted(self._running - self.slots.keys(), key=lambda each: each.sort_key)]
        victims, place = self._victims, self.slots[sequence]
        while len(victims) > place + 1:
            if (victim := victims.pop()) in self._running and victim not in self.starts:
                return victim
        self._first_blocked = min(self._first_blocked, place)
        return None

    def _row_cost(self, sequence: Sequence) -> float:
        return 1 + self.is_shared * sequence.num_computed / self._break_even
