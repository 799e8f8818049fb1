"""Turns a token classifier's result into labels, offsets and entities, equal to those of Transformers' pipeline."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from spanwise.kernels.dtypes import Array
from spanwise.outputs import PoolingOutput
from spanwise.prompts.tokenizers.offsets import Piece, spelled
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.readouts.pooling import Pooling
from spanwise.utils import checks

T = TypeVar("T")
OUTSIDE = "O"
TAGGED_BYTES = 768  # for each position: its piece, its label, its offsets and at most one entity

# From the probabilities of a word's tokens, `[tokens, labels]`, to the word's own.
WORD_SCORES: dict[str, Callable[[Array], Array]] = {
    "first": lambda rows: rows[0],
    "average": lambda rows: rows.mean(0),
    "max": lambda rows: rows[rows.max(1).argmax()],
}


class Tagged(NamedTuple):
    """A token or a word, with its label."""

    entity: str
    score: float
    word: str
    start: int
    end: int


class Tagger:
    """Labels one prompt's tokens. `pieces` has the text at each position, or is None if the prompt was not text."""

    def __init__(
        self, readout: Pooling, tokenizer: Tokenizer | None, pieces: list[Piece | None] | None, strategy: str | None
    ) -> None:
        if pieces is None and strategy is not None:
            raise checks.refusal(
                "aggregation_strategy",
                "aggregation_strategy finds entities only in plain text",
                "send text, or leave it out",
            )
        self._readout, self._labels, self._tokenizer = readout, readout.recipe.labels, cast(Tokenizer, tokenizer)
        self._pieces, self._strategy = pieces, strategy or "simple"

    def output(self, data: Any) -> PoolingOutput:
        probabilities = self._readout.probabilities()
        labels = [self._labels[best] for best in probabilities.argmax(1)]
        if self._pieces is None:
            return PoolingOutput(data, labels)
        offsets = [piece and (piece.start, piece.end) for piece in self._pieces]
        own = {position: piece for position, piece in enumerate(self._pieces) if piece}
        return PoolingOutput(data, labels, offsets, self._entities(own, probabilities))

    def _entities(self, pieces: dict[int, Piece], probabilities: Array) -> list[dict[str, Any]]:
        if self._strategy in WORD_SCORES:
            words = _runs(list(pieces), lambda _, position: pieces[position].continues_word)
            units = [self._word([pieces[at] for at in word], probabilities[word]) for word in words]
        else:
            units = [self._tagged(probabilities[at], piece.spelling, piece, piece) for at, piece in pieces.items()]
        if self._strategy == "none":
            numbered = zip(pieces, units, strict=True)
            return [{**unit._asdict(), "index": at} for at, unit in numbered if unit.entity != OUTSIDE]
        groups = map(self._group, _runs(units, _continues_entity))
        return [group for group in groups if group["entity_group"] != OUTSIDE]

    def _word(self, pieces: list[Piece], rows: Array) -> Tagged:
        text = spelled(self._tokenizer, [piece.spelling for piece in pieces])
        return self._tagged(WORD_SCORES[self._strategy](rows), text, pieces[0], pieces[-1])

    def _tagged(self, row: Array, text: str, first: Piece, last: Piece) -> Tagged:
        return Tagged(self._labels[row.argmax()], float(row.max()), text, first.start, last.end)

    def _group(self, units: list[Tagged]) -> dict[str, Any]:
        return {
            "entity_group": units[0].entity.split("-", 1)[-1],
            "score": float(np.mean([unit.score for unit in units])),
            "word": spelled(self._tokenizer, [unit.word for unit in units]),
            "start": units[0].start,
            "end": units[-1].end,
        }


def _continues_entity(before: Tagged, unit: Tagged) -> bool:
    kinds = {each.entity[2:] if each.entity.startswith(("B-", "I-")) else each.entity for each in (before, unit)}
    return len(kinds) == 1 and not unit.entity.startswith("B-")


def _runs(items: list[T], continues: Callable[[T, T], bool]) -> list[list[T]]:
    """Splits a list into runs, in which each item `continues` the one before it."""
    runs: list[list[T]] = []
    for item in items:
        if not runs or not continues(runs[-1][-1], item):
            runs.append([])
        runs[-1].append(item)
    return runs
