"""Normalisation."""

import numpy as np

from spanwise.kernels.buffer import Buffer
from spanwise.layers.weights import Weights


class RmsNorm:
    """An RMS norm that scales by `offset` plus its weights or, if it has none, by `offset` alone."""

    def __init__(
        self, weights: Weights, width: int, epsilon: float, offset: float = 0, has_weights: bool = True
    ) -> None:
        self._kernels, self._epsilon = weights.kernels, epsilon
        self._weight = weights.derived_buffer(
            lambda: (weights.floats("weight", width) if has_weights else np.zeros(width, np.float32)) + offset
        )

    def __call__(self, x: Buffer, residual: Buffer | None = None) -> Buffer:
        return self._kernels.norm(x, self._weight, None, self._epsilon, residual)


def head_norms(weights: Weights, names: str, head_dim: int, offset: float = 0) -> Buffer:
    """`HeadNorms.weights`, from the norms of two kinds of head, such as "qk"."""
    return weights.derived_buffer(
        lambda: np.stack([weights.floats(f"{name}_norm.weight", head_dim) for name in names]) + offset
    )


class LayerNorm:
    def __init__(self, weights: Weights, width: int, epsilon: float, bias: bool = True) -> None:
        names = ("gamma", "beta") if weights.has("gamma") else ("weight", "bias")  # the first BERTs' names
        self._kernels, self._epsilon, self._weight = weights.kernels, epsilon, weights.buffer(names[0], width)
        self._bias = weights.buffer(names[1], width) if bias else weights.kernels.upload(np.zeros(width, np.float32))

    def __call__(self, x: Buffer, residual: Buffer | None = None) -> Buffer:
        return self._kernels.norm(x, self._weight, self._bias, self._epsilon, residual)
