"""The kernels that carry a state along a sequence. Prefill and decode take one recurrence, so they agree to the bit."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

from spanwise.kernels.interface import DeltaNetSpec, DeltaNetWeights, RecurrentState
from spanwise.kernels.triton.arithmetic import activate
from spanwise.kernels.triton.launching import await_inputs, launch, power_of_two, tiles

ELEMENTS = 1024
ADDRESSES = ["first_head", "read_offsets", "write_offsets", "page_table"]


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, state: RecurrentState) -> Tensor:
    out, grid = torch.empty_like(x), (len(x), tiles(x.shape[1], ELEMENTS))
    launch(_causal_conv, grid, x, weight, bias, out, *_addresses(state), x.shape[1], len(weight), ELEMENTS)
    return out


def gated_delta_net(
    qkvz: Tensor, gates: Tensor, spec: DeltaNetSpec, weights: DeltaNetWeights, state: RecurrentState
) -> Tensor:
    out = qkvz.new_empty(len(qkvz), spec.num_value_heads * spec.value_dim)
    key_places, value_places = power_of_two(spec.key_dim), power_of_two(spec.value_dim)
    launch(
        _gated_delta_net,
        (len(qkvz), spec.num_value_heads),
        qkvz,
        *(gates, *(part.array for part in weights), out, *_addresses(state), len(qkvz), float(spec.epsilon)),
        *(spec.num_key_heads, spec.group, spec.key_dim, spec.value_dim, spec.conv_size, key_places, value_places),
        num_warps=min(16, max(1, key_places * value_places // 2048)),
    )
    return out


def _addresses(state: RecurrentState) -> tuple[Tensor | int, ...]:
    memory, (_, first_head, *tables) = state.memory.array, state
    return memory, memory.stride(0), *memory.shape[1:], first_head, *(table.array for table in tables)


@triton.jit
def _place(offset: Value, head: Value, page_table: Value, block_stride: Value, heads: Value, size: Value) -> Value:
    """Where a head starts in the memory, in the state whose blocks are listed at `offset`. Any place, if that is -1."""
    block = tl.load(page_table + offset + head // heads, offset >= 0, 0).to(tl.int64)
    return block * block_stride + head % heads * size


@triton.jit(do_not_specialize=ADDRESSES)
def _causal_conv(
    x: Value, weight: Value, bias: Value, out: Value, memory: Value, block_stride: Value, heads_a_block: Value,
    head_size: Value, first_head: Value, read_offsets: Value, write_offsets: Value, page_table: Value, width: Value,
    SIZE: tl.constexpr, ELEMENTS: tl.constexpr,
) -> None:  # fmt: skip
    """Walks back from its row, through the rows above and then through the state that its sequence read."""
    await_inputs()
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * ELEMENTS + tl.arange(0, ELEMENTS)
    real, written = columns < width, tl.load(write_offsets + row)
    after = memory + _place(written, first_head, page_table, block_stride, heads_a_block, head_size)
    total = tl.full((ELEMENTS,), 0, tl.float32)
    if bias is not None:
        total += tl.load(bias + columns, real, 0.0)
    source, read = row, tl.full((), -1, tl.int32)  # a row of `x` or, once there is a state to read, of that
    for back in tl.static_range(SIZE):
        if back > 0:
            found = tl.load(read_offsets + source, read < 0, -1)
            source, read = tl.where(found >= 0, SIZE - 2, source - 1), tl.maximum(read, found)
        before = memory + _place(read, first_head, page_table, block_stride, heads_a_block, head_size)
        fresh = tl.load(x + source * width + columns, columns < tl.where(read < 0, width, 0), 0.0)
        values = fresh + tl.load(before + source * width + columns, columns < tl.where(read < 0, 0, width), 0.0)
        total += values * tl.load(weight + (SIZE - 1 - back) * width + columns, real, 0.0)
        if back < SIZE - 1:
            tl.store(after + (SIZE - 2 - back) * width + columns, values, columns < tl.where(written < 0, 0, width))
    tl.store(out + row * width + columns, total, real)


@triton.jit
def _convolve(
    inputs: Value, weight: Value, before: Value, after: Value, keeps: Value, index: Value, ROW: tl.constexpr,
    CHANNELS: tl.constexpr, OWN_CHANNELS: tl.constexpr, SIZE: tl.constexpr, DIM: tl.constexpr, PLACES: tl.constexpr,
) -> Value:  # fmt: skip
    """One head's convolution and SiLU, for the row at `index` of the sequence whose `inputs` these are."""
    dims, total = tl.arange(0, PLACES), tl.full((PLACES,), 0, tl.float32)
    for tap in tl.static_range(SIZE):
        source = index + tap - (SIZE - 1)
        values = tl.load(inputs + source * ROW + dims, dims < tl.where(source < 0, 0, DIM), 0.0)
        values += tl.load(before + (index + tap) * OWN_CHANNELS + dims, dims < tl.where(source < 0, DIM, 0), 0.0)
        total += values * tl.load(weight + tap * CHANNELS + dims, dims < DIM, 0.0)
        if tap > 0:
            tl.store(after + (tap - 1) * OWN_CHANNELS + dims, values, dims < tl.where(keeps, DIM, 0))
    return activate(total, "silu")


