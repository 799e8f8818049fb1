"""Turns each position's scores into its entry of `logprobs` or `prompt_logprobs`."""

import copy
import struct
from typing import Any

from spanwise.core.readout import Scores
from spanwise.engine.detokenizer import Detokenizer, TextStream
from spanwise.outputs import Logprob


class PackedLogprobs:
    """One position's logprobs in 12 bytes a token, where a dictionary of `Logprob` objects takes about 200."""

    __slots__ = ("_data", "text")

    def __init__(self, scores: Scores, text: str | None) -> None:
        self._data, self.text = struct.pack(_layout(len(scores.ids)), *scores.ids, *scores.values, *scores.ranks), text

    @property
    def logprob(self) -> float:
        """The logprob of the token that was chosen at this position, whose text is `text`."""
        return float(struct.unpack_from("f", self._data, len(self._data) // 3)[0])

    def unpack(self, detokenizer: Detokenizer | None) -> dict[int, Logprob]:
        count = len(self._data) // 12
        numbers = list(struct.unpack(_layout(count), self._data))
        return _entry(Scores(numbers[:count], numbers[count:-count], numbers[-count:]), self.text, detokenizer)


class LogprobWriter:
    """Collects one entry for each position. Chosen tokens are detokenised in context, so that they join to the text."""

    def __init__(self, detokenizer: Detokenizer | None, packs: bool) -> None:
        self.entries: list[Any] = []
        self._detokenizer, self._packs = detokenizer, packs
        self._stream = None if detokenizer is None else TextStream(detokenizer)

    def fork(self) -> "LogprobWriter":
        other = copy.copy(self)
        other.entries, other._stream = list(self.entries), copy.copy(self._stream)
        return other

    def write(self, token: int | None, scores: Scores | None) -> None:
        """Appends a position's entry. `token` is None for an embedding, and `scores` if nothing predicts the token."""
        text = None if self._stream is None or token is None else self._stream.add(token)
        if scores is None:
            self.entries.append(None)
        else:
            self.entries.append(
                PackedLogprobs(scores, text) if self._packs else _entry(scores, text, self._detokenizer)
            )


def _layout(count: int) -> str:
    return f"{count}i{count}f{count}i"  # the kernels compute logprobs in float32, so nothing is rounded


def _entry(scores: Scores, text: str | None, detokenizer: Detokenizer | None) -> dict[int, Logprob]:
    entry = {scores.ids[0]: Logprob(scores.values[0], scores.ranks[0], text)}
    for token, value, rank in zip(*scores, strict=True):
        if token not in entry:
            entry[token] = Logprob(value, rank, detokenizer.piece(token) if detokenizer else None)
    return entry
