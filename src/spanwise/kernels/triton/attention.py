"""Attention over the paged cache.

The softmax is online, as in FlashAttention: `peak` is a running maximum and `mass` a running denominator. A slot is
one position of a context, and a lane is one split of it, as in flash-decoding.

A context is cut into segments at fixed slots, and they are dealt in turn to a fixed number of lanes. Each lane takes
its own softmax, and the lanes are merged in order. With few rows they are spread over programs, to the same bits.

A tile's lines are the queries of one key head, for adjacent rows of one sequence. Decoding has a short tile and prefill
a tall one. Both take the same slots at a time, and slots that a row does not see leave its sums exactly as they are.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

from spanwise.kernels.interface import NO_LIMIT, AttentionSpec, PagedKV, ScoreTerms
from spanwise.kernels.torch_backend import tensor_of
from spanwise.kernels.triton.arithmetic import dot, narrow, tanh
from spanwise.kernels.triton.heads import PAGE, hadamard_size, head_sizes, slot_scales
from spanwise.kernels.triton.launching import MAX_REGISTERS, await_inputs, capability, launch, power_of_two, tiles

SEGMENT, LANES = tl.constexpr(256), tl.constexpr(32)
LOG2_E = tl.constexpr(math.log2(math.e))
NO_PEAK = tl.constexpr(-1e30)  # finite, so that two of them differ by zero
TAIL = tl.constexpr(4)  # after a lane's sums come its peak and its mass, and room to stay aligned
PROGRAMS = 1024
TILE_BYTES = 16 << 10
MAX_SLOTS = 64
STAGES = 5  # half go to reading the table of pages
SHORT_LINES, TALL_LINES = 16, 64
MAX_SHORT_ROWS = 64  # up to this many, a second launch costs more than the tall tile saves


def attend(queries: Tensor, spec: AttentionSpec, kv: PagedKV, terms: ScoreTerms, exact: bool) -> Tensor:
    """`[rows, num_heads * head_dim]`, from `[rows, num_heads, WIDE]` queries as `prepare_heads` leaves them."""
    (rows, _, wide), cache, group = queries.shape, kv.pages.array, spec.num_heads // spec.num_kv_heads
    out = queries.new_empty(rows, spec.num_heads * spec.head_dim, dtype=torch.float32)
    positions, context_lens, (sinks, bias) = kv.cache_positions.array, kv.context_lens.array, map(tensor_of, terms)
    if spec.lookahead != NO_LIMIT:
        context_lens = torch.minimum(context_lens, positions + (1 + spec.lookahead))
    line_bytes = wide * queries.element_size()
    # Scales and biases need registers of their own, as do sums that use no tensor cores.
    room = min(MAX_SLOTS, TILE_BYTES // line_bytes) // (1 + (cache.dtype == torch.int8)) // (1 if bias is None else 4)
    slots = 16 if exact else max(16, room)
    short = max(SHORT_LINES, power_of_two(group))
    tall = short if rows <= MAX_SHORT_ROWS or exact else max(short, min(TALL_LINES, TILE_BYTES // line_bytes))
    spread = min(max(1, PROGRAMS // (rows * spec.num_kv_heads)), LANES.value) if tall == short else 1
    partials = out.new_empty(rows, spec.num_heads, LANES.value, wide + TAIL.value) if spread > 1 else None

    for lines, fewer_rows in {tall: short // group, short: 0}.items():
        launch(
            _attend,
            (tiles(rows, max(1, fewer_rows)), spec.num_kv_heads, spread),
            *(queries, cache, cache.stride(0), positions, context_lens, kv.page_offsets.array, kv.page_table.array),
            *(partials, out, rows, spec.scale / hadamard_size(spec, kv), float(spec.softcap) or None),
            *(spec.window or None, sinks, bias, None if bias is None else bias.shape[1] // 2),
            **head_sizes(spec),
            LINES=lines,
            SLOTS=slots,
            FEWER_ROWS=fewer_rows,
            BAND=tall // group,
            EXACT=exact,
            maxnreg=MAX_REGISTERS,
            num_warps=4 if bias is None and _fits_four_warps(lines, wide, exact, capability(queries)) else 8,
            num_stages=STAGES if slots * line_bytes <= TILE_BYTES else 1,
        )
    if partials is not None:
        at_once = max(1, 512 // wide)
        grid = rows, tiles(spec.num_heads, at_once)
        launch(_merge, grid, partials, context_lens, sinks, out, spec.num_heads, spec.head_dim, wide, at_once)
    return out


def _fits_four_warps(lines: int, wide: int, exact: bool, architecture: int) -> bool:
    """Whether four warps' registers hold the tile. On sm_90 they hold more, as it multiplies from shared memory."""
    most = 8192 if architecture == 90 else 4096
    return lines <= TALL_LINES and lines * wide <= most and wide < (128 if exact else 256)


