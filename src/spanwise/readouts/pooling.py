"""Readouts whose result is one tensor: pooled vectors, class scores and maps."""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import numpy as np

from spanwise.core.readout import READS_PER_ROW, Readout, StepOutput
from spanwise.core.sequence import Sequence
from spanwise.core.span import Encoded
from spanwise.kernels.dtypes import Array
from spanwise.layers.linear import Linear
from spanwise.models.model import Segmenter

ROWS_PER_ACTIVATION = 256  # at a time, since that takes several copies in float64

# NumPy, on one request's rows at a time, so that no sum depends on the batch or the thread count.
# Each takes the rows, and the position of the first.
POOLINGS: dict[str, Callable[[Array, int], Array]] = {
    "cls": lambda rows, _: rows[:1],
    "max": lambda rows, _: rows.max(0, keepdims=True),
    "mean": lambda rows, _: rows.mean(0, np.float64, keepdims=True),
    "patch_mean": lambda rows, _: rows[1:].mean(0, np.float64, keepdims=True),  # without the class token
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0, np.float64, keepdims=True) / np.sqrt(len(rows)),
    "weightedmean": lambda rows, first: np.average(rows, 0, np.arange(1.0, len(rows) + 1) + first, keepdims=True),
    "lasttoken": lambda rows, _: rows[-1:],
    "all": lambda rows, _: rows,
}
POOLER_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "normalise": lambda x: x / np.maximum(np.sqrt((x * x).sum(-1, keepdims=True)), 1e-12),
    "softmax": lambda x: np.exp(x - np.logaddexp.reduce(x, -1, keepdims=True)),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}


class TokenHead(NamedTuple):
    """A classifier whose outputs are the LM head's logits for `ids`, less its logit for `baseline` if there is one."""

    ids: tuple[int, ...]
    baseline: int | None = None

    def __call__(self, reads: list[tuple[Sequence, range]], output: StepOutput) -> Array:
        scores = []
        for _, buffer in output.logits_at(reads):
            logits = output.kernels.download(buffer)
            scores.append(logits[:, self.ids] - (0 if self.baseline is None else logits[:, [self.baseline]]))
        return np.concatenate(scores)


@dataclass(frozen=True, eq=False)
class Recipe:
    """A pooler: it pools in each of `poolings`, concatenates the results, and applies `layers` and `activation`."""

    poolings: tuple[str, ...]
    layers: list[Linear]
    width: int
    activation: str
    """The activation or normalisation, as a key of `POOLER_ACTIVATIONS`."""
    activates_by_default: bool = True
    labels: tuple[str, ...] = ()
    """The name of each output of a classifier."""
    token_head: TokenHead | None = None
    """A classifier that reads the last position, in place of the layers."""
    kept: int | None = None
    """How many values are kept after the activation, unless a request has `dimensions`."""


class TensorReadout(Readout):
    """Waits for the whole prompt, so that chunking changes nothing, then ends the sequence."""

    stage = 2
    result: Array | None = None

    def due(self, sequence: Sequence) -> range:
        return range(len(sequence) if sequence.num_computed == len(sequence) else 0)

    def fork(self) -> Self:
        return copy.copy(self)


class Pooling(TensorReadout):
    """Applies a `Recipe`. The result is `[width]`, or `[positions, width]` for a per-token task."""

    start = 0
    """The first position that a sequence's pooling takes in."""
    chunk_size: int | None = None
    """For late chunking: each run of this many rows is averaged before the activation."""

    def __init__(self, recipe: Recipe, activates: bool, dimensions: int | None) -> None:
        self.recipe, self._dimensions = recipe, dimensions
        self._activation = recipe.activation if activates else "identity"

    def probabilities(self) -> Array:
        """A classifier's result after its activation, even if the request asked for logits."""
        activation = self.recipe.activation if self._activation == "identity" else "identity"
        return POOLER_ACTIVATIONS[activation](cast(Array, self.result))

    def due(self, sequence: Sequence) -> range:
        return self._pooled(super().due(sequence))

    def backlog(self, sequence: Sequence, length: int) -> float:
        is_last_step = sequence.num_computed + length == len(sequence)
        return len(self._pooled(range(sequence.num_computed))) / READS_PER_ROW * is_last_step

    def _pooled(self, positions: range) -> range:
        """Those of `positions` whose hidden states the recipe needs."""
        positions = positions[self.start :] or positions[:1]
        ends = {"cls": positions[:1], "lasttoken": positions[-1:]}
        return ends.get(self.recipe.poolings[0], positions) if len(self.recipe.poolings) == 1 else positions

    def _pool(self, sequence: Sequence, positions: range, output: StepOutput) -> Array:
        states = output.kernels.download(output.hidden_states([(sequence, positions)]))
        is_blank = self.start >= len(sequence)  # sentence-transformers pools no positions to zeros
        parts = [
            np.zeros_like(states[:1]) if is_blank and name != "cls" else POOLINGS[name](states, self.start)
            for name in self.recipe.poolings
        ]
        return np.concatenate(parts, 1, dtype=np.float32)

    def _keep(self, rows: Array) -> None:
        """Makes the result from `[rows, width]`, by late chunking, `dimensions` and the activation."""
        if size := self.chunk_size:
            means = [POOLINGS["mean"](rows[at : at + size], at) for at in range(0, len(rows), size)]
            rows = np.concatenate(means, dtype=np.float32)
        values = rows[:, : self._dimensions].copy()
        for at in range(0, len(values), ROWS_PER_ACTIVATION):
            part = values[at : at + ROWS_PER_ACTIVATION]
            part[:] = POOLER_ACTIVATIONS[self._activation](part.astype(np.float64))
        is_per_token = self.recipe.poolings == ("all",)
        self.result = values if is_per_token else values[0, : self._dimensions or self.recipe.kept]

    @classmethod
    def run(cls, reads: list[tuple[Self, Sequence, range]], output: StepOutput) -> None:
        by_recipe = defaultdict(list)
        for read in reads:
            by_recipe[read[0].recipe].append(read)
        for recipe, group in by_recipe.items():
            for (readout, sequence, _), rows in zip(group, cls._outputs(recipe, group, output), strict=True):
                readout._keep(rows)
                sequence.finish("stop")

    @classmethod
    def _outputs(cls, recipe: Recipe, reads: list[tuple[Self, Sequence, range]], output: StepOutput) -> list[Array]:
        """Each read's `[rows, width]`, before the activation. The recipe's layers run once for all of them."""
        if recipe.token_head is not None:
            return np.split(recipe.token_head([read[1:] for read in reads], output), len(reads))
        pooled = [readout._pool(sequence, positions, output) for readout, sequence, positions in reads]
        rows = np.concatenate(pooled)
        for layer in recipe.layers:
            rows = output.kernels.download(layer(output.kernels.upload(rows)))
        return np.split(rows, np.cumsum([len(own) for own in pooled])[:-1])


class Segmentation(TensorReadout):
    """Class logits for each pixel of the prompt's image, from several layers' activations."""

    def __init__(self, segmenter: Segmenter) -> None:
        self.taps, self._decode = segmenter.taps, segmenter.decode
        self.logits_per_position = segmenter.logits_per_position

    @classmethod
    def run(cls, reads: list[tuple[Self, Sequence, range]], output: StepOutput) -> None:
        for readout, sequence, positions in reads:
            (image,) = (span for span in sequence.prompt.spans if isinstance(span, Encoded))
            readout.result = readout._decode(
                image.tile, [output.tapped(tap, sequence, positions) for tap in readout.taps]
            )
            sequence.finish("stop")
