"""Matmuls with one matrix.

A matrix's shape alone cuts its K dimension into segments, whose sums are added in order. With few rows each segment has
programs of its own, which keeps the memory busy. With many, one program takes them all, to the same bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

from spanwise.kernels.triton.arithmetic import TYPES
from spanwise.kernels.triton.launching import MAX_REGISTERS, await_inputs, capability, launch, tiles
from spanwise.kernels.triton.packing import BLOCK_K, DeviceMatrix
from spanwise.kernels.triton.tiles import GROUP, finish, multiply, read_group, read_inputs

WEIGHT_PROGRAMS = {0: 256, 8: 384, 4: 512}  # by bits: enough loads in flight for the largest GPUs
MIN_SEGMENT = 512
MAX_SPLIT_ROWS = 128
STRIP_ROWS, STRIP = 16, 128


class Tile(NamedTuple):
    """A matmul's block sizes and launch settings."""

    rows: int
    outputs: int
    warps: int
    stages: int


SMALL, MEDIUM, LARGE = Tile(16, 64, 4, 5), Tile(64, 64, 4, 3), Tile(128, 128, 8, 3)


def operand_type(matrix: DeviceMatrix, exact: bool) -> torch.dtype:
    return torch.float32 if exact else torch.bfloat16 if matrix.coding.bits else matrix.values.dtype


