"""Causal self-attention over the paged cache."""

from torch import Tensor

from spanwise.kernels.interface import Batch, Heads
from spanwise.layers.linear import Linear
from spanwise.layers.weights import Weights


class Attention:
    def __init__(self, weights: Weights, width: int, heads: Heads, bias: bool) -> None:
        queries, keys = heads.queries * heads.dim, heads.keys * heads.dim
        self._kernels, self._heads = weights.kernels, heads
        self._qkv = Linear(weights, width, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, bias)
        self._out = Linear(weights, queries, {"o_proj": width}, bias)

    def __call__(self, x: Tensor, angles: Tensor, cache: Tensor, batch: Batch, residual: Tensor) -> Tensor:
        return self._out(self._kernels.attention(self._qkv(x), angles, self._heads, cache, batch), residual)