@triton.jit
def _steps_before(step: Value, lane: Value, STEPS: tl.constexpr) -> Value:
    """How many of a context's first steps are this lane's, with `STEPS` in a segment."""
    return step // (STEPS * LANES) * STEPS + tl.minimum(tl.maximum(step % (STEPS * LANES) - lane * STEPS, 0), STEPS)


@triton.jit
def _mass(weights: Value) -> Value:
    """Each line's sum of weights from 0 to 1. They are added as integers, since each tile adds in another order."""
    units = (weights + 1).to(tl.int32, bitcast=True) - 0x3F800000
    return tl.sum(units, 1).to(tl.float32) * 2.0**-23


@triton.jit
def _merged(
    peak: Value, mass: Value, sums: Value, other_peak: Value, other_mass: Value, other_sums: Value
) -> tuple[Value, Value, Value]:
    higher = tl.maximum(peak, other_peak)
    share, other_share = tl.exp2(peak - higher), tl.exp2(other_peak - higher)
    return higher, mass * share + other_mass * other_share, sums * share[:, None] + other_sums * other_share[:, None]


@triton.jit
def _normaliser(peak: Value, mass: Value, sinks: Value, heads: Value) -> Value:
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + heads) * LOG2_E - peak)
    return 1 / tl.where(mass == 0, 1.0, mass)


