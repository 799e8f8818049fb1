"""Decides which sequences get draft tokens, and how many."""

from dataclasses import dataclass

from spanwise.core.sequence import Sequence
from spanwise.engine.scheduler import Scheduler
from spanwise.engine.speculation.config import SpeculativeConfig
from spanwise.engine.speculation.proposer import Proposer
from spanwise.readouts.sampling import Sampler

LONGEST_PAUSE = 32


@dataclass
class _Record:
    num_drafts: int
    misses: int = 0
    """Steps in a row whose first draft token was rejected."""
    resumes_at: int = 0


class Speculator:
    """Asks a `Proposer` for draft tokens, and adapts each sequence's draft length to its acceptance."""

    def __init__(self, config: SpeculativeConfig, proposer: Proposer) -> None:
        self._config, self.proposer = config, proposer
        self._records: dict[Sequence, _Record] = {}

    def propose(self, scheduler: Scheduler) -> list[Sequence]:
        """Drafts for the sequences that are about to decode in a step with rows to spare, and returns those."""
        batch = scheduler.queue.first(scheduler.capacity.max_num_seqs)
        if len(batch) > self._config.disable_by_batch_size:
            return []
        room = scheduler.capacity.max_num_batched_tokens - sum(len(each) - each.num_computed for each in batch)
        wanted = {}
        for sequence in batch:
            sampler, made = sequence.readout(Sampler), len(sequence.output_ids)
            if sampler is None or sampler.plan.params.use_beam_search or not made or sequence not in scheduler.running:
                continue
            if sequence.waits_for is not None or sequence.companion is not None:
                continue
            record = self._records.setdefault(sequence, _Record(self._config.num_speculative_tokens))
            if (
                made >= record.resumes_at
                and (count := min(record.num_drafts, sampler.plan.max_tokens - made - 1, room)) > 0
            ):
                wanted[sequence] = count
                room -= count
        self.proposer.propose(wanted, scheduler)
        return [sequence for sequence in wanted if sequence.draft_ids]

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Acceptance lengthens a sequence's drafts, rejection shortens them, and each further miss doubles a pause."""
        if (record := self._records.get(sequence)) is None:
            return
        self.proposer.learn(sequence, drafted, accepted)
        if accepted == drafted or self.proposer.chooses_depth:
            record.num_drafts = min(2 * record.num_drafts, self._config.num_speculative_tokens)
        else:
            record.num_drafts = max(accepted + 1, record.num_drafts // 2)
        record.misses = 0 if accepted else record.misses + 1
        record.resumes_at = len(sequence.output_ids) + min(2**record.misses // 4, LONGEST_PAUSE)

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self.proposer.forget(sequence)

    def reset(self) -> None:
        self._records = {}
        self.proposer.reset()
