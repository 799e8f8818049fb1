"""What drafting costs on the machine at hand, measured as the engine runs."""

from collections import deque
from statistics import median_low

FIRST_PASS_COST, FIRST_ROW_COST = 0.4, 0.01  # where decoding is bound by the bytes that it reads
# A second row may take other kernels than a lone one. Charged by the row, that would keep drafts too short to repay it.
MAX_OVERHEAD = 0.2
SAMPLES, ENOUGH_SAMPLES = 5, 3
FIRST_TRIAL, LONGEST_WAIT = 4, 64  # steps that could draft
SURPRISE = 0.7  # a pass that takes under this share of its cost is soon tried again


class StepCosts:
    """The costs for one size of batch, in plain steps: those with no draft token.

    Each sample is a ratio of two times that lie next to each other, so a machine's drifting speed cancels out.
    """

    def __init__(self) -> None:
        self.draft_pass = FIRST_PASS_COST
        self.overhead, self.row = 0.0, FIRST_ROW_COST
        """What a step of the target's adds for having draft tokens, and then for each."""
        self._overheads = deque([self.overhead], SAMPLES)
        self._passes, self._rows = deque([self.draft_pass], SAMPLES), deque([self.row], SAMPLES)
        self._last: tuple[int, float] | None = None
        """The last step's draft tokens and seconds."""
        self._wait = self._until_trial = FIRST_TRIAL

    @property
    def is_measured(self) -> bool:
        return len(self._passes) >= ENOUGH_SAMPLES

    def take_trial(self) -> bool:
        """Counts a step, and tells whether it should go against the costs, so that both kinds of step stay measured."""
        self._until_trial -= 1
        if self._until_trial:
            return False
        self._wait = self._until_trial = min(4 * self._wait, LONGEST_WAIT)
        return True

    def record(self, drafted: int, seconds: float, pass_seconds: list[float]) -> None:
        """Takes in a step that checked `drafted` tokens in `seconds`, and the draft passes before it."""
        if self._last is not None and bool(self._last[0]) != bool(drafted):
            (_, plain), (rows, checking) = sorted([self._last, (drafted, seconds)])
            extra = max(0, checking / plain - 1)
            self._overheads.append(min(extra, MAX_OVERHEAD))
            self._rows.append(max(0, extra - MAX_OVERHEAD) / rows)
            self.overhead, self.row = median_low(self._overheads), median_low(self._rows)
        if pass_seconds:
            step_cost = 1 + (self.overhead + drafted * self.row if drafted else 0)
            self._passes.append(median_low(pass_seconds) / seconds * step_cost)
            self.draft_pass = median_low(self._passes)
            if self._passes[-1] < SURPRISE * self.draft_pass:
                self._until_trial = min(self._until_trial, FIRST_TRIAL)
        self._last = drafted, seconds

    def best_rate(self, batch_size: int, acceptances: list[float], depth: int) -> float:
        """The most tokens a batch can expect for a plain step's time, if some of it drafts up to `depth` tokens."""
        best = tokens = float(batch_size)
        for passes in range(1, depth + 1):
            tokens += sum([acceptance**passes for acceptance in acceptances])
            best = max(best, tokens / (1 + self.overhead + passes * (self.draft_pass + len(acceptances) * self.row)))
        return best
