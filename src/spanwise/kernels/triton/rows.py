"""Kernels that read little but their own row. A sum over a row is one program's, so no batch changes its order."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

from spanwise.kernels.triton.arithmetic import activate
from spanwise.kernels.triton.launching import launch, power_of_two, tiles

ELEMENTS = 1024


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, residual: Tensor | None) -> Tensor:
    out, padded = torch.empty_like(x), power_of_two(x.shape[1])
    warps = min(16, max(1, padded // 512))
    launch(_norm, (len(x),), x, weight, bias, residual, out, x.shape[1], float(epsilon), padded, num_warps=warps)
    return out


def route(logits: Tensor, top_k: int, normalise: bool) -> tuple[Tensor, Tensor]:
    rows, count = logits.shape
    choices, routing_weights = logits.new_empty(rows, top_k, dtype=torch.int32), logits.new_empty(rows, top_k)
    launch(_route, (rows,), logits, choices, routing_weights, count, top_k, normalise, power_of_two(count), num_warps=1)
    return choices, routing_weights


def moe_combine(x: Tensor, routing_weights: Tensor, residual: Tensor | None) -> Tensor:
    rows, top_k = routing_weights.shape
    out = x.new_empty(rows, x.shape[1] // top_k)
    launch(
        _moe_combine,
        (rows, tiles(out.shape[1], ELEMENTS)),
        x,
        routing_weights,
        residual,
        out,
        out.shape[1],
        top_k,
        ELEMENTS,
    )
    return out


def elementwise(x: Tensor, activation: str, times: Tensor | None, plus: Tensor | None) -> Tensor:
    out = torch.empty_like(x)
    launch(_elementwise, (len(x), tiles(x.shape[1], ELEMENTS)), x, times, plus, out, x.shape[1], activation, ELEMENTS)
    return out


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, read_blocks: Tensor, write_blocks: Tensor
) -> Tensor:
    out, grid = torch.empty_like(x), (len(x), tiles(x.shape[1], ELEMENTS))
    state = states, states.stride(0), read_blocks, write_blocks
    launch(_causal_conv, grid, x, weight, bias, *state, out, x.shape[1], len(weight), ELEMENTS)
    return out


def rotary_angles(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    rows, count = len(positions), len(frequencies)
    out = frequencies.new_empty(rows, 2 * count)
    launch(_angles, (tiles(rows * count, 128),), positions, frequencies, out, rows, count, float(scale), 128)
    return out


@triton.jit
def _norm(
    x: Value, weight: Value, bias: Value, residual: Value, out: Value, width: Value, epsilon: Value,
    PADDED: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, PADDED)
    places, real = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    row = tl.load(x + places, real, 0.0)
    if bias is not None:
        row = tl.where(real, row - tl.sum(row) / width, 0.0)
    row = row / tl.sqrt_rn(tl.sum(row * row) / width + epsilon) * tl.load(weight + columns, real)
    if bias is not None:
        row += tl.load(bias + columns, real)
    if residual is not None:
        row += tl.load(residual + places, real)
    tl.store(out + places, row, real)


@triton.jit
def _route(
    logits: Value, choices: Value, routing_weights: Value, count: Value, top_k: Value, NORMALISE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    values = tl.load(logits + row * count + columns, columns < count, -float("inf"))
    ordered = tl.where(values == values, values, float("inf"))  # a row of NaN must still pick distinct columns
    ranks = tl.full((PADDED,), -1, tl.int32)
    for pick in range(top_k):
        best = tl.max(tl.where(ranks < 0, ordered, -float("inf")))
        column = tl.min(tl.where((ranks < 0) & (ordered == best), columns, PADDED))
        ranks = tl.where(columns == column, pick, ranks)
    weights = tl.exp(values - tl.max(ordered))
    if NORMALISE:
        weights = tl.where(ranks < 0, 0.0, weights)
    tl.store(choices + row * top_k + ranks, columns, ranks >= 0)
    tl.store(routing_weights + row * top_k + ranks, weights / tl.sum(weights), ranks >= 0)


@triton.jit
def _moe_combine(
    x: Value, routing_weights: Value, residual: Value, out: Value, width: Value, top_k: Value, ELEMENTS: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * ELEMENTS + tl.arange(0, ELEMENTS)
    total, real = tl.full((ELEMENTS,), 0, tl.float32), columns < width
    for pick in range(top_k):
        total += tl.load(x + (row * top_k + pick) * width + columns, real) * tl.load(
            routing_weights + row * top_k + pick
        )
    if residual is not None:
        total += tl.load(residual + row * width + columns, real)
    tl.store(out + row * width + columns, total, real)


@triton.jit
def _elementwise(
    x: Value, times: Value, plus: Value, out: Value, width: Value, ACTIVATION: tl.constexpr, ELEMENTS: tl.constexpr
) -> None:
    columns = tl.program_id(1) * ELEMENTS + tl.arange(0, ELEMENTS)
    places, real = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    values = activate(tl.load(x + places, real, 0.0), ACTIVATION)
    if times is not None:
        values *= tl.load(times + places, real, 0.0)
    if plus is not None:
        values += tl.load(plus + places, real, 0.0)
    tl.store(out + places, values, real)


@triton.jit(do_not_specialize=["read_blocks", "write_blocks"])
def _causal_conv(
    x: Value, weight: Value, bias: Value, states: Value, state_stride: Value, read_blocks: Value, write_blocks: Value,
    out: Value, width: Value, SIZE: tl.constexpr, ELEMENTS: tl.constexpr,
) -> None:  # fmt: skip
    """Walks back from its row, through the rows above and then through the state that its sequence read."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * ELEMENTS + tl.arange(0, ELEMENTS)
    real, written = columns < width, tl.load(write_blocks + row).to(tl.int64)
    total = tl.full((ELEMENTS,), 0, tl.float32)
    if bias is not None:
        total += tl.load(bias + columns, real, 0.0)
    source, block = row, tl.full((), -1, tl.int64)  # a row of `x` or, once there is a block, of its state
    for back in tl.static_range(SIZE):
        if back > 0:
            found = tl.load(read_blocks + source, block < 0, -1).to(tl.int64)
            source, block = tl.where(found >= 0, SIZE - 2, source - 1), tl.maximum(block, found)
        fresh = tl.load(x + source * width + columns, columns < tl.where(block < 0, width, 0), 0.0)
        kept = tl.load(
            states + block * state_stride + source * width + columns, columns < tl.where(block < 0, 0, width), 0.0
        )
        values = fresh + kept
        total += values * tl.load(weight + (SIZE - 1 - back) * width + columns, real, 0.0)
        if back < SIZE - 1:
            places = states + written * state_stride + (SIZE - 2 - back) * width + columns
            tl.store(places, values, columns < tl.where(written < 0, 0, width))
    tl.store(out + row * width + columns, total, real)


@triton.jit(do_not_specialize=["positions", "row_count"])
def _angles(
    positions: Value, frequencies: Value, out: Value, row_count: Value, count: Value, scale: Value,
    ELEMENTS: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    rows, columns = places // count, places % count
    live = rows < row_count
    angles = tl.load(positions + rows, live, 0).to(tl.float32) * tl.load(frequencies + columns)
    tl.store(out + 2 * rows * count + columns, tl.cos(angles) * scale, live)
    tl.store(out + (2 * rows + 1) * count + columns, tl.sin(angles) * scale, live)