def settings_of(matrix: DeviceMatrix, tile: Tile, exact: bool) -> dict[str, Any]:
    """The compile-time arguments of a matmul kernel for this matrix and tile."""
    dtype = operand_type(matrix, exact)
    arithmetic = {"CODING": matrix.coding, "TYPE": TYPES[dtype], "EXACT": exact, "STEP": BLOCK_K * 2 // dtype.itemsize}
    sizes = {"ROWS": tile.rows, "OUTPUTS": tile.outputs, "num_warps": tile.warps, "num_stages": tile.stages}
    return arithmetic | sizes | {"ACTIVATION": matrix.activation, "GATED": matrix.gated, "maxnreg": MAX_REGISTERS}


def linear(
    x: Tensor,
    matrix: DeviceMatrix,
    added: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    exact: bool,
    invariant: bool,
) -> None:
    rows, dtype, order, inputs = len(x), operand_type(matrix, exact), matrix.order, matrix.inputs
    tile = SMALL if rows <= SMALL.rows else MEDIUM if rows <= MAX_SPLIT_ROWS or exact else LARGE
    if tile is LARGE and capability(x) < 90:  # there, a third stage's addresses would not fit in the registers
        tile = tile._replace(stages=2)
    if order is not None or (tile is not SMALL and dtype != torch.float32):
        # Once, and not again for every tile of outputs.
        staged = x.new_empty(rows, matrix.size_k, dtype=dtype)
        grid = tiles(rows, STRIP_ROWS), matrix.size_k // BLOCK_K
        launch(_stage, grid, x, order, staged, rows, inputs, matrix.size_k, STRIP_ROWS, BLOCK_K)
        x, order, inputs = staged, None, matrix.size_k

    ending = matrix.bias, added, residual, out, rows, matrix.outputs, matrix.pitch, matrix.width
    if not invariant and x.dtype == matrix.values.dtype != torch.float32:
        partials: Tensor | None = _library_matmul(x, matrix.values)[None]
    else:
        segment = _segment_size(matrix)
        parts = tiles(matrix.size_k, segment) if rows <= MAX_SPLIT_ROWS else 1
        partials = out.new_empty(parts, rows, matrix.pitch) if parts > 1 else None
        launch(
            _linear,
            (tiles(rows, tile.rows), tiles(matrix.outputs, tile.outputs), parts),
            *(x, matrix.values, matrix.scales, matrix.offsets, order, partials, *ending),
            *(inputs, matrix.size_k, segment),
            **settings_of(matrix, tile, exact),
        )
    if partials is not None:
        grid = tiles(rows, STRIP_ROWS), tiles(matrix.outputs, STRIP)
        launch(
            _add_partials, grid, partials, len(partials), *ending, matrix.activation, matrix.gated, STRIP_ROWS, STRIP
        )


def lookup(matrix: DeviceMatrix, scale: float, ids: Tensor, out: Tensor | None = None) -> Tensor:
    """`[ids, inputs]`: the matrix's rows times `scale`, in the first rows of `out` if that is given."""
    out = ids.new_empty(len(ids), matrix.inputs, dtype=torch.float32) if out is None else out
    grid = tiles(len(ids), STRIP_ROWS), matrix.size_k // BLOCK_K
    sizes = len(ids), matrix.pitch, matrix.inputs, matrix.size_k
    launch(_lookup, grid, *matrix.tensors, ids, out, float(scale), *sizes, matrix.coding, STRIP_ROWS)
    return out


def _segment_size(matrix: DeviceMatrix) -> int:
    """The length of each split of K. It depends on the matrix alone, and never on the batch."""
    wanted = tiles(WEIGHT_PROGRAMS[matrix.coding.bits], tiles(matrix.outputs, SMALL.outputs))
    segments = max(1, min(wanted, matrix.size_k // MIN_SEGMENT))
    return tiles(matrix.size_k, segments * BLOCK_K) * BLOCK_K


def _library_matmul(x: Tensor, weights: Tensor) -> Tensor:
    """`x @ weights.T` in cuBLAS, which gives float32 sums of 16-bit operands. The interpreter widens them."""
    return torch.mm(x, weights.T, out_dtype=torch.float32) if x.is_cuda else x.float() @ weights.float().T


@triton.jit(do_not_specialize=["row_count"])
def _stage(
    x: Value, order: Value, staged: Value, row_count: Value, inputs: Value, size_k: Value, ROWS: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    places, live = tl.program_id(1) * PLACES + tl.arange(0, PLACES), rows < row_count
    tile = read_inputs(x + rows * inputs, live, order, places, inputs, staged.dtype.element_ty)
    tl.store(staged + rows[:, None] * size_k + places[None, :], tile, live[:, None])


@triton.jit(do_not_specialize=["row_count"])
def _linear(
    x: Value, values: Value, scales: Value, offsets: Value, order: Value, partials: Value, bias: Value, added: Value,
    residual: Value, out: Value, row_count: Value, count: Value, pitch: Value, width: Value, inputs: Value,
    size_k: Value, segment: Value, CODING: tl.constexpr, TYPE: tl.constexpr, EXACT: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    rows, tile = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    outputs, live = tile.to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS), rows < row_count
    first = tl.program_id(2) * segment
    total = tl.full((OUTPUTS, ROWS), 0, tl.float32)
    for begin in range(first, size_k if partials is None else first + segment, segment):
        total += multiply(
            x + rows * inputs, live, values, scales, offsets, order, outputs, pitch, size_k, inputs,
            begin, tl.minimum(begin + segment, size_k), CODING, TYPE, EXACT, STEP,
        )  # fmt: skip
    if partials is None:
        finish(tl.trans(total), bias, added, residual, out, rows, live, tile, count, width, ACTIVATION, GATED)
    else:
        places = (tl.program_id(2) * row_count + rows)[None, :] * pitch + outputs[:, None]
        tl.store(partials + places, total, live[None, :] & (outputs < pitch)[:, None])


@triton.jit(do_not_specialize=["parts", "row_count"])
def _add_partials(
    partials: Value, parts: Value, bias: Value, added: Value, residual: Value, out: Value, row_count: Value,
    count: Value, pitch: Value, width: Value, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    rows, tile = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    outputs, live = tile * OUTPUTS + tl.arange(0, OUTPUTS), rows < row_count
    total = tl.full((ROWS, OUTPUTS), 0, tl.float32)
    for part in range(parts):
        places = (part * row_count + rows)[:, None] * pitch + outputs[None, :]
        total += tl.load(partials + places, live[:, None] & (outputs < pitch)[None, :], 0.0)
    finish(total, bias, added, residual, out, rows, live, tile, count, width, ACTIVATION, GATED)


@triton.jit(do_not_specialize=["row_count"])
def _lookup(
    values: Value, scales: Value, offsets: Value, order: Value, ids: Value, out: Value, scale: Value, row_count: Value,
    pitch: Value, inputs: Value, size_k: Value, CODING: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    rows, pair = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    outputs = tl.load(ids + rows, rows < row_count, 0).to(tl.int64)
    for half in tl.static_range(2):
        places = (2 * pair + half) * GROUP + tl.arange(0, GROUP)
        if CODING.bits == 0:
            weights = tl.load(values + outputs[:, None] * size_k + places[None, :]).to(tl.float32)
        else:
            weights = read_group(values, scales, offsets, outputs, pitch, pair, half, CODING)
        if order is not None:
            places = tl.load(order + places)
        real = (rows < row_count)[:, None] & ((places >= 0) & (places < inputs))[None, :]
        tl.store(out + rows[:, None] * inputs + places[None, :], weights * scale, real)
