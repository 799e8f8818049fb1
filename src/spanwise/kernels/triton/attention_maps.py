"""Attention's probabilities, for a request that asks to see them. Each program takes one head of one row."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

from spanwise.kernels.interface import NO_LIMIT, AttentionSpec, PagedKV, ScoreTerms
from spanwise.kernels.torch_backend import tensor_of
from spanwise.kernels.triton.arithmetic import tanh
from spanwise.kernels.triton.heads import PAGE, hadamard_size, head_sizes, slot_scales
from spanwise.kernels.triton.launching import await_inputs, launch

ELEMENTS = 8192


def attention_map(queries: Tensor, spec: AttentionSpec, kv: PagedKV, length: int, terms: ScoreTerms) -> Tensor:
    """`[rows, num_heads * length]`, from `[rows, num_heads, WIDE]` queries as `prepare_heads` leaves them."""
    (rows, _, wide), cache, (sinks, bias) = queries.shape, kv.pages.array, map(tensor_of, terms)
    out = queries.new_zeros(rows, spec.num_heads * length)
    launch(
        _attention_map,
        (rows, spec.num_heads),
        queries,
        *(cache, cache.stride(0), *(column.array for column in kv[1:]), out, length),
        *(spec.scale / hadamard_size(spec, kv), float(spec.softcap) or None, spec.window or NO_LIMIT, spec.lookahead),
        *(sinks, bias, None if bias is None else bias.shape[1] // 2),
        **head_sizes(spec),
        SLOTS=min(64, ELEMENTS // wide),
        num_warps=8,
    )
    return out


@triton.jit(do_not_specialize=["positions", "context_lens", "page_offsets", "pages", "length"])
def _attention_map(
    queries: Value, cache: Value, page_stride: Value, positions: Value, context_lens: Value, page_offsets: Value,
    pages: Value, out: Value, length: Value, scale: Value, softcap: Value, window: Value, lookahead: Value,
    sinks: Value, bias: Value, max_distance: Value, QUERIES: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr,
    WIDE: tl.constexpr, STORED: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """The scores wait in `out` until their peak and their mass are known."""
    IS_INT8: tl.constexpr = cache.dtype.element_ty == tl.int8
    await_inputs()
    row, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, WIDE)[None, :]
    own, table = tl.load(positions + row), pages + tl.load(page_offsets + row)
    start, stop = tl.maximum(own + 1 - window, 0), tl.minimum(tl.load(context_lens + row), own + 1 + lookahead)
    query, out = tl.load(queries + (row * QUERIES + head) * WIDE + dims), out + (row * QUERIES + head) * length
    keys = cache + head // (QUERIES // KEYS) * (2 * PAGE * (STORED + 4 * IS_INT8))
    peak, mass = tl.full((), -1e30, tl.float32), tl.full((), 0, tl.float32)
    if sinks is not None:
        peak, mass = tl.load(sinks + head), mass + 1
    for first in range(start, stop, SLOTS):
        slots = first + tl.arange(0, SLOTS)
        part, seen = keys + tl.load(table + slots // PAGE, slots < stop, 0).to(tl.int64) * page_stride, slots < stop
        key = tl.load((part + slots % PAGE * STORED)[:, None] + dims, seen[:, None] & (dims < STORED), 0)
        scores = tl.sum(key.to(tl.float32) * query, 1) * scale
        if IS_INT8:
            scores *= tl.load(slot_scales(part, slots % PAGE, STORED), seen, 0.0)
        if softcap is not None:
            scores = tanh(scores / softcap) * softcap
        if bias is not None:
            scores += tl.load(bias + head * (2 * max_distance + 1) + max_distance - own + slots, seen, 0.0)
        tl.store(out + slots, scores, seen)
        higher = tl.maximum(peak, tl.max(tl.where(seen, scores, peak)))
        peak, mass = higher, mass * tl.exp(peak - higher) + tl.sum(tl.where(seen, tl.exp(scores - higher), 0.0))
    for first in range(start, stop, SLOTS):
        tl.debug_barrier()
        slots = first + tl.arange(0, SLOTS)
        scores = tl.load(out + slots, slots < stop, 0.0)
        tl.debug_barrier()  # threads that hold the same score all read it before one of them writes it
        tl.store(out + slots, tl.exp(scores - peak) / mass, slots < stop)
