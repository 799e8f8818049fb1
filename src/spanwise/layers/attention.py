"""Self-attention over the paged cache."""

from dataclasses import replace

import torch
from torch import Tensor

from spanwise.kernels.formats.lazy_tensor import Index
from spanwise.kernels.interface import AttentionSpec, Batch, HeadNorms
from spanwise.layers.linear import Projection, RowParallelLinear
from spanwise.layers.weights import Weights


class Attention:
    """`names` are the checkpoint's query, key and value projections, or their fusion, and then the output's.

    The output has a bias if the others do, unless `output_bias` says otherwise. A rank holds its share of the heads.
    """

    def __init__(
        self,
        weights: Weights,
        names: tuple[str, ...],
        width: int,
        heads: AttentionSpec,
        bias: bool,
        output_bias: bool | None = None,
        norms: HeadNorms | None = None,
    ) -> None:
        *inputs, output = names
        counts = heads.queries, heads.keys, heads.keys
        sizes = [count * heads.dim for count in counts]
        rows: list[Index] | None = None
        own_queries = None
        if shard := weights.shard:
            shares = [shard.share(count, heads.dim) for count in counts]
            fused = [part[share] for part, share in zip(torch.arange(sum(sizes)).split(sizes), shares, strict=True)]
            rows, own_queries = [*shares] if len(inputs) == 3 else [torch.cat(fused)], shares[0]
            heads = replace(heads, queries=heads.queries // shard.size, keys=max(1, heads.keys // shard.size))
        outputs = dict(zip(inputs, sizes if len(inputs) == 3 else [sum(sizes)], strict=True))
        self._kernels, self._heads, self._norms = weights.kernels, heads, norms
        self._qkv = Projection(weights, width, outputs, bias, rows=rows)
        output_bias = bias if output_bias is None else output_bias
        self._out = RowParallelLinear(weights, output, sizes[0], width, output_bias, own_queries)

    def __call__(
        self, x: Tensor, angles: Tensor | None, cache: Tensor, batch: Batch, residual: Tensor | None = None
    ) -> Tensor:
        mixed = self._kernels.attention(self._qkv(x), angles, self._heads, cache, batch, self._norms)
        return self._out(mixed, residual)
