"""Normalisation."""

from spanwise.kernels.buffer import Buffer
from spanwise.layers.weights import Weights


class RmsNorm:
    """An RMS norm that scales by `offset` plus its weights."""

    def __init__(self, weights: Weights, width: int, epsilon: float, offset: float = 0) -> None:
        self._kernels, self._epsilon = weights.kernels, epsilon
        self._weight = weights.kernels.upload(weights.floats("weight", width) + offset)

    def __call__(self, x: Buffer, residual: Buffer | None = None) -> Buffer:
        return self._kernels.norm(x, self._weight, None, self._epsilon, residual)


class LayerNorm:
    def __init__(self, weights: Weights, width: int, epsilon: float) -> None:
        names = ("gamma", "beta") if weights.has("gamma") else ("weight", "bias")  # the first BERTs' names
        self._kernels, self._epsilon = weights.kernels, epsilon
        self._weight, self._bias = (weights.buffer(name, width) for name in names)

    def __call__(self, x: Buffer, residual: Buffer | None = None) -> Buffer:
        return self._kernels.norm(x, self._weight, self._bias, self._epsilon, residual)
