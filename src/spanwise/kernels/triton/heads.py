"""Normalises and rotates attention's heads, and writes keys and values to the paged cache.

Keys lie there as values do: `[PAGE, dim]`. In int8, each of the two is followed by a float32 scale for each slot.
A row whose cache position is negative is padding, and writes nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

from spanwise.cache import specs
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import AttentionSpec, HeadNorms, PagedKV
from spanwise.kernels.torch_backend import tensor_of
from spanwise.kernels.triton.arithmetic import narrow
from spanwise.kernels.triton.launching import await_inputs, launch, power_of_two, tiles

PAGE = tl.constexpr(specs.PAGE)
MAX_BFLOAT = tl.constexpr(torch.finfo(torch.bfloat16).max)
ROUNDER = tl.constexpr(1.5 * 2**23)  # a float32 of this size has no fraction
ELEMENTS = 512


def head_sizes(spec: AttentionSpec) -> dict[str, int]:
    """A head's `DIM` is padded to `STORED` in the cache, and to `WIDE` in a tile."""
    dim = spec.head_dim
    widths = {"DIM": dim, "STORED": dim + -dim % specs.PAGE, "WIDE": max(16, power_of_two(dim))}
    return widths | {"QUERIES": spec.num_heads, "KEYS": spec.num_kv_heads}


def hadamard_size(spec: AttentionSpec, kv: PagedKV) -> int:
    """The length of the Walsh-Hadamard transforms that keys and queries go through, which scales their products.

    They spread the few large dimensions that would set an int8 key's scale.
    """
    stored = head_sizes(spec)["STORED"]
    return stored & -stored if kv.pages.array.dtype == torch.int8 else 1


def query_buffer(qkv: Tensor, spec: AttentionSpec, kv: PagedKV, exact: bool) -> Tensor:
    """Room for `[rows, num_heads, WIDE]` queries, in the type that attention multiplies in."""
    dtype = kv.pages.array.dtype
    dtype = torch.float32 if exact else torch.bfloat16 if dtype == torch.int8 else dtype
    return qkv.new_empty(len(qkv), spec.num_heads, head_sizes(spec)["WIDE"], dtype=dtype)


def prepare_heads(
    qkv: Tensor,
    angles: Buffer | None,
    spec: AttentionSpec,
    kv: PagedKV,
    norms: HeadNorms | None,
    queries: Tensor | None,
    writes: bool,
) -> None:
    """Fills `queries` if it is given, and the cache if it `writes`."""
    cache, sizes = kv.pages.array, head_sizes(spec)
    first, stop = spec.num_heads * (queries is None), spec.num_heads + 2 * spec.num_kv_heads * writes
    at_once = max(1, ELEMENTS // sizes["WIDE"])
    launch(
        _prepare_heads,
        (len(qkv), tiles(stop - first, at_once)),
        *(qkv, queries, cache if writes else None, cache.stride(0)),
        *(kv.cache_positions.array, kv.page_offsets.array, kv.page_table.array, tensor_of(angles)),
        *((None, 0.0) if norms is None else (norms.weights.array, float(norms.epsilon))),
        **sizes,
        HALF=0 if angles is None else angles.width // 2,
        HEADS=at_once,
        ROW=qkv.shape[1],
        NORMS_VALUES=norms is not None and norms.values,
        BUTTERFLIES=hadamard_size(spec, kv).bit_length() - 1,
    )


@triton.jit
def slot_scales(part: Value, slots: Value, STORED: tl.constexpr) -> Value:
    """Where some slots' scales lie, in the part of a page that has one head's keys or its values."""
    return (part + PAGE * STORED).to(tl.pointer_type(tl.float32), bitcast=True) + slots


@triton.jit(do_not_specialize=["cache_positions", "page_offsets", "pages"])
def _prepare_heads(
    qkv: Value, queries: Value, cache: Value, page_stride: Value, cache_positions: Value, page_offsets: Value,
    pages: Value, angles: Value, norms: Value, epsilon: Value, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    DIM: tl.constexpr, WIDE: tl.constexpr, STORED: tl.constexpr, HALF: tl.constexpr, HEADS: tl.constexpr,
    ROW: tl.constexpr, NORMS_VALUES: tl.constexpr, BUTTERFLIES: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    heads, dims = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None], tl.arange(0, WIDE)[None, :]
    if queries is None:
        heads += QUERIES
    if cache is not None:  # first, so that these three loads in a row overlap the others
        index = tl.load(cache_positions + row)
        page = tl.load(pages + tl.load(page_offsets + row) + index // PAGE, index >= 0, 0).to(tl.int64)
    is_query, is_value, is_head = heads < QUERIES, heads >= QUERIES + KEYS, heads < ROW // DIM
    starts, turning = qkv + row * ROW + heads * DIM, dims < 2 * HALF
    partners = tl.where(dims < HALF, dims + HALF, dims - HALF)
    plain = tl.load(starts + dims, is_head & (dims < DIM), 0.0)
    x, other = plain, tl.load(starts + partners, is_head & turning, 0.0)
    if norms is not None:
        weights = norms + tl.where(is_query, 0, DIM)
        size = tl.sqrt_rn(tl.sum(x * x, 1, keep_dims=True) / DIM + epsilon)
        x = x / size * tl.load(weights + dims, dims < DIM, 0.0)
        other = other / size * tl.load(weights + partners, turning, 0.0)
        if NORMS_VALUES:
            plain /= size
    if angles is not None:
        cosines = angles + row * 2 * HALF + tl.minimum(dims, partners)
        sines = tl.load(cosines + HALF, turning, 0.0)
        x = x * tl.load(cosines, turning, 1.0) + other * tl.where(dims < HALF, -sines, sines)
    for step in tl.static_range(BUTTERFLIES):
        x = tl.gather(x, tl.broadcast_to(dims ^ 1 << step, x.shape), 1) + tl.where(dims & 1 << step == 0, x, -x)
    if cache is not None:
        # Earlier queries give a value a weight of zero, which hides no NaN. So its key carries the fault instead.
        values = tl.load(starts + KEYS * DIM + dims, ~is_query & ~is_value & (dims < DIM), 0.0)
        keys = tl.where(tl.abs(values) <= MAX_BFLOAT, x, float("nan"))
        kept = tl.where(is_value, tl.where(tl.abs(plain) <= MAX_BFLOAT, plain, 0.0), keys)
        part = tl.where(is_value, 2 * (heads - QUERIES - KEYS) + 1, 2 * (heads - QUERIES))
        IS_INT8: tl.constexpr = cache.dtype.element_ty == tl.int8
        start = cache + page * page_stride + part * (PAGE * (STORED + 4 * IS_INT8))
        is_kept = ~is_query & (heads < tl.where(index < 0, 0, ROW // DIM))
        if IS_INT8:
            scale = tl.max(tl.abs(kept), 1, keep_dims=True) / 127 + tl.sum(kept * 0, 1, keep_dims=True)  # keeps a NaN
            tl.store(slot_scales(start, index % PAGE, STORED), scale, is_kept)
            stored = tl.where(scale > 0, kept / scale + ROUNDER - ROUNDER, 0.0).to(tl.int8)
        else:
            stored = narrow(kept, cache.dtype.element_ty)
        tl.store(start + index % PAGE * STORED + dims, stored, is_kept & (dims < STORED))
    if queries is not None:
        tl.store(queries + (row * QUERIES + heads) * WIDE + dims, narrow(x, queries.dtype.element_ty), is_query)
