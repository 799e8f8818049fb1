"""The order in which unfinished sequences are served."""

import itertools
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from spanwise.core.sequence import Sequence

_SORT_KEY, _KEY = attrgetter("sort_key"), attrgetter("priority", "group")


@dataclass
class _Group:
    ticket: int
    """The group's place in the line for prefill."""
    used: float = 0
    """How much of its turn at the head of that line has passed, from 0 to 1."""
    sequences: list[Sequence] = field(default_factory=list)


class FairQueue:
    """Priorities are strict. Within one, groups take turns, so many samples or prompts from one caller shut nobody out.

    Within a group it is first come, first served.
    """

    def __init__(self) -> None:
        self._groups: dict[tuple[int, int], _Group] = {}
        self._keys: list[tuple[int, int]] = []
        self._tickets = itertools.count()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        """Within each priority: every group's first sequence, then every group's second, and so on."""
        for _, keys in itertools.groupby(self._keys, lambda key: key[0]):
            lines: Iterator[list[Sequence]] = (self._groups[key].sequences for key in keys)
            for place in itertools.count():
                longer = []
                for line in lines:
                    yield line[place]
                    if len(line) > place + 1:
                        longer.append(line)
                if len(longer) <= 1:
                    yield from itertools.islice(longer[0], place + 1, None) if longer else ()
                    break
                lines = iter(longer)

    def first(self, count: int) -> list[Sequence]:
        return list(itertools.islice(self, count))

    def add(self, sequence: Sequence) -> None:
        if (key := _KEY(sequence)) not in self._groups:
            self._groups[key] = _Group(next(self._tickets))
            insort(self._keys, key)
        insort(self._groups[key].sequences, sequence, key=_SORT_KEY)
        self._length += 1

    def remove(self, sequence: Sequence) -> bool:
        """Removes a sequence, and returns False if it was not queued."""
        line = self._groups[key].sequences if (key := _KEY(sequence)) in self._groups else []
        place = bisect_left(line, sequence.sort_key, key=_SORT_KEY)
        if line[place : place + 1] != [sequence]:
            return False
        del line[place]
        self._length -= 1
        if not line:
            del self._groups[key], self._keys[bisect_left(self._keys, key)]
        return True

    def ticket(self, sequence: Sequence) -> int:
        """The place of a sequence's group in the line for prefill."""
        return self._groups[_KEY(sequence)].ticket

    def use_turn(self, sequence: Sequence, share: float) -> None:
        """Uses up a `share` of a group's turn at prefill. After a whole one, the group goes to the back."""
        group = self._groups[_KEY(sequence)]
        group.used += share
        if group.used >= 1:
            group.ticket, group.used = next(self._tickets), 0
