"""Row-wise kernels. One program takes each sum over a row, so no batch changes its order."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

from spanwise.kernels.interface import RotaryAxes, RowEdits
from spanwise.kernels.triton.arithmetic import activate
from spanwise.kernels.triton.launching import await_inputs, launch, power_of_two, tiles

ELEMENTS = 1024


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, residual: Tensor | None) -> Tensor:
    out, padded = torch.empty_like(x), power_of_two(x.shape[1])
    tensors = x, weight, bias, residual, out
    launch(_norm, (len(x),), *tensors, x.shape[1], float(epsilon), padded, num_warps=_warps(padded))
    return out


def route(logits: Tensor, top_k: int, normalise: bool, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    rows, count = logits.shape
    choices, routing_weights = logits.new_empty(rows, top_k, dtype=torch.int32), logits.new_empty(rows, top_k)
    tensors = logits, scales, choices, routing_weights
    launch(_route, (rows,), *tensors, count, top_k, normalise, power_of_two(count), num_warps=1)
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


def elementwise(
    x: Tensor, activation: str, times: Tensor | None, plus: Tensor | None, scale: float, factor: float, out: Tensor
) -> None:
    grid = len(x), tiles(x.shape[1], ELEMENTS)
    launch(_elementwise, grid, x, times, plus, out, x.shape[1], float(scale), float(factor), activation, ELEMENTS)


def steer(x: Tensor, layer: int, edits: RowEdits) -> Tensor:
    out, padded = torch.empty_like(x), power_of_two(x.shape[1])
    tensors = x, *(part.array for part in edits), out
    launch(_steer, (len(x),), *tensors, layer, x.shape[1], padded, num_warps=_warps(padded))
    return out


def rotary_angles(positions: Tensor, frequencies: Tensor, scale: float, axes: RotaryAxes | None) -> Tensor:
    rows, count = len(positions), len(frequencies)
    further = [None] * 3 if axes is None else [part.array for part in axes]
    out = frequencies.new_empty(rows, 2 * count)
    launch(_angles, (tiles(rows * count, 128),), positions, *further, frequencies, out, rows, count, float(scale), 128)
    return out


def _warps(width: int) -> int:
    return min(16, max(1, width // 512))


@triton.jit
def _norm(
    x: Value, weight: Value, bias: Value, residual: Value, out: Value, width: Value, epsilon: Value,
    PADDED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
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
    logits: Value, scales: Value, choices: Value, routing_weights: Value, count: Value, top_k: Value,
    NORMALISE: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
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
    weights /= tl.sum(weights)
    if scales is not None:
        weights *= tl.load(scales + columns, columns < count, 0.0)
    tl.store(choices + row * top_k + ranks, columns, ranks >= 0)
    tl.store(routing_weights + row * top_k + ranks, weights, ranks >= 0)


@triton.jit
def _moe_combine(
    x: Value, routing_weights: Value, residual: Value, out: Value, width: Value, top_k: Value, ELEMENTS: tl.constexpr
) -> None:
    await_inputs()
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
    x: Value, times: Value, plus: Value, out: Value, width: Value, scale: Value, factor: Value,
    ACTIVATION: tl.constexpr, ELEMENTS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    columns = tl.program_id(1) * ELEMENTS + tl.arange(0, ELEMENTS)
    places, real = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    values = activate(tl.load(x + places, real, 0.0) * scale, ACTIVATION) * factor
    if times is not None:
        values *= tl.load(times + places, real, 0.0)
    if plus is not None:
        values += tl.load(plus + places, real, 0.0)
    tl.store(out + places, values, real)


@triton.jit(do_not_specialize=["offsets", "lists", "layer"])
def _steer(
    x: Value, vectors: Value, factors: Value, offsets: Value, lists: Value, out: Value, layer: Value, width: Value,
    PADDED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    index, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    row, offset = tl.load(x + index * width + columns, columns < width, 0.0), tl.load(offsets + index)
    own = lists + offset
    for at in range(tl.load(own + layer, offset >= 0, 0), tl.load(own + layer + 1, offset >= 0, 0)):
        slot = tl.load(own + at).to(tl.int64)
        vector = tl.load(vectors + slot * width + columns, columns < width, 0.0)
        keep, add = tl.load(factors + 3 * slot), tl.load(factors + 3 * slot + 1)
        project = tl.load(factors + 3 * slot + 2)
        amount = add + tl.where(project == 0, 0.0, project * tl.sum(row * vector))
        row = tl.where(keep == 0, 0.0, row) + vector * amount
    tl.store(out + index * width + columns, row, columns < width)


@triton.jit(do_not_specialize=["positions", "heights", "widths", "row_count"])
def _angles(
    positions: Value, heights: Value, widths: Value, axes: Value, frequencies: Value, out: Value, row_count: Value,
    count: Value, scale: Value, ELEMENTS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    places = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    rows, columns = places // count, places % count
    live = rows < row_count
    position = tl.load(positions + rows, live, 0)
    if axes is not None:
        axis = tl.load(axes + columns)
        position = tl.where(axis == 1, tl.load(heights + rows, live, 0), position)
        position = tl.where(axis == 2, tl.load(widths + rows, live, 0), position)
    angles = position.to(tl.float32) * tl.load(frequencies + columns)
    tl.store(out + 2 * rows * count + columns, tl.cos(angles) * scale, live)
    tl.store(out + (2 * rows + 1) * count + columns, tl.sin(angles) * scale, live)
