"""Proposes draft tokens with an int4 copy of the target, helped by n-gram lookup, for as long as that pays."""

import copy
import time
from collections import defaultdict

from spanwise.core.sequence import Sequence
from spanwise.core.step import Step
from spanwise.engine.scheduler import Scheduler
from spanwise.engine.speculation.config import SpeculativeConfig
from spanwise.engine.speculation.copy_runner import CopyRunner, Prediction
from spanwise.engine.speculation.ngram import Lookup
from spanwise.engine.speculation.proposer import Proposer
from spanwise.engine.speculation.step_costs import StepCosts
from spanwise.readouts.sampling import Sampler

TILE_ROWS = 16  # a CPU's matmul costs much more for one row past these
DRAFT_PASS_ROWS = 4  # in int4, these cost about as much as one
UNMEASURED_DEPTH = 2
COOLDOWN_STEPS = 3  # after a step in which nothing paid: on a small model, even deciding that costs a few percent
# Smaller gains are lost to noise in the costs, and to the slowest sequence, which a batch ends with.
MIN_GAIN, MIN_GAIN_PER_SEQUENCE = 0.12, 0.01
CONTEXT_UNIT = 2048  # costs are measured anew each time that a batch's positions double, from this many on

LONG_MATCH = 8  # tokens: what follows is right about as often as the copy is
EVEN_MATCH_SQUARED = 8  # what follows a match of n tokens is right with odds of about n² to this
MIN_CHANCE = 0.1

USUAL_ACCEPTANCE = 0.9
# How many tokens' evidence the priors count as. A miss shortens the next drafts sooner than it ends them.
ACCEPTANCE_PRIOR, TRUST_PRIOR = 5, 2
EVIDENCE_DECAY = 0.97  # per token, so that a sequence that was predicted badly is tried again
PAUSES = (0, 0, 6, 32, 128)  # tokens without a draft pass, by the number of steps in a row whose first token was wrong


class _History:
    """How the copy has fared on one sequence lately. It knows nothing of penalties, grammars or processors."""

    def __init__(self, lookup: Lookup) -> None:
        self.lookup = lookup
        self.confidences: list[float] = []
        """The copy's confidence in each current draft token that it drew. Looked-up tokens may follow them."""
        self._checked = self._expected = self._accepted = 0.0
        self._length = self._misses = self._resumes_at = 0

    @property
    def acceptance(self) -> float:
        """The chance that the copy's next token is right, or 0 while it pauses."""
        if self._length < self._resumes_at:
            return 0
        return (self._accepted + USUAL_ACCEPTANCE * ACCEPTANCE_PRIOR) / (self._checked + ACCEPTANCE_PRIOR)

    @property
    def trust(self) -> float:
        """How much of the copy's confidence has come true."""
        return min(1, (self._accepted + TRUST_PRIOR) / (self._expected + TRUST_PRIOR))

    def begin_step(self, output_ids: list[int]) -> None:
        self.lookup.follow(output_ids)
        self.confidences = []
        kept, self._length = EVIDENCE_DECAY ** (len(output_ids) - self._length), len(output_ids)
        self._checked *= kept
        self._expected *= kept
        self._accepted *= kept

    def learn(self, drafted: int, accepted: int) -> None:
        checked = self.confidences[: min(drafted, accepted + 1)]
        self._checked += len(checked)
        self._expected += sum(checked)
        self._accepted += min(accepted, len(checked))
        if checked:
            self._misses = 0 if accepted else min(self._misses + 1, len(PAUSES) - 1)
            self._resumes_at = self._length + PAUSES[self._misses]


class _Draft:
    """One sequence's `draft_ids`, while they grow to at most `limit`."""

    def __init__(self, sequence: Sequence, history: _History, limit: int) -> None:
        self.sequence, self._history, self._limit = sequence, history, limit
        self._lookup, self._ending_ids = copy.copy(history.lookup), Sampler.of(sequence).plan.ending_ids
        self._chance = 1.0
        """The chance that all the draft tokens so far are right."""

    @property
    def gain(self) -> float:
        """The tokens that one more draft pass can be expected to add."""
        is_free = self._lookup.matched >= LONG_MATCH
        return 0 if is_free or not self._room else self._chance * self._history.acceptance

    def guesses(self, count: int) -> list[int]:
        """Looked-up tokens for a draft pass to check, so that it may draw several tokens."""
        return [token for token, _ in self._looked_up(min(count, self._room - 1), MIN_CHANCE, 1)]

    def extend(self, predictions: list[Prediction], guesses: list[int]) -> None:
        """Takes a pass's tokens, up to the first that is not the guess in its place."""
        ids = self.sequence.draft_ids
        for (token, confidence), guess in zip(predictions, [*guesses, None], strict=False):
            if token >= 0:
                ids.append(token)
                self._history.confidences.append(confidence)
                self._chance *= confidence * self._history.trust
            if token < 0 or token in self._ending_ids:
                self.close()
            if token != guess or not self._room:
                break
        self._lookup.follow(self.sequence.output_ids + ids)

    def close(self) -> None:
        self._limit = len(self.sequence.draft_ids)

    def finish(self, row_price: float) -> float:
        """Adds the looked-up tokens that are worth a row of the target's step. Gives how many should be right."""
        found = self._looked_up(self._room, max(row_price, MIN_CHANCE), self._chance)
        self.sequence.draft_ids += [token for token, _ in found]
        return sum([chance for _, chance in found])

    @property
    def _room(self) -> int:
        return self._limit - len(self.sequence.draft_ids)

    def _looked_up(self, count: int, least: float, chance: float) -> list[tuple[int, float]]:
        """Up to `count` tokens, each with the running product of `chance` and theirs, while that is above `least`."""
        found = []
        for matched, token in enumerate(self._lookup.continuation(count), self._lookup.matched):
            if (chance := chance * matched**2 / (matched**2 + EVEN_MATCH_SQUARED)) <= least:
                break
            found.append((token, chance))
        return found


