"""Proposes that the text goes on as it did when its last few tokens came before."""

import sys
from collections.abc import Iterable

from spanwise.core.sequence import Sequence
from spanwise.engine.scheduler import Scheduler
from spanwise.engine.speculation.proposer import Proposer

GAP = "\0"


def _spelled(ids: Iterable[int | None]) -> str:
    """A character for each position, so that a search runs in C and needs no index."""
    return "".join([GAP if token is None else chr(1 + token % sys.maxunicode) for token in ids])


class Lookup:
    """Searches one sequence for its own last tokens."""

    def __init__(self, prompt_ids: list[int | None], sizes: range) -> None:
        self._text, self._prompt_length, self._sizes = _spelled(prompt_ids), len(prompt_ids), sizes
        self.matched = 0
        """How many tokens before the source are known to equal the last ones."""
        self._source: int | None = None
        """The position that the next token would copy. It is followed for as long as it is right."""

    def propose(self, output_ids: list[int], count: int) -> list[int]:
        self.follow(output_ids)
        return self.continuation(min(count, max(1, self.matched - 1)))  # a short match is most often chance

    def follow(self, output_ids: list[int]) -> None:
        """Takes in the tokens that are new since the last call. A shallow copy can follow tokens of its own."""
        new, source = _spelled(output_ids[len(self._text) - self._prompt_length :]), self._source
        text = self._text = self._text + new
        if source is not None and text.startswith(new, source) and text[source + len(new)] != GAP:
            self._source, self.matched = source + len(new), self.matched + len(new)
        else:
            self._source, self.matched = self._find()

    def continuation(self, count: int) -> list[int]:
        """Up to `count` of the tokens that followed the match."""
        if (source := self._source) is None:
            return []
        following = (self._text[source : source + count] * count)[:count]  # a repeat may run on into its own copy
        return [ord(character) - 1 for character in following.partition(GAP)[0]]

    def _find(self) -> tuple[int | None, int]:
        """The position that followed the longest match, and of those the latest, with its length."""
        text = self._text
        for size in self._sizes:
            gram, end = text[-size:], len(text) - 1
            while GAP not in gram and (start := text.rfind(gram, 0, end)) >= 0:
                if text[start + size] != GAP:
                    return start + size, size
                end = start + size - 1
        return None, 0


class NgramProposer(Proposer):
    def __init__(self, shortest: int, longest: int) -> None:
        self._sizes = range(longest, shortest - 1, -1)
        self._lookups: dict[Sequence, Lookup] = {}

    def propose(self, wanted: dict[Sequence, int], scheduler: Scheduler) -> None:
        for sequence, count in wanted.items():
            if sequence not in self._lookups:
                self._lookups[sequence] = Lookup(sequence.prompt.token_ids, self._sizes)
            sequence.draft_ids = self._lookups[sequence].propose(sequence.output_ids, count)

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)

    def reset(self) -> None:
        self._lookups = {}
