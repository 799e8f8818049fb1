"""Self-attention over the paged KV cache."""

from dataclasses import replace
from typing import Any

import numpy as np

from spanwise.cache.specs import PAGE, Full, KeysAndValues, Window, page_shape
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import BYTE, DType
from spanwise.kernels.formats.lazy_tensor import Index
from spanwise.kernels.interface import AttentionSpec, HeadNorms, Kernels, PagedKV, ScoreTerms
from spanwise.layers.context import Queries, TappedKV
from spanwise.layers.linear import Projection, RowParallelLinear
from spanwise.layers.weights import Weights


def cache_spec(spec: AttentionSpec) -> Full | Window:
    """The state that a layer with this attention declares."""
    heads = spec.num_kv_heads, spec.head_dim
    return Window(*heads, spec.window) if spec.window else Full(*heads)


def scratch_pages(count: int, spec: KeysAndValues, dtype: DType, kernels: Kernels[Any]) -> Buffer:
    """Pages for one layer at a time, for attention that keeps no cache. They are padded as `CacheLayout`'s are."""
    stride = Full(spec.num_kv_heads | 1, spec.head_dim).block_bytes(PAGE, dtype.itemsize)
    memory = kernels.zeros((count * stride,), BYTE)
    return kernels.view(memory, stride, 0, page_shape(spec.num_kv_heads, spec.head_dim), dtype)


def attend(kernels: Kernels[Any], queries: Queries, kv: PagedKV) -> Buffer:
    """`Kernels.attend`, which also saves the queries if the layer's attention map is wanted."""
    if isinstance(kv, TappedKV):
        kv.queries = queries
    return kernels.attend(queries.qkv, queries.angles, queries.spec, kv, queries.norms, queries.terms)


class Attention:
    """The fused QKV projection, attention over the paged KV cache, and the output projection.

    `names` are the checkpoint's query, key and value projections, or their fusion, and then the output's.

    The output has a bias if the others do, unless `output_bias` says otherwise. A rank holds its share of the heads.
    With `shares_kv` it has only queries, and reads what another layer has written. `gate` names a further projection,
    whose sigmoid multiplies the heads' results.
    `sinks`, a tensor's name, and `position_bias` are as in `ScoreTerms`.
    """

    def __init__(
        self,
        weights: Weights,
        names: tuple[str, ...],
        width: int,
        spec: AttentionSpec,
        bias: bool,
        output_bias: bool | None = None,
        norms: HeadNorms | None = None,
        *,
        shares_kv: bool = False,
        gate: str | None = None,
        sinks: str | None = None,
        position_bias: Buffer | None = None,
    ) -> None:
        *inputs, output = names
        counts = [spec.num_heads, *[spec.num_kv_heads] * (0 if shares_kv else 2)]
        sizes, is_fused = [count * spec.head_dim for count in counts], len(inputs) < len(counts)
        rows: list[Index] | None = None
        own_queries, own_heads = None, slice(None)
        if shard := weights.shard:
            shares = [shard.share(count, spec.head_dim) for count in counts]
            parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1]))
            fused = np.concatenate([part[share] for part, share in zip(parts, shares, strict=True)])
            rows, own_queries = [fused] if is_fused else [*shares], shares[0]
            own_heads = shard.share(spec.num_heads)
            spec = replace(
                spec, num_heads=counts[0] // shard.size, num_kv_heads=max(1, spec.num_kv_heads // shard.size)
            )
        outputs = dict(zip(inputs, [sum(sizes)] if is_fused else sizes, strict=True))
        self._kernels, self._spec, self._norms, self._writes = weights.kernels, spec, norms, not shares_kv
        own_sinks = weights.derived_buffer(lambda: weights.floats(sinks, counts[0])[own_heads]) if sinks else None
        self._terms = ScoreTerms(own_sinks, position_bias)
        value_rows = 0 if shares_kv else spec.num_kv_heads * spec.head_dim
        self._qkv = Projection(weights, width, outputs, bias, rows=rows, value_rows=value_rows)
        self._gate = None
        if gate:
            self._gate = Projection(weights, width, {gate: sizes[0]}, bias, "sigmoid", rows=rows and rows[:1])
        output_bias = bias if output_bias is None else output_bias
        self._out = RowParallelLinear(weights, output, sizes[0], width, output_bias, own_queries)

    def __call__(self, x: Buffer, angles: Buffer | None, kv: PagedKV, residual: Buffer | None = None) -> Buffer:
        qkv = self._qkv(x)
        if self._writes:
            self._kernels.write_kv(qkv, angles, self._spec, kv, self._norms)
        mixed = attend(self._kernels, Queries(qkv, angles, self._spec, self._norms, self._terms), kv)
        del qkv  # so that a recording can reuse its memory
        if self._gate is not None:
            mixed = self._kernels.elementwise(mixed, times=self._gate(x))
        return self._out(mixed, residual)
