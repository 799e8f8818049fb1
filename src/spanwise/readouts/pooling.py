"""Readouts whose result is one tensor: pooled vectors, class scores and maps."""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from spanwise.core.readout import READS_A_ROW, Head, Readout
from spanwise.core.sequence import Sequence
from spanwise.core.span import Media
from spanwise.layers.linear import Linear
from spanwise.models.model import Model

Array = np.ndarray[Any, Any]
FINISHED_ROWS = 256  # at a time, since that takes several copies in float64

# NumPy, on one request's rows at a time, so that no sum depends on the batch or the thread count.
POOLINGS: dict[str, Callable[[Array], Array]] = {
    "cls": lambda rows: rows[:1],
    "max": lambda rows: rows.max(0, keepdims=True),
    "mean": lambda rows: rows.mean(0, np.float64, keepdims=True),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0, np.float64, keepdims=True) / np.sqrt(len(rows)),
    "weightedmean": lambda rows: np.average(rows, 0, np.arange(1.0, len(rows) + 1), keepdims=True),
    "lasttoken": lambda rows: rows[-1:],
    "all": lambda rows: rows,
}
FINISHES: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "normalise": lambda x: x / np.maximum(np.sqrt((x * x).sum(-1, keepdims=True)), 1e-12),
    "softmax": lambda x: np.exp(x - np.logaddexp.reduce(x, -1, keepdims=True)),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}


@dataclass(frozen=True, eq=False)
class Recipe:
    """Pool the states in each of these ways, join the results, pass them through the layers, and finish."""

    poolings: tuple[str, ...]
    layers: list[Linear]
    width: int
    finish: str
    finishes_by_default: bool = True


class TensorReadout(Readout):
    """Waits for the whole prompt, so that chunking changes nothing, then ends the sequence."""

    stage = 2
    result: Tensor | None = None

    def due(self, sequence: Sequence) -> range:
        return range(len(sequence) if sequence.num_computed == len(sequence) else 0)

    def fork(self) -> Self:
        return copy.copy(self)


class Pooling(TensorReadout):
    def __init__(self, recipe: Recipe, finishes: bool, dimensions: int | None) -> None:
        self.recipe, self._finish, self._dimensions = recipe, recipe.finish if finishes else "identity", dimensions

    def due(self, sequence: Sequence) -> range:
        return self._pooled(super().due(sequence))

    def backlog(self, sequence: Sequence, length: int) -> float:
        is_last_step = sequence.num_computed + length == len(sequence)
        return len(self._pooled(range(sequence.num_computed))) / READS_A_ROW * is_last_step

    def _pooled(self, positions: range) -> range:
        ends = {"cls": positions[:1], "lasttoken": positions[-1:]}
        return ends.get(self.recipe.poolings[0], positions) if len(self.recipe.poolings) == 1 else positions

    @classmethod
    def run(cls, reads: list[tuple[Self, Sequence, range]], head: Head) -> None:
        by_recipe = defaultdict(list)
        for readout, sequence, positions in reads:
            found = head.states([(sequence, positions)])
            states = found.cpu().numpy()
            pooled = np.concatenate([POOLINGS[name](states) for name in readout.recipe.poolings], 1, dtype=np.float32)
            by_recipe[readout.recipe, found.device].append((readout, pooled))
            sequence.finish("stop")
        for (recipe, device), group in by_recipe.items():
            rows = torch.from_numpy(np.concatenate([pooled for _, pooled in group]))
            for layer in recipe.layers:
                rows = layer(rows.to(device))
            rows = rows.cpu()
            for (readout, _), own in zip(group, rows.split([len(pooled) for _, pooled in group]), strict=True):
                values = own.numpy()[:, : readout._dimensions].copy()
                for at in range(0, len(values), FINISHED_ROWS):
                    part = values[at : at + FINISHED_ROWS]
                    part[:] = FINISHES[readout._finish](part.astype(np.float64))
                readout.result = torch.from_numpy(values if recipe.poolings == ("all",) else values[0])


class MapDrawing(TensorReadout):
    """A value for each pixel of the prompt's image, from several layers."""

    def __init__(self, model: Model) -> None:
        self.layers, self._model = model.map_layers, model

    @classmethod
    def run(cls, reads: list[tuple[Self, Sequence, range]], head: Head) -> None:
        for readout, sequence, positions in reads:
            (image,) = (span for span in sequence.prompt.spans if isinstance(span, Media))
            states = [head.layer_states(sequence, positions, layer) for layer in readout.layers]
            readout.result = readout._model.draw_map(image, states).cpu()
            sequence.finish("stop")
