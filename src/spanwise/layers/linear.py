"""Matrix products and embedding tables."""

import functools
from typing import Any

import torch
from torch import Tensor

from spanwise.core import checks
from spanwise.kernels.interface import ACTIVATIONS, Stored
from spanwise.layers.weights import Weights

ACTIVATION_NAMES = {name: name for name in ACTIVATIONS} | {"swish": "silu"}
ACTIVATION_NAMES |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")


def activation_of(config: dict[str, Any], key: str, default: str) -> str:
    return ACTIVATION_NAMES[checks.choice(key, config.get(key, default), ACTIVATION_NAMES)]


class Linear:
    """One or more of a checkpoint's projections of the same input, fused into one product.

    `outputs` gives each projection's name and width. With `gated`, they are a gate and an up
    projection, and the result is `activation(gate) * up`.
    """

    def __init__(
        self,
        weights: Weights,
        inputs: int,
        outputs: dict[str, int],
        bias: bool = False,
        activation: str = "identity",
        gated: bool = False,
    ) -> None:
        parts = [weights.get(f"{name}.weight", width, inputs) for name, width in outputs.items()]
        dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
        biases = [weights.floats(f"{name}.bias", width) for name, width in outputs.items() if bias]
        self._kernels = weights.kernels
        self._matrix = self._kernels.pack(
            [_widened(part, dtype) for part in parts], torch.cat(biases) if bias else None, activation, gated
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        return self._kernels.linear(x, self._matrix, residual, out)


class Embedding(Linear):
    """A table of rows. Called as a `Linear`, it is the tied output layer."""

    def __init__(self, weights: Weights, name: str, count: int, width: int) -> None:
        super().__init__(weights, width, {name: count})

    def lookup(self, ids: list[int]) -> Tensor:
        return self._kernels.lookup(self._matrix, ids)


def _widened(part: Stored, dtype: torch.dtype) -> Stored:
    return Stored(part.shape, dtype, lambda: part.read().to(dtype))
