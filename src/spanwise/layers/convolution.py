"""Convolutions over rows: of an image's patches, and along a sequence."""

from typing import Any

from spanwise.kernels.buffer import Buffer
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.kernels.interface import RecurrentState
from spanwise.layers.weights import Weights


class PatchConv:
    """A convolution whose stride is its size, over patches that are already laid out as one row each."""

    def __init__(self, weights: Weights, *shape: int) -> None:
        def pack() -> Any:
            weight = LazyTensor.of(weights.get("weight", *shape).read().reshape(shape[0], -1))
            return weights.kernels.pack([weight], weights.floats("bias", shape[0]))

        self._kernels, self._matrix = weights.kernels, weights.derived(pack)

    def __call__(self, patches: Buffer, residual: Buffer | None = None) -> Buffer:
        return self._kernels.linear(patches, self._matrix.value, residual)


class CausalConv1d:
    """A depthwise convolution along each sequence, whose state is its last `size - 1` inputs.

    A tensor-parallel rank holds its share of the channels.
    """

    def __init__(self, weights: Weights, channels: int, size: int, bias: bool) -> None:
        own = weights.shard.share(channels) if weights.shard else slice(None)
        self._kernels = weights.kernels
        self._weight = weights.derived_buffer(lambda: weights.floats("weight", channels, 1, size)[own, 0].T)
        self._bias = weights.derived_buffer(lambda: weights.floats("bias", channels)[own]) if bias else None

    def __call__(self, x: Buffer, state: RecurrentState) -> Buffer:
        return self._kernels.causal_conv(x, self._weight, self._bias, state)
