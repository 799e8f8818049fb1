"""Convolutions over `[height, width, channels]` tensors, as matmuls, with batch norms folded in."""

from collections.abc import Callable
from itertools import product

import numpy as np
from torch import Tensor
from torch.nn import functional

from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.layers.weights import Weights

BATCH_NORM_EPSILON = 1e-5
STRIP = 768  # pixels that meet the whole kernel while they are in the CPU's caches


def on_map(operation: Callable[..., Tensor], x: Tensor, *arguments: object, **options: object) -> Tensor:
    """Applies one of PyTorch's poolings or resizes, which take a batch with channels first."""
    return operation(x.contiguous()[None].permute(0, 3, 1, 2), *arguments, **options)[0].permute(1, 2, 0)


def _folded(norm: Weights, weight: Array, bias: Array | float) -> tuple[Array, Array]:
    """A weight `[..., outputs, inputs]` and a bias that also do the batch norm after them."""
    gain, shift, mean, variance = (
        norm.floats(name, weight.shape[-2]) for name in ("weight", "bias", "running_mean", "running_var")
    )
    scale = gain / np.sqrt(variance + BATCH_NORM_EPSILON)
    return weight * scale[:, None], (bias - mean) * scale + shift


class ConvRelu:
    """Keeps the map's size. Each offset of the kernel is a matmul over the shifted map, so nothing is unfolded.

    The convolution has either a bias or a batch `norm` after it.
    """

    def __init__(self, weights: Weights, inputs: int, outputs: int, size: int, norm: Weights | None = None) -> None:
        weight = weights.floats("weight", outputs, inputs, size, size).transpose(2, 3, 0, 1)
        weight = weight.reshape(-1, outputs, inputs)
        weight, bias = (weight, weights.floats("bias", outputs)) if norm is None else _folded(norm, weight, 0.0)
        self._kernels, self._size, self._outputs = weights.kernels, size, outputs
        self._matrices = [
            self._kernels.pack([LazyTensor.of(own)], None if at else bias) for at, own in enumerate(weight)
        ]

    def __call__(self, x: Tensor) -> Tensor:
        (height, width, _), margin, kernels = x.shape, self._size // 2, self._kernels
        pitch = width + 2 * margin
        # One more line below lets the last offsets run past the end, into columns that are dropped.
        flat = kernels.upload(
            (functional.pad(x, (0, 0, margin, margin, margin, margin + 1)) if margin else x).flatten(0, 1)
        )
        total = x.new_zeros(height * pitch, self._outputs)
        for strip, sums in enumerate(map(kernels.upload, total.split(STRIP if x.is_cpu else len(total)))):
            for (down, right), matrix in zip(product(range(self._size), repeat=2), self._matrices, strict=True):
                start = strip * STRIP + down * pitch + right
                kernels.linear(flat.rows(start, start + len(sums)), matrix, sums, sums)
        return total.relu_().view(height, pitch, -1)[:, :width]


class ConvTranspose2x:
    """A transposed convolution of size and stride 2. With a batch `norm`, a GELU follows that."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, norm: Weights | None = None) -> None:
        weight = weights.floats("weight", inputs, outputs, 2, 2).transpose(2, 3, 1, 0)
        bias = weights.floats("bias", outputs)
        if norm is not None:
            weight, bias = _folded(norm, weight, bias)
        self._kernels, activation = weights.kernels, "identity" if norm is None else "gelu"
        self._matrix = self._kernels.pack([LazyTensor.of(weight.reshape(-1, inputs))], np.tile(bias, 4), activation)

    def __call__(self, x: Tensor) -> Tensor:
        (height, width, _), kernels = x.shape, self._kernels
        quads = kernels.as_tensor(kernels.linear(kernels.upload(x.flatten(0, 1)), self._matrix))
        return quads.view(height, width, 2, 2, -1).transpose(1, 2).reshape(2 * height, 2 * width, -1)