@triton.jit(do_not_specialize=["positions", "context_lens", "page_offsets", "pages", "row_count"])
def _attend(
    queries: Value, cache: Value, page_stride: Value, positions: Value, context_lens: Value, page_offsets: Value,
    pages: Value, partials: Value, out: Value, row_count: Value, scale: Value, softcap: Value, window: Value,
    sinks: Value, bias: Value, max_distance: Value, QUERIES: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr,
    WIDE: tl.constexpr, STORED: tl.constexpr, LINES: tl.constexpr, SLOTS: tl.constexpr, FEWER_ROWS: tl.constexpr,
    BAND: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """The batch is cut into bands of `BAND` rows, and a sequence's rows within one band make a tile.

    This launch takes the tiles that fit in `LINES` and have more than `FEWER_ROWS`. A program looks at one row in that
    many, and runs its tile unless an earlier one does.
    """
    GROUP: tl.constexpr = QUERIES // KEYS
    STEPS: tl.constexpr = SEGMENT // SLOTS
    STRIDE: tl.constexpr = max(1, FEWER_ROWS)
    IS_INT8: tl.constexpr = cache.dtype.element_ty == tl.int8
    PART: tl.constexpr = PAGE * (STORED + 4 * IS_INT8)
    await_inputs()
    row, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * STRIDE, tl.program_id(1)  # the longest contexts first
    table, band = tl.load(page_offsets + row), row // BAND * BAND + tl.arange(0, 64)
    in_band = band < tl.minimum(row_count, (row // BAND + 1) * BAND)
    in_tile = in_band & (tl.load(page_offsets + band, in_band, 0) == table)
    ends = tl.load(context_lens + band, in_band, 0)
    first, count = tl.min(tl.where(in_tile, band, row)), tl.sum(in_tile.to(tl.int32))
    start, stop = tl.full((), 0, tl.int32), tl.max(tl.where(in_tile, ends, 0))
    lanes = tl.minimum(tl.maximum(stop - 1, 0) // SEGMENT + 1, LANES)
    is_mine = (row - first < STRIDE) & (count > FEWER_ROWS) & (count <= LINES // GROUP)
    if (not is_mine) | (tl.program_id(2) >= lanes):
        return
    lines, dims = tl.arange(0, LINES), tl.arange(0, WIDE)[None, :]
    rows, live = first + lines // GROUP, lines < count * GROUP
    own, stops = tl.load(positions + rows, live, 0), tl.load(context_lens + rows, live, 0)
    if window is not None:
        start = tl.maximum(tl.load(positions + first) + 1 - window, 0)
    places = rows * QUERIES + head * GROUP + lines % GROUP
    query = tl.load(queries + places.to(tl.int64)[:, None] * WIDE + dims, live[:, None], 0.0)
    keys = cache + 2 * head * PART

    no_peak, no_mass = tl.full((LINES,), NO_PEAK, tl.float32), tl.full((LINES,), 0, tl.float32)
    all_peak, all_mass = no_peak, no_mass
    for lane in tl.range(tl.program_id(2), lanes, tl.num_programs(2), disable_licm=True):
        peak, mass, sums = no_peak, no_mass, tl.full((LINES, WIDE), 0, tl.float32)
        last = _steps_before((stop + SLOTS - 1) // SLOTS, lane, STEPS)
        for step in range(_steps_before(start // SLOTS, lane, STEPS), last):
            skipped = step // STEPS * (LANES - 1) + lane  # the other lanes' segments
            slots = tl.arange(0, SLOTS) + (step * SLOTS + skipped * SEGMENT)
            written, within = (slots >= start) & (slots < stop), tl.arange(0, SLOTS) % PAGE
            part = keys + tl.load(pages + table + slots // PAGE, written, 0).to(tl.int64) * page_stride
            stored, real = (part + within * STORED)[:, None] + dims, written[:, None]
            if STORED < WIDE:
                real &= dims < STORED
            key = narrow(tl.load(stored, real, 0), query.dtype)
            scores = dot(query, tl.trans(key), tl.full((LINES, SLOTS), 0, tl.float32), EXACT)
            if IS_INT8:
                scores *= tl.load(slot_scales(part, within, STORED), written, 0.0)[None, :]
            if softcap is None:
                scores *= scale * LOG2_E
            else:
                scores = tanh(scores * (scale / softcap)) * (softcap * LOG2_E)
            visible = slots[None, :] < stops[:, None]
            if window is not None:
                visible &= slots[None, :] > (own - window)[:, None]
            if bias is not None:
                at_slot_0 = places % QUERIES * (2 * max_distance + 1) + max_distance - own
                scores += tl.load(bias + (at_slot_0[:, None] + slots[None, :]), visible, 0.0) * LOG2_E
            scores = tl.where(visible, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            share, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
            peak, mass = higher, mass * share + _mass(weights)
            if IS_INT8:
                weights *= tl.load(slot_scales(part + PART, within, STORED), written, 0.0)[None, :]
            value = narrow(tl.load(stored + PART, real, 0), query.dtype)
            sums = dot(narrow(weights, query.dtype, False), value, sums * share[:, None], EXACT)
        if partials is None:  # the earlier lanes' sums wait in `out`, as there are no registers for them
            waiting, is_waiting = out + places.to(tl.int64)[:, None] * DIM + dims, tl.where(lane > 0, live, False)
            all_sums = tl.load(waiting, is_waiting[:, None] & (dims < DIM), 0.0)
            all_peak, all_mass, all_sums = _merged(all_peak, all_mass, all_sums, peak, mass, sums)
            factor = tl.where(lane == lanes - 1, _normaliser(all_peak, all_mass, sinks, places % QUERIES), 1.0)
            tl.store(waiting, all_sums * factor[:, None], live[:, None] & (dims < DIM))
            tl.debug_barrier()
        else:
            kept = partials + (places * LANES + lane) * (WIDE + TAIL)
            tl.store(kept[:, None] + dims, sums, live[:, None])
            tl.store(kept + WIDE, peak, live)
            tl.store(kept + WIDE + 1, mass, live)


@triton.jit(do_not_specialize=["context_lens"])
def _merge(
    partials: Value, context_lens: Value, sinks: Value, out: Value, QUERIES: tl.constexpr, DIM: tl.constexpr,
    WIDE: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row, heads = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    places, live = row * QUERIES + heads, heads < QUERIES
    peak, mass = tl.full((HEADS,), NO_PEAK, tl.float32), tl.full((HEADS,), 0, tl.float32)
    sums, dims = tl.full((HEADS, WIDE), 0, tl.float32), tl.arange(0, WIDE)[None, :]
    for lane in tl.range(tl.minimum((tl.load(context_lens + row) + SEGMENT - 1) // SEGMENT, LANES), num_stages=4):
        kept = partials + (places * LANES + lane) * (WIDE + TAIL)
        own_sums = tl.load(kept[:, None] + dims, live[:, None], 0.0)
        own_peak, own_mass = tl.load(kept + WIDE, live, 0.0), tl.load(kept + WIDE + 1, live, 0.0)
        peak, mass, sums = _merged(peak, mass, sums, own_peak, own_mass, own_sums)
    means = sums * _normaliser(peak, mass, sinks, places % QUERIES)[:, None]
    tl.store(out + places[:, None] * DIM + dims, means, live[:, None] & (dims < DIM))
