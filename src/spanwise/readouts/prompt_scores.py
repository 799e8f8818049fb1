"""Computes prompt logprobs: the scores of a prompt's own tokens, from cached hidden states."""

from collections.abc import Hashable
from typing import NamedTuple, Self

from cachetools import LRUCache

from spanwise.core.readout import READS_PER_ROW, Readout, Scores, StepOutput
from spanwise.core.sequence import Sequence

MAX_POSITIONS_PER_STEP = 512  # a long cached prompt would otherwise stall every stream
MAX_KEPT_ENTRIES = 400_000  # about 40 MB
ENTRY_OVERHEAD = 4


class ScoreCache:
    """Scores already computed, found by the digest of the block that holds the scored token.

    The block before would not do: its digest does not cover that token.
    """

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.clear()

    def clear(self) -> None:
        self._entries: LRUCache[Hashable, Scores] = LRUCache(
            MAX_KEPT_ENTRIES, getsizeof=lambda scores: len(scores.ids) + ENTRY_OVERHEAD
        )

    def key(self, sequence: Sequence, position: int) -> Hashable | None:
        block, offset = divmod(position, self.block_size)
        if block >= len(sequence.prompt) // self.block_size:
            return None
        return sequence.digest(block, self.block_size), offset

    def find(self, key: Hashable, top: int) -> Scores | None:
        scores = self._entries.get(key)
        return scores if scores is not None and len(scores.ids) > top else None

    def keep(self, key: Hashable, scores: Scores) -> None:
        if len(scores.ids) < MAX_KEPT_ENTRIES // 100:
            self._entries[key] = scores


class _Missing(NamedTuple):
    """A score to compute once, for all who wait on it."""

    sequence: Sequence
    position: int
    token: int
    key: Hashable | None
    waiting: list["PromptScorer"]


class PromptScorer(Readout):
    """Scores each token of the prompt, and the `top` likeliest ones at its position."""

    stage = 1

    def __init__(self, top: int, cache: ScoreCache | None) -> None:
        self.scores: dict[int, Scores | None] = {0: None}
        """Each position's scores, until the request takes them. The first, and any with no token id, have None."""
        self._num_read = 0
        self.top, self._cache = top, cache

    def due(self, sequence: Sequence) -> range:
        start = self._num_read  # a token is scored from the position before it
        last = len(sequence.prompt) - sequence.num_latent - 1
        return range(start, min(sequence.num_computed, last, start + MAX_POSITIONS_PER_STEP))

    def backlog(self, sequence: Sequence, length: int) -> float:
        """Counts a row for each score that is not cached. Scores are cached by the block, so one in each is tested."""
        if not (positions := self.due(sequence)) or (cache := self._cache) is None:
            return len(positions)
        samples = positions[:: cache.block_size]
        missing = sum(not cache.find(cache.key(sequence, position + 1), self.top) for position in samples)
        return len(positions) * max(missing / len(samples), 1 / READS_PER_ROW)

    def fork(self) -> Self:
        return self  # forks come after the prompt, and share its scores

    @classmethod
    def run(cls, reads: list[tuple[Self, Sequence, range]], output: StepOutput) -> None:
        needed: dict[Hashable, _Missing] = {}
        for scorer, sequence, positions in reads:
            for position in positions:
                scorer._look_up(sequence, position + 1, needed)
        pending = list(needed.values())
        for start in range(0, len(pending), MAX_POSITIONS_PER_STEP):
            cls._compute(pending[start : start + MAX_POSITIONS_PER_STEP], output)

    @staticmethod
    def _compute(missing: list[_Missing], output: StepOutput) -> None:
        reads = [(item.sequence, range(item.position - 1, item.position)) for item in missing]
        for rows, logits in output.logits_at(reads):
            items = missing[rows]
            tops = [max(scorer.top for scorer in item.waiting) for item in items]
            for item, scores in zip(items, output.score(logits, [[item.token] for item in items], tops), strict=True):
                for scorer in item.waiting:
                    scorer.scores[item.position] = scorer._trimmed(scores)
                if item.key is not None and (cache := item.waiting[0]._cache) is not None:
                    cache.keep(item.key, scores)

    def _look_up(self, sequence: Sequence, position: int, needed: dict[Hashable, _Missing]) -> None:
        self.scores[position], self._num_read = None, position
        if (token := sequence.prompt.token_ids[position]) is None:
            return
        key = None if self._cache is None else self._cache.key(sequence, position)
        if self._cache is not None and (found := self._cache.find(key, self.top)):
            self.scores[position] = self._trimmed(found)
        else:
            missing = needed.setdefault(key or (self, position), _Missing(sequence, position, token, key, []))
            missing.waiting.append(self)

    def _trimmed(self, scores: Scores) -> Scores:
        size = 1 + self.top
        return (
            scores if len(scores.ids) == size else Scores(scores.ids[:size], scores.values[:size], scores.ranks[:size])
        )
