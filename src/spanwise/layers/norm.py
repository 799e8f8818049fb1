"""Normalisation."""

from torch import Tensor

from spanwise.layers.weights import Weights


class RmsNorm:
    """It scales by `offset` plus its weights."""

    def __init__(self, weights: Weights, width: int, epsilon: float, offset: float = 0) -> None:
        self._kernels, self._epsilon = weights.kernels, epsilon
        self._weight = weights.floats("weight", width) + offset

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._kernels.norm(x, self._weight, None, self._epsilon, residual)


class LayerNorm:
    def __init__(self, weights: Weights, width: int, epsilon: float) -> None:
        names = ("gamma", "beta") if weights.has("gamma") else ("weight", "bias")  # the first BERTs' names
        self._kernels, self._epsilon = weights.kernels, epsilon
        self._weight, self._bias = (weights.floats(name, width) for name in names)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.norm(x, self._weight, self._bias, self._epsilon)
