"""Convolutions over `[height, width, channels]` maps, as matrix products, with batch norms folded in."""

from itertools import product

from torch import Tensor
from torch.nn import functional

from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.layers.weights import Weights

BATCH_NORM_EPSILON = 1e-5
STRIP = 768  # pixels that take all their taps while they are in the CPU's caches


def _folded(norm: Weights, weight: Tensor, bias: Tensor | float) -> tuple[Tensor, Tensor]:
    """A weight `[..., outputs, inputs]` and a bias that also do the batch norm after them."""
    gain, shift, mean, variance = (
        norm.floats(name, weight.shape[-2]) for name in ("weight", "bias", "running_mean", "running_var")
    )
    scale = gain / (variance + BATCH_NORM_EPSILON).sqrt()
    return weight * scale[:, None], (bias - mean) * scale + shift


class PatchConv:
    """A convolution whose stride is its size, over inputs already laid out as one row each, on any device."""

    def __init__(self, weights: Weights, *shape: int) -> None:
        weight = weights.get("weight", *shape).read().flatten(1)
        self._kernels = weights.kernels
        self._matrix = self._kernels.pack([LazyTensor.of(weight)], weights.floats("bias", shape[0]))

    def __call__(self, rows: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._kernels.linear(rows.contiguous().to(self._kernels.device), self._matrix, residual)


class ConvNormRelu:
    """Keeps the map's size. Each tap is a product over the flattened map, shifted, so nothing is unfolded."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, size: int) -> None:
        taps = weights.floats("conv.weight", outputs, inputs, size, size).permute(2, 3, 0, 1).flatten(0, 1)
        taps, bias = _folded(weights.under("norm"), taps, 0.0)
        self._kernels, self._size, self._outputs = weights.kernels, size, outputs
        self._taps = [self._kernels.pack([LazyTensor.of(tap)], None if at else bias) for at, tap in enumerate(taps)]

    def __call__(self, x: Tensor) -> Tensor:
        (height, width, _), margin = x.shape, self._size // 2
        pitch = width + 2 * margin
        # One more line below lets the last taps run past the end, into columns that are dropped.
        flat = (
            (functional.pad(x, (0, 0, margin, margin, margin, margin + 1)) if margin else x).flatten(0, 1).contiguous()
        )
        total = x.new_zeros(height * pitch, self._outputs)
        for strip, sums in enumerate(total.split(STRIP if x.is_cpu else len(total))):
            for (down, right), tap in zip(product(range(self._size), repeat=2), self._taps, strict=True):
                self._kernels.linear(flat.narrow(0, strip * STRIP + down * pitch + right, len(sums)), tap, sums, sums)
        return total.relu_().view(height, pitch, -1)[:, :width]


class ConvTranspose2x:
    """A transposed convolution of size and stride 2."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, norm: Weights | None = None) -> None:
        weight, bias = (
            weights.floats("weight", inputs, outputs, 2, 2).permute(2, 3, 1, 0),
            weights.floats("bias", outputs),
        )
        if norm is not None:
            weight, bias = _folded(norm, weight, bias)
        self._kernels = weights.kernels
        activation = "identity" if norm is None else "gelu"
        self._matrix = self._kernels.pack([LazyTensor.of(weight.flatten(0, 2))], bias.repeat(4), activation)

    def __call__(self, x: Tensor) -> Tensor:
        height, width, _ = x.shape
        quads = self._kernels.linear(x.flatten(0, 1).contiguous(), self._matrix).view(height, width, 2, 2, -1)
        return quads.transpose(1, 2).reshape(2 * height, 2 * width, -1)
