"""Attention over the paged cache, in which keys lie as values do: `[PAGE, dim]`.

A context is cut into segments at fixed slots, and they are dealt in turn to a fixed number of lanes. Each lane takes
its own softmax, and the lanes are merged in order. With few rows they are spread over programs, to the same bits.
Prefill and decode run one compiled kernel, and a step in which a row sees nothing leaves its sums exactly as they are.

A row whose cache position is negative is padding: it writes nothing to the cache.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

from spanwise.cache import specs
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.interface import NO_LIMIT, AttentionSpec, HeadNorms, PagedKV, ScoreTerms
from spanwise.kernels.torch_backend import tensor_of
from spanwise.kernels.triton.arithmetic import dot, narrow, tanh
from spanwise.kernels.triton.launching import launch, power_of_two, tiles

PAGE, SEGMENT, LANES = tl.constexpr(specs.PAGE), tl.constexpr(256), tl.constexpr(32)
LOG2_E = tl.constexpr(math.log2(math.e))
NO_PEAK = tl.constexpr(-1e30)  # finite, so that two of them differ by zero
MAX_BFLOAT = tl.constexpr(torch.finfo(torch.bfloat16).max)
TAIL = tl.constexpr(4)  # after a lane's sums come its peak and its mass, and room to stay aligned
PROGRAMS = 512
TILE_BYTES = 16 << 10


def write_kv(qkv: Tensor, angles: Buffer | None, spec: AttentionSpec, kv: PagedKV, norms: HeadNorms | None) -> None:
    _prepare_heads(qkv, None, angles, spec, kv, norms)


def attend(
    qkv: Tensor,
    angles: Buffer | None,
    spec: AttentionSpec,
    kv: PagedKV,
    norms: HeadNorms | None,
    terms: ScoreTerms,
    exact: bool,
) -> Tensor:
    rows, cache, sizes, wide = len(qkv), kv.pages.array, _sizes(spec), _sizes(spec)["WIDE"]
    queries = qkv.new_empty(rows, spec.num_heads, wide, dtype=torch.float32 if exact else cache.dtype)
    _prepare_heads(qkv, queries, angles, spec, kv, norms)

    out, context_lens = qkv.new_empty(rows, spec.num_heads * spec.head_dim), kv.context_lens.array
    positions, (sinks, bias) = kv.cache_positions.array, map(tensor_of, terms)
    if spec.lookahead != NO_LIMIT:
        context_lens = torch.minimum(context_lens, positions + (1 + spec.lookahead))
    spread = min(max(1, PROGRAMS // (rows * spec.num_kv_heads)), LANES.value)
    partials = out if spread == 1 else qkv.new_empty(rows, spec.num_heads, LANES.value, wide + TAIL.value)
    line_bytes = wide * queries.element_size()
    fitting = min(64, max(16, TILE_BYTES // line_bytes))
    lines = max(fitting, power_of_two(spec.num_heads // spec.num_kv_heads))
    launch(
        _attend,
        (rows, spec.num_kv_heads, spread),
        *(queries, cache, cache.stride(0), positions, context_lens, kv.page_offsets.array, kv.page_table.array),
        *(partials, out, rows, float(spec.scale), float(spec.softcap) or None, spec.window or NO_LIMIT, sinks, bias),
        None if bias is None else bias.shape[1] // 2,
        **sizes | _paging(spec, cache) | {"LINES": lines, "SLOTS": fitting, "EXACT": exact},
        num_warps=4,
        num_stages=5 if lines * line_bytes <= TILE_BYTES else 1,  # half go to reading the table of pages
    )
    if spread > 1:
        at_once = max(1, 1024 // wide)
        grid = rows, tiles(spec.num_heads, at_once)
        launch(_merge, grid, partials, context_lens, sinks, out, **sizes, HEADS=at_once)
    return out


def _sizes(spec: AttentionSpec) -> dict[str, int]:
    return {"QUERIES": spec.num_heads, "DIM": spec.head_dim, "WIDE": max(16, power_of_two(spec.head_dim))}


def _paging(spec: AttentionSpec, cache: Tensor) -> dict[str, int]:
    return {"KEYS": spec.num_kv_heads, "STORED": cache.shape[-1] // specs.PAGE}


def _prepare_heads(
    qkv: Tensor,
    queries: Tensor | None,
    angles: Buffer | None,
    spec: AttentionSpec,
    kv: PagedKV,
    norms: HeadNorms | None,
) -> None:
    cache, sizes = kv.pages.array, _sizes(spec)
    at_once, count = max(1, 1024 // sizes["WIDE"]), 2 * spec.num_kv_heads if queries is None else spec.num_heads
    launch(
        _write,
        (len(qkv), tiles(count, at_once)),
        *(qkv, queries, cache, cache.stride(0), kv.cache_positions.array, kv.page_offsets.array, kv.page_table.array),
        *(tensor_of(angles), *((None, 0.0) if norms is None else (norms.weights.array, float(norms.epsilon)))),
        **sizes | _paging(spec, cache) | {"HALF": 0 if angles is None else angles.width // 2, "HEADS": at_once},
        ROW=qkv.shape[1],
        NORMS_VALUES=norms is not None and norms.values,
    )


@triton.jit(do_not_specialize=["cache_positions", "page_offsets", "pages"])
def _write(
    qkv: Value, queries: Value, cache: Value, page_stride: Value, cache_positions: Value, page_offsets: Value,
    pages: Value, angles: Value, norms: Value, epsilon: Value, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    DIM: tl.constexpr, WIDE: tl.constexpr, STORED: tl.constexpr, HALF: tl.constexpr, HEADS: tl.constexpr,
    ROW: tl.constexpr, NORMS_VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """Norms and rotates some of a row's heads: the queries if `queries` is given, and else keys and values."""
    row = tl.program_id(0).to(tl.int64)
    heads, dims = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None], tl.arange(0, WIDE)[None, :]
    if queries is None:
        heads += QUERIES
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
    index = tl.load(cache_positions + row)
    if queries is not None:
        tl.store(queries + (row * QUERIES + heads) * WIDE + dims, narrow(x, queries.dtype.element_ty), is_query)
    elif index >= 0:
        page = tl.load(pages + tl.load(page_offsets + row) + index // PAGE).to(tl.int64)
        part = tl.where(is_value, 2 * (heads - QUERIES - KEYS) + 1, 2 * (heads - QUERIES))
        places = cache + page * page_stride + (part * PAGE + index % PAGE) * STORED + dims
        # Earlier queries give a value a weight of zero, which hides no NaN. So its key carries the fault instead.
        values = tl.load(starts + KEYS * DIM + dims, (heads >= QUERIES) & ~is_value & (dims < DIM), 0.0)
        x = tl.where(tl.abs(values) <= MAX_BFLOAT, x, float("nan"))
        kept = narrow(tl.where(is_value, tl.where(tl.abs(plain) <= MAX_BFLOAT, plain, 0.0), x), cache.dtype.element_ty)
        tl.store(places, kept, is_head & (heads >= QUERIES) & (dims < STORED))


@triton.jit
def _steps_before(step: Value, lane: Value, STEPS: tl.constexpr) -> Value:
    """How many of a context's first steps are this lane's, with `STEPS` in a segment."""
    return step // (STEPS * LANES) * STEPS + tl.minimum(tl.maximum(step % (STEPS * LANES) - lane * STEPS, 0), STEPS)


@triton.jit
def _merged(
    peak: Value, mass: Value, sums: Value, other_peak: Value, other_mass: Value, other_sums: Value
) -> tuple[Value, Value, Value]:
    higher = tl.maximum(peak, other_peak)
    share, other_share = tl.exp2(peak - higher), tl.exp2(other_peak - higher)
    return higher, mass * share + other_mass * other_share, sums * share[:, None] + other_sums * other_share[:, None]


@triton.jit
def _store_means(
    out: Value, places: Value, live: Value, peak: Value, mass: Value, sums: Value, sinks: Value, QUERIES: tl.constexpr,
    DIM: tl.constexpr,
) -> None:  # fmt: skip
    dims = tl.arange(0, sums.shape[1])[None, :]
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + places % QUERIES) * LOG2_E - peak)
    means = sums / tl.where(mass == 0, 1.0, mass)[:, None]
    tl.store(out + places[:, None] * DIM + dims, means, live[:, None] & (dims < DIM))


