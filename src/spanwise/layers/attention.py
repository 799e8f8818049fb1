"""Self-attention over the paged cache."""

from torch import Tensor

from spanwise.kernels.interface import Batch, Heads
from spanwise.layers.linear import Linear
from spanwise.layers.weights import Weights


class Attention:
    """`names` are the checkpoint's query, key and value projections, or their fusion, and then the output's."""

    def __init__(self, weights: Weights, names: tuple[str, ...], width: int, heads: Heads, bias: bool) -> None:
        *inputs, output = names
        sizes = [heads.queries * heads.dim, heads.keys * heads.dim, heads.keys * heads.dim]
        self._kernels, self._heads = weights.kernels, heads
        self._qkv = Linear(
            weights, width, dict(zip(inputs, sizes if len(inputs) == 3 else [sum(sizes)], strict=True)), bias
        )
        self._out = Linear(weights, sizes[0], {output: width}, bias)

    def __call__(
        self, x: Tensor, angles: Tensor | None, cache: Tensor, batch: Batch, residual: Tensor | None = None
    ) -> Tensor:
        return self._out(self._kernels.attention(self._qkv(x), angles, self._heads, cache, batch), residual)