class SelfProposer(Proposer):
    """A draft pass is run if it can be expected to add more tokens than its time gives at the batch's best rate."""

    chooses_depth = True

    def __init__(self, config: SpeculativeConfig, runner: CopyRunner) -> None:
        self._runner, self._depth = runner, config.num_speculative_tokens
        self._sizes = range(config.prompt_lookup_max, config.prompt_lookup_min - 1, -1)
        self._costs: defaultdict[tuple[int, int], StepCosts] = defaultdict(StepCosts)
        """By the number of sequences and the scale of their contexts."""
        self._histories: dict[Sequence, _History] = {}
        self._rest = 0
        self._timing: tuple[StepCosts, int, list[float]] | None = None
        """For the current step: the costs that it is a sample of, its sequences, and each draft pass's seconds."""

    def propose(self, wanted: dict[Sequence, int], scheduler: Scheduler) -> None:
        batch = scheduler.queue.first(scheduler.capacity.max_num_seqs)
        costs = self._costs[len(batch), (sum(map(len, batch)) // CONTEXT_UNIT).bit_length()]
        pass_seconds: list[float] = []
        self._timing = costs, len(batch), pass_seconds
        if self._rest:
            self._rest -= 1
        # A sequence that is resuming after a preemption has no state yet for the copy to read.
        elif ready := {own: count for own, count in wanted.items() if own.num_computed == len(own) - 1}:
            pass_seconds += self._draft(ready, len(batch), costs, scheduler)

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._histories[sequence].learn(drafted, accepted)

    def time_step(self, step: Step, drafted: int, seconds: float) -> None:
        if self._timing is not None:
            (costs, batch_size, pass_seconds), self._timing = self._timing, None
            known_rows = sum([run.length for run in step.runs]) - drafted
            if known_rows == len(step.runs) == batch_size > 0 and step.to_encode is None:  # it only decoded
                costs.record(drafted, seconds, pass_seconds)

    def free_cache(self) -> None:
        self._runner.free_cache()

    def forget(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)

    def reset(self) -> None:
        self._histories, self._rest, self._timing = {}, 0, None

    def _draft(
        self, wanted: dict[Sequence, int], batch_size: int, costs: StepCosts, scheduler: Scheduler
    ) -> list[float]:
        """Runs the draft passes that pay, and returns the seconds that each took."""
        depth, histories = self._max_depth(batch_size, len(wanted)), {own: self._history(own) for own in wanted}
        rate = costs.best_rate(batch_size, [history.acceptance for history in histories.values()], depth)
        least_gain = batch_size * (MIN_GAIN + MIN_GAIN_PER_SEQUENCE * batch_size)
        # Prices are in tokens: those that the same time would give at the best rate.
        pays, row_price, pass_price = rate - batch_size > least_gain, rate * costs.row, rate * costs.draft_pass
        if not costs.take_trial():
            passes = pays * (depth if costs.is_measured else UNMEASURED_DEPTH)
        elif pays:
            return []
        else:
            passes, row_price, pass_price = 1, 0, 0

        drafts, seconds = [_Draft(own, histories[own], min(count, depth)) for own, count in wanted.items()], []
        for _ in range(passes):
            growing = [draft for draft in drafts if draft.gain > row_price]
            if sum([draft.gain - row_price for draft in growing]) <= pass_price:
                break
            began = time.perf_counter()
            self._grow(growing, scheduler)
            seconds.append(time.perf_counter() - began)
        looked_up = sum([draft.finish(row_price) for draft in drafts])
        for sequence in wanted:
            if seconds:  # the scheduler finds the pool as it left it, and gives known positions their blocks first
                scheduler.rewind(sequence, sequence.num_computed)
            elif looked_up <= least_gain + batch_size * costs.overhead:
                sequence.draft_ids, self._rest = [], COOLDOWN_STEPS
        return seconds

    def _history(self, sequence: Sequence) -> _History:
        if (history := self._histories.get(sequence)) is None:
            history = self._histories[sequence] = _History(Lookup(sequence.prompt.token_ids, self._sizes))
        history.begin_step(sequence.output_ids)
        return history

    def _max_depth(self, batch_size: int, drafting: int) -> int:
        """The most draft tokens for each sequence. On a CPU, they share the fewest tiles with room for one each."""
        if self._runner.kernels.on_gpu:
            return self._depth
        rows = batch_size + max(drafting, self._depth + 1 - batch_size)
        return min(self._depth, (rows + -rows % TILE_ROWS - batch_size) // drafting)

    def _grow(self, drafts: list[_Draft], scheduler: Scheduler) -> None:
        spare_rows = max(0, DRAFT_PASS_ROWS // len(drafts) - 1)
        guesses = {draft.sequence: draft.guesses(spare_rows) for draft in drafts}
        predictions = self._runner.predict(guesses, scheduler)
        for draft in drafts:
            if draft.sequence in predictions:
                draft.extend(predictions[draft.sequence], guesses[draft.sequence])
            else:
                draft.close()