@triton.jit(do_not_specialize=[*ADDRESSES, "row_count"])
def _gated_delta_net(
    qkvz: Value, gates: Value, conv_weight: Value, decay_rates: Value, dt_bias: Value, norm: Value, out: Value,
    memory: Value, block_stride: Value, heads_a_block: Value, head_size: Value, first_head: Value, read_offsets: Value,
    write_offsets: Value, page_table: Value, row_count: Value, epsilon: Value, KEYS: tl.constexpr, GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, SIZE: tl.constexpr, KEY_PLACES: tl.constexpr,
    VALUE_PLACES: tl.constexpr,
) -> None:  # fmt: skip
    """A sequence's first row runs all its rows, for one value head, whose matrix stays in registers."""
    OWN: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    ALL: tl.constexpr = KEYS * OWN
    ROW: tl.constexpr = ALL + KEYS * GROUP * VALUE_DIM
    await_inputs()
    first, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    read = tl.load(read_offsets + first)
    key_head, member, dims = head // GROUP, head % GROUP, tl.arange(0, VALUE_PLACES)
    if read < 0:
        return
    before = memory + _place(read, first_head + key_head, page_table, block_stride, heads_a_block, head_size)
    lines = tl.arange(0, KEY_PLACES)[:, None]
    places = (SIZE - 1) * OWN + (member * KEY_DIM + lines) * VALUE_DIM + dims[None, :]
    real = (lines < KEY_DIM) & (dims < VALUE_DIM)[None, :]
    matrix, inputs, row = tl.load(before + places, real, 0.0), qkvz + first * ROW, first
    while (row == first) | (tl.load(read_offsets + row, row < row_count, 0) < 0):
        written, index = tl.load(write_offsets + row), row - first
        after = memory + _place(written, first_head + key_head, page_table, block_stride, heads_a_block, head_size)
        at, leads = key_head * KEY_DIM, (written >= 0) & (member == 0)
        query = _convolve(
            inputs + at, conv_weight + at, before, after, leads, index, ROW, ALL, OWN, SIZE, KEY_DIM, KEY_PLACES
        )
        at += KEYS * KEY_DIM
        key = _convolve(
            inputs + at, conv_weight + at, before + KEY_DIM, after + KEY_DIM, leads, index, ROW, ALL, OWN, SIZE,
            KEY_DIM, KEY_PLACES,
        )  # fmt: skip
        at, own = 2 * KEYS * KEY_DIM + head * VALUE_DIM, 2 * KEY_DIM + member * VALUE_DIM
        value = _convolve(
            inputs + at, conv_weight + at, before + own, after + own, written >= 0, index, ROW, ALL, OWN, SIZE,
            VALUE_DIM, VALUE_PLACES,
        )  # fmt: skip
        query /= tl.sqrt_rn((tl.sum(query * query) + 1e-6) * KEY_DIM)
        key /= tl.sqrt_rn(tl.sum(key * key) + 1e-6)
        logits = gates + row * 2 * KEYS * GROUP + head
        step = tl.load(logits + KEYS * GROUP) + tl.load(dt_bias + head)
        matrix *= tl.exp(-tl.load(decay_rates + head) * _softplus(step))
        delta = (value - tl.sum(key[:, None] * matrix, 0)) * activate(tl.load(logits), "sigmoid")
        matrix += key[:, None] * delta[None, :]
        if written >= 0:
            tl.store(after + places, matrix, real)
        mixed = tl.sum(query[:, None] * matrix, 0)
        mixed *= tl.load(norm + dims, dims < VALUE_DIM, 0.0) / tl.sqrt_rn(tl.sum(mixed * mixed) / VALUE_DIM + epsilon)
        z = tl.load(qkvz + row * ROW + ALL + head * VALUE_DIM + dims, dims < VALUE_DIM, 0.0)
        tl.store(out + (row * KEYS * GROUP + head) * VALUE_DIM + dims, mixed * activate(z, "silu"), dims < VALUE_DIM)
        row += 1


@triton.jit
def _softplus(x: Value) -> Value:
    """Near zero, `1 + small` would round most of `small` away."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
