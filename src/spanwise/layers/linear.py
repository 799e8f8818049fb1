"""Matrix products and embedding tables."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spanwise.kernels.formats import integers as quantisation
from spanwise.kernels.formats.lazy_tensor import BLOCK, Index, LazyTensor, QuantisedWeight
from spanwise.kernels.interface import ACTIVATIONS, Kernels
from spanwise.layers.lora import LoRADelta
from spanwise.layers.weights import PendingMatrix, Weights
from spanwise.utils import checks

ACTIVATION_NAMES = {name: name for name in ACTIVATIONS} | {"swish": "silu"}
ACTIVATION_NAMES |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")


def activation_of(config: dict[str, Any], key: str, default: str) -> str:
    return ACTIVATION_NAMES[checks.choice(key, config.get(key, default), ACTIVATION_NAMES)]


class Linear:
    """One or more of a checkpoint's matrices for the same input, fused into one product, at their stored precision.

    `outputs` gives each matrix's name and width. With `gated`, they are a gate and an up projection,
    and the result is `activation(gate) * up`. For a share, `rows` picks each one's outputs, or `columns` the inputs.
    """

    def __init__(
        self,
        weights: Weights,
        inputs: int,
        outputs: dict[str, int],
        bias: bool = False,
        activation: str = "identity",
        gated: bool = False,
        rows: list[Index] | None = None,
        columns: slice | None = None,
    ) -> None:
        parts = [weights.get(f"{name}.weight", width, inputs) for name, width in outputs.items()]
        biases = [weights.get(f"{name}.bias", width) for name, width in outputs.items() if bias]
        if rows is not None:
            parts, biases = (
                [whole.rows(own) for whole, own in zip(kind, rows, strict=False)] for kind in (parts, biases)
            )
        if columns is not None:
            parts = [part.columns(columns) for part in parts]
        self._kernels = weights.kernels
        self._prepare(weights, parts)
        recipe = parts, biases, self._bits(weights.bits), activation, gated
        self._pack: Callable[[], Any] = functools.partial(_packed, weights.kernels, *recipe)
        sizes = [(math.prod(part.shape), part.dtype.itemsize, part.bits) for part in parts]
        size = functools.partial(_size, sizes, self._bits)
        weights.listed.append(PendingMatrix(size, rows is not None or columns is not None, lambda: self.matrix))

    @functools.cached_property
    def matrix(self) -> Any:
        matrix = self._pack()
        self._pack = lambda: matrix  # lets go of the checkpoint
        return matrix

    def __call__(self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        return self._kernels.linear(x, self.matrix, residual, out)

    def _prepare(self, weights: Weights, parts: list[LazyTensor]) -> None:
        """For a subclass to see the parts."""

    def _bits(self, asked: int | None) -> int | None:
        return None


class Projection(Linear):
    """A product inside a layer. It is quantised on request and takes adapters."""

    def __call__(self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        return self._kernels.linear(x, self.matrix, residual, out, self._updates(x))

    def _prepare(self, weights: Weights, parts: list[LazyTensor]) -> None:
        self._updates = LoRADelta(weights.kernels, weights.lora, parts)

    def _bits(self, asked: int | None) -> int | None:
        return asked


class RowParallelLinear(Projection):
    """Ends a branch. Each rank multiplies its `columns`, and the first alone adds the bias and the residual."""

    def __init__(self, weights: Weights, name: str, inputs: int, width: int, bias: bool, columns: slice | None) -> None:
        self._shard, self._is_first = weights.shard, weights.shard is None or weights.shard.rank == 0
        super().__init__(weights, inputs, {name: width}, bias and self._is_first, columns=columns)

    def __call__(self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        x = super().__call__(x, residual if self._is_first else None, out)
        return x if self._shard is None else self._kernels.exchange(x, self._shard.all_reduce)


class OutputLayer(Linear):
    """From hidden states to logits. Quantised, it keeps 8 bits: 4 cost more here than anywhere else."""

    def __init__(self, weights: Weights, name: str, count: int, width: int, bias: bool = False) -> None:
        super().__init__(weights, width, {name: count}, bias)

    def _bits(self, asked: int | None) -> int | None:
        return asked and 8


class Embedding(OutputLayer):
    """A table of rows, times `scale`. One that is `tied` is also the output layer, and is otherwise not quantised."""

    def __init__(
        self, weights: Weights, name: str, count: int, width: int, tied: bool = False, scale: float = 1
    ) -> None:
        self._tied, self._scale = tied, scale
        super().__init__(weights, name, count, width)

    def lookup(self, ids: list[int]) -> Tensor:
        rows = self._kernels.lookup(self.matrix, ids)
        return rows if self._scale == 1 else rows * self._scale

    def _bits(self, asked: int | None) -> int | None:
        return super()._bits(asked) if self._tied else None


def _packed(
    kernels: Kernels[Any],
    parts: list[LazyTensor],
    biases: list[LazyTensor],
    bits: int | None,
    activation: str,
    gated: bool,
) -> Any:
    weights: list[LazyTensor] | QuantisedWeight
    if all(part.integers for part in parts):
        weights = quantisation.unchanged([part.integers() for part in parts if part.integers])
    elif bits:
        weights = quantisation.rounded(parts, bits)
    else:
        dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
        weights = [_widened(part, dtype) for part in parts]
    return kernels.pack(
        weights, torch.cat([bias.read().float() for bias in biases]) if biases else None, activation, gated
    )


def _size(
    parts: list[tuple[int, int, int | None]], bits_for: Callable[[int | None], int | None], asked: int | None
) -> int:
    """It follows `_packed`. A block has a float16 scale, and a checkpoint's own may have a zero too."""
    counts, itemsizes, stored_bits = zip(*parts, strict=True)
    if all(stored_bits):
        return int(sum(counts) * (max(stored_bits) / 8 + 4 / BLOCK))
    bits = bits_for(asked)
    return int(sum(counts) * (bits / 8 + 2 / BLOCK if bits else max(itemsizes)))


def _widened(part: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    return LazyTensor(part.shape, dtype, lambda: part.read().to(dtype))
