"""A readout says which hidden states a sequence reads, and what it makes of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from collections.abc import Sequence as Items
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self, cast

from spanwise.core.sequence import Sequence
from spanwise.core.step import Tap

if TYPE_CHECKING:
    from spanwise.kernels.buffer import Buffer
    from spanwise.kernels.dtypes import Array
    from spanwise.kernels.interface import Kernels
    from spanwise.lora.adapter import Adapter

READS_PER_ROW = 16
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


class LogitEdit(NamedTuple):
    """What to do to one row of logits, in the order of these fields."""

    row: int
    mask: Array | None = None
    """A bit for each token, little-endian. A token whose bit is clear is banned."""
    biases: Items[tuple[Array, Array]] = ()
    """Pairs of int32 token ids and float32 values to add. Minus infinity bans a token, and only such ids may repeat."""
    seen: tuple[Array, Array] | None = None
    """Distinct int32 ids for the repetition penalty, and as float32 how often each was generated."""
    penalties: tuple[float, float, float] = (1, 0, 0)
    """Repetition, frequency and presence."""


class StepOutput(Protocol):
    """What a step computed, as readouts see it. It is valid until the next step."""

    @property
    def kernels(self) -> Kernels[Any]: ...

    def hidden_states(self, reads: list[tuple[Sequence, range]]) -> Buffer:
        """`[positions, hidden size]`: the final hidden states of computed positions, cached ones included."""

    def tapped(self, tap: Tap, sequence: Sequence, positions: range) -> Buffer:
        """The activations at one of `Readout.taps`, for positions that this step computed."""

    def attention(self, layer: int, sequence: Sequence, positions: range) -> Array:
        """`[positions, heads, positions.stop]`: the map at an "attention" tap, for positions of this step."""

    def embeddings(self, sequence: Sequence, ids: list[int]) -> Buffer:
        """`[ids, hidden size]`: the input embeddings of tokens, under the sequence's adapter."""

    def logits(self, hidden_states: Buffer, adapters: Items[Adapter | None] = ()) -> Iterator[tuple[slice, Buffer]]:
        """Logits for a slice of the rows at a time, so that their size is bounded. Each is valid until the next.

        With `adapters`, each row goes through the LM head of its own.
        """

    def logits_at(self, reads: list[tuple[Sequence, range]]) -> Iterator[tuple[slice, Buffer]]:
        """As `logits`, for computed positions, each through the LM head of its sequence's adapter."""

    def score(self, logits: Buffer, ids: list[list[int]], tops: list[int], normalise: bool = True) -> list[Scores]:
        """For each row, scores its `ids` and its `top` likeliest tokens."""


class Readout(ABC):
    """One kind of output, such as sampling or pooling. It owns its state, so nothing is keyed on a batch row."""

    stage: ClassVar[int]
    """Kinds of readout run in this order within a step."""

    taps: tuple[Tap, ...] = ()
    """The activations that it reads beside the final hidden states. The cache does not keep those."""

    @classmethod
    def of(cls, sequence: Sequence) -> Self:
        """The readout of this kind that the sequence is known to have."""
        return cast(Self, sequence.readout(cls))

    def reusable(self, sequence: Sequence) -> int:
        """How many leading positions may come from the prefix cache."""
        return len(sequence)

    @abstractmethod
    def due(self, sequence: Sequence) -> range:
        """The computed positions that it wants to read now."""

    def backlog(self, sequence: Sequence, length: int) -> float:
        """The cost, in rows of the token budget, of reading computed positions in a step that computes `length` more.

        A cached prefix can leave a readout much to read.
        """
        return len(self.due(sequence)) / READS_PER_ROW

    @abstractmethod
    def fork(self) -> Self:
        """A copy of its state, for a fork of its sequence."""

    @classmethod
    @abstractmethod
    def run(cls, reads: list[tuple[Self, Sequence, range]], output: StepOutput) -> None:
        """Serves every due readout of this kind at once."""


def run_readouts(sequences: list[Sequence], output: StepOutput) -> None:
    """Runs the readouts that are due after a step, with one batched call for each kind."""
    kinds = defaultdict(list)
    for sequence in sequences:
        for readout in sequence.readouts:
            kinds[type(readout)].append((readout, sequence))
    for kind in sorted(kinds, key=lambda kind: kind.stage):
        reads = [
            (readout, sequence, positions)
            for readout, sequence in kinds[kind]
            if sequence.finish_reason is None and (positions := readout.due(sequence))
        ]
        if reads:
            kind.run(reads, output)
