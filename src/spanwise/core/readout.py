"""A readout says which hidden states a sequence reads, and what it makes of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol, Self, cast

from spanwise.core.sequence import Sequence

if TYPE_CHECKING:
    from torch import Tensor

READS_A_ROW = 16
"""Reading this many positions' hidden states costs about as much as computing one."""


class Draw(NamedTuple):
    """How to pick a token from one row of logits. `uniform` is in [0, 1), and is all the randomness."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float


class Scores(NamedTuple):
    """One position's scores: the tokens asked for, then the likeliest ones, best first."""

    ids: list[int]
    values: list[float]
    ranks: list[int]


class Head(Protocol):
    """What readouts may ask of the model."""

    def states(self, reads: list[tuple[Sequence, range]]) -> Tensor:
        """Final hidden states of computed positions, concatenated."""

    def layer_states(self, sequence: Sequence, positions: range, layer: int) -> Tensor:
        """States of one of `Readout.layers`, for positions that this step computed."""

    def logits(self, states: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Logits in slices of bounded size. Each is valid until the next."""

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        """See `Kernels.sample`."""

    def score(self, logits: Tensor, ids: list[list[int]], tops: list[int], normalise: bool = True) -> list[Scores]:
        """For each row, scores its `ids` and its `top` likeliest tokens."""


class Readout(ABC):
    """Owns its own state, so nothing is keyed on a batch row."""

    stage: ClassVar[int]
    """Kinds of readout run in this order within a step."""

    layers: tuple[int, ...] = ()
    """Layers that it reads besides the last. The cache does not keep those."""

    @classmethod
    def of(cls, sequence: Sequence) -> Self:
        """The one of this kind that the sequence is known to have."""
        return cast(Self, sequence.readout(cls))

    def reusable(self, sequence: Sequence) -> int:
        """How many leading positions may come from the prefix cache."""
        return len(sequence)

    @abstractmethod
    def due(self, sequence: Sequence) -> range:
        """The computed positions that it wants to read now."""

    def backlog(self, sequence: Sequence, length: int) -> float:
        """What it will read of the positions computed so far, in a step that computes `length` more.

        It is in rows of the token budget. A cached prefix can leave it much to read.
        """
        return len(self.due(sequence)) / READS_A_ROW

    @abstractmethod
    def fork(self) -> Self:
        """Its state, for a sequence that goes its own way from here."""

    @classmethod
    @abstractmethod
    def run(cls, reads: list[tuple[Self, Sequence, range]], head: Head) -> None:
        """Serves every due readout of this kind at once."""


def run_readouts(sequences: list[Sequence], head: Head) -> None:
    kinds = {type(readout) for sequence in sequences for readout in sequence.readouts}
    for kind in sorted(kinds, key=lambda kind: kind.stage):
        reads = [
            (readout, sequence, positions)
            for sequence in sequences
            if sequence.finish_reason is None
            for readout in sequence.readouts
            if type(readout) is kind and (positions := readout.due(sequence))
        ]
        if reads:
            kind.run(reads, head)