@triton.jit(do_not_specialize=["positions", "context_lens", "page_offsets", "pages", "row_count"])
def _attend(
    queries: Value, cache: Value, page_stride: Value, positions: Value, context_lens: Value, page_offsets: Value,
    pages: Value, partials: Value, out: Value, row_count: Value, scale: Value, softcap: Value, window: Value,
    sinks: Value, bias: Value, max_distance: Value, QUERIES: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr,
    WIDE: tl.constexpr, STORED: tl.constexpr, LINES: tl.constexpr, SLOTS: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's lines are the queries of one key head, for adjacent rows of one sequence. Its first row runs it."""
    GROUP: tl.constexpr = QUERIES // KEYS
    ROWS: tl.constexpr = LINES // GROUP
    STEPS: tl.constexpr = SEGMENT // SLOTS
    first, head, spread = tl.program_id(0), tl.program_id(1), tl.num_programs(2)
    table = tl.load(page_offsets + first)
    if (first % ROWS != 0) & (tl.load(page_offsets + tl.maximum(first - 1, 0)) == table):
        return
    lines, dims = tl.arange(0, LINES), tl.arange(0, WIDE)[None, :]
    rows = first + lines // GROUP
    live = rows < tl.minimum(row_count, (first // ROWS + 1) * ROWS)
    live &= tl.load(page_offsets + rows, live, 0) == table
    own, stops = tl.load(positions + rows, live, 0), tl.load(context_lens + rows, live, 0)
    start, stop = tl.maximum(tl.load(positions + first) + 1 - window, 0), tl.max(stops)
    places = rows.to(tl.int64) * QUERIES + head * GROUP + lines % GROUP
    query = tl.load(queries + places[:, None] * WIDE + dims, live[:, None], 0.0)

    no_peak, no_mass = tl.full((LINES,), NO_PEAK, tl.float32), tl.full((LINES,), 0, tl.float32)
    no_sums = tl.full((LINES, WIDE), 0, tl.float32)
    all_peak, all_mass, all_sums = no_peak, no_mass, no_sums
    for lane in range(tl.program_id(2), tl.minimum((stop + SEGMENT - 1) // SEGMENT, LANES), spread):
        peak, mass, sums = no_peak, no_mass, no_sums
        last = _steps_before((stop + SLOTS - 1) // SLOTS, lane, STEPS)
        for step in range(_steps_before(start // SLOTS, lane, STEPS), last):
            skipped = step // STEPS * (LANES - 1) + lane  # the other lanes' segments
            slots = tl.arange(0, SLOTS) + step * SLOTS + skipped * SEGMENT
            written = (slots >= start) & (slots < stop)
            page = tl.load(pages + table + slots // PAGE, written, 0).to(tl.int64)
            keys = cache + (page * page_stride + (2 * head * PAGE + slots % PAGE) * STORED)[:, None] + dims
            real = written[:, None] & (dims < STORED)
            key = tl.load(keys, real, 0.0).to(query.dtype)
            scores = dot(query, tl.trans(key), tl.full((LINES, SLOTS), 0, tl.float32), EXACT)
            if softcap is None:
                scores *= scale * LOG2_E
            else:
                scores = tanh(scores * (scale / softcap)) * (softcap * LOG2_E)
            ahead = slots[None, :] - own[:, None]
            visible = (slots[None, :] < stops[:, None]) & (-ahead < window)
            if bias is not None:
                same_position = bias + places % QUERIES * (2 * max_distance + 1) + max_distance
                scores += tl.load(same_position[:, None] + ahead, visible, 0.0) * LOG2_E
            scores = tl.where(visible, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            share, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
            peak, mass = higher, mass * share + tl.sum(weights, 1)
            value = tl.load(keys + PAGE * STORED, real, 0.0).to(query.dtype)
            sums = dot(narrow(weights, query.dtype), value, sums * share[:, None], EXACT)
        if spread == 1:
            all_peak, all_mass, all_sums = _merged(all_peak, all_mass, all_sums, peak, mass, sums)
        else:
            kept = partials + (places * LANES + lane) * (WIDE + TAIL)
            tl.store(kept[:, None] + dims, sums, live[:, None])
            tl.store(kept + WIDE, peak, live)
            tl.store(kept + WIDE + 1, mass, live)
    if spread == 1:
        _store_means(out, places, live, all_peak, all_mass, all_sums, sinks, QUERIES, DIM)


@triton.jit(do_not_specialize=["context_lens"])
def _merge(
    partials: Value, context_lens: Value, sinks: Value, out: Value, QUERIES: tl.constexpr, DIM: tl.constexpr,
    WIDE: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    row, heads = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    places, live = row * QUERIES + heads, heads < QUERIES
    peak, mass = tl.full((HEADS,), NO_PEAK, tl.float32), tl.full((HEADS,), 0, tl.float32)
    sums = tl.full((HEADS, WIDE), 0, tl.float32)
    for lane in tl.range(tl.minimum((tl.load(context_lens + row) + SEGMENT - 1) // SEGMENT, LANES), num_stages=4):
        kept = partials + (places * LANES + lane) * (WIDE + TAIL)
        own_sums = tl.load(kept[:, None] + tl.arange(0, WIDE)[None, :], live[:, None], 0.0)
        own_peak, own_mass = tl.load(kept + WIDE, live, 0.0), tl.load(kept + WIDE + 1, live, 0.0)
        peak, mass, sums = _merged(peak, mass, sums, own_peak, own_mass, own_sums)
    _store_means(out, places, live, peak, mass, sums, sinks, QUERIES, DIM)
