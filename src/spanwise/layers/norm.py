"""Normalisation."""

import torch
from torch import Tensor

from spanwise.layers.weights import Weights


class RmsNorm:
    def __init__(self, weights: Weights, width: int, epsilon: float) -> None:
        self._kernels = weights.kernels
        self._weight = weights.get("weight", width).read().to(torch.float32, copy=True)
        self._epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._epsilon)
