"""Finds the tokens behind each piece of a parsed reply, so that its text gets no logprobs of reasoning or markers."""

from collections import deque
from collections.abc import Iterable
from typing import Any


class ScoredText:
    def __init__(self) -> None:
        self._text, self._passed = "", 0  # what follows the last piece, and the length of all before it
        self._tokens = deque[tuple[int, int, Any]]()  # those not yet taken: where each starts and ends

    def add(self, entries: Iterable[Any]) -> None:
        """Appends the `PackedLogprobs` of further tokens."""
        for entry in entries:
            start = self._passed + len(self._text)
            self._text += entry.text or ""
            self._tokens.append((start, self._passed + len(self._text), entry))

    def take(self, piece: str) -> list[Any]:
        """The logprob entries behind the next piece of the reply. A token in two pieces goes with the first."""
        if (at := self._text.find(piece)) < 0:  # the parser wrote it, as it may a call's arguments
            return []
        first, self._text = self._passed + at, self._text[at + len(piece) :]
        self._passed, taken = first + len(piece), []
        while self._tokens and self._tokens[0][0] < self._passed:
            start, end, entry = self._tokens.popleft()
            if start >= first or end > first:
                taken.append(entry)
        return taken
