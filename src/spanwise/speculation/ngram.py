"""Guesses that the text goes on as it did when its last few tokens came before."""

from spanwise.core.sequence import Sequence
from spanwise.speculation.guesser import Guesser


class Lookup:
    """An index of one sequence's n-grams, which takes in each token once."""

    def __init__(self, prompt_ids: list[int | None], sizes: range) -> None:
        self._ids, self._prompt_length, self._sizes = list(prompt_ids), len(prompt_ids), sizes
        self._following: dict[int, int] = {}
        """By an n-gram's hash, the latest position that followed it."""
        self._indexed = 0
        self._source: int | None = None
        """The position that the next token would copy. It is followed for as long as it is right."""

    def guess(self, output_ids: list[int], count: int) -> list[int]:
        ids = self._ids
        for token in output_ids[len(ids) - self._prompt_length :]:
            self._source = self._source + 1 if self._source is not None and ids[self._source] == token else None
            ids.append(token)
        for position in range(self._indexed, len(ids)):
            if ids[position] is not None:
                self._following.update(dict.fromkeys(self._keys(position), position))
        self._indexed = len(ids)
        if self._source is None or ids[self._source] is None:
            found = (self._following[key] for key in self._keys(len(ids)) if key in self._following)
            self._source = next(found, None)
        if self._source is None:
            return []
        guesses = []
        for ahead in range(count):  # a repeat may run on into its own copy
            if (following := ids[self._source + ahead % (len(ids) - self._source)]) is None:
                break
            guesses.append(following)
        return guesses

    def _keys(self, position: int) -> list[int]:
        """Of the n-grams that end before it, longest first."""
        grams = (tuple(self._ids[position - size : position]) for size in self._sizes if size <= position)
        return [hash(gram) for gram in grams if None not in gram]


class NgramGuesser(Guesser):
    def __init__(self, shortest: int, longest: int) -> None:
        self._sizes = range(longest, shortest - 1, -1)
        self._lookups: dict[Sequence, Lookup] = {}

    def guess(self, wanted: dict[Sequence, int]) -> None:
        for sequence, count in wanted.items():
            if sequence not in self._lookups:
                self._lookups[sequence] = Lookup(sequence.prompt.token_ids, self._sizes)
            sequence.guesses = self._lookups[sequence].guess(sequence.output_ids, count)

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)

    def reset(self) -> None:
        self._lookups = {}
