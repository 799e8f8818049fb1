"""The grouped matmul of experts and LoRA slots. The host never reads rows' choices, so a CUDA graph can hold it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

from spanwise.kernels.torch_backend import to_device
from spanwise.kernels.triton import packing
from spanwise.kernels.triton.launching import await_inputs, launch, tiles
from spanwise.kernels.triton.linear import MEDIUM, SMALL, settings_of
from spanwise.kernels.triton.packing import DeviceMatrix
from spanwise.kernels.triton.tiles import BLOCK_K, OUTPUT_UNIT, finish, multiply

ALIGNMENT = tl.constexpr(16)
"""Elements. Every allocation starts at such a multiple, and a table counts in them so that the compiler knows."""
FIELDS = tl.constexpr(9)
SCANNED_AT_ONCE = 1024


class Table(NamedTuple):
    """A table on the device of the matrices that one variant of the kernel can read. It keeps none of them alive."""

    entries: Tensor
    """int64 `[matrices, FIELDS]`: each one's index, three sizes, and its tensors' offsets from the first one's."""
    first: int
    max_outputs: int
    input_unit: int


def tables_of(matrices: Sequence[DeviceMatrix], device: torch.device) -> list[Table]:
    kinds = defaultdict(list)
    for number, matrix in enumerate(matrices):
        kinds[matrix.kind].append((number, matrix))
    return [_table(alike, device) for alike in kinds.values()]


def most_rows_in_small_tiles(experts: int, top_k: int) -> int:
    """The most rows for which an expert's even share of them fits in one `SMALL` tile."""
    return SMALL.rows * experts // top_k


def grouped_matmul(
    x: Tensor,
    matrices: Sequence[DeviceMatrix],
    tables: list[Table],
    choices: Tensor,
    width: int,
    split: bool,
    exact: bool,
) -> Tensor:
    rows, top_k = len(x), choices.numel() // len(x)
    out = x.new_zeros(rows, top_k * width)
    members, counts = choices.new_empty(len(matrices), rows), choices.new_empty(len(matrices))
    launch(_find_members, (len(matrices),), choices, members, counts, rows, top_k, SCANNED_AT_ONCE)
    tile = SMALL if rows <= most_rows_in_small_tiles(len(matrices), top_k) else MEDIUM
    for table in tables:
        first = matrices[table.first]
        launch(
            _grouped_matmul,
            (tiles(rows, tile.rows), tiles(table.max_outputs, tile.outputs), len(table.entries)),
            *(x, *first.tensors, first.bias, out, table.entries, members, counts, rows, width),
            *((x.shape[1] // top_k, 1) if split else (x.shape[1], top_k)),
            INPUT_UNIT=table.input_unit,
            **settings_of(first, tile, exact),
        )
    return out


def _table(alike: list[tuple[int, DeviceMatrix]], device: torch.device) -> Table:
    unit = 1 if any(matrix.inputs % ALIGNMENT.value for _, matrix in alike) else ALIGNMENT.value
    sizes = [(number, each.outputs, each.inputs // unit, each.size_k // packing.BLOCK_K) for number, each in alike]
    places = np.array([[_place(tensor) for tensor in (*each.tensors, each.bias)] for _, each in alike], np.int64)
    entries = np.concatenate([np.array(sizes, np.int64), places - places[0]], axis=1)
    return Table(to_device(entries, device), alike[0][0], max(each.outputs for _, each in alike), unit)


def _place(tensor: Tensor | None) -> int:
    return 0 if tensor is None else int(tensor.data_ptr() // (tensor.element_size() * ALIGNMENT.value))


@triton.jit(do_not_specialize=["choices", "row_count"])
def _find_members(
    choices: Value, members: Value, counts: Value, row_count: Value, top_k: Value, SCANNED: tl.constexpr
) -> None:
    """Lists the choices that fall on one matrix."""
    await_inputs()
    number, count = tl.program_id(0), 0
    for start in range(0, row_count * top_k, SCANNED):
        places = start + tl.arange(0, SCANNED)
        found = (tl.load(choices + places, places < row_count * top_k, -1) == number).to(tl.int32)
        tl.store(members + number * row_count + count + tl.cumsum(found, 0) - 1, places, found == 1)
        count += tl.sum(found)
    tl.store(counts + number, count)


@triton.jit
def _moved(pointer: Value, distance: Value) -> Value:
    return pointer + tl.load(distance) * ALIGNMENT


@triton.jit(do_not_specialize=["row_count"])
def _grouped_matmul(
    x: Value, values: Value, scales: Value, offsets: Value, order: Value, bias: Value, out: Value, entries: Value,
    members: Value, counts: Value, row_count: Value, width: Value, stride: Value, choices_an_input: Value,
    INPUT_UNIT: tl.constexpr, CODING: tl.constexpr, TYPE: tl.constexpr, EXACT: tl.constexpr, ACTIVATION: tl.constexpr,
    GATED: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    entry, first, tile = entries + tl.program_id(2) * FIELDS, tl.program_id(0) * ROWS, tl.program_id(1)
    number, count = tl.load(entry), tl.load(entry + 1).to(tl.int32)
    member_count = tl.load(counts + number)
    if (first >= member_count) | (tile * OUTPUTS >= count):
        return
    inputs, size_k = tl.load(entry + 2).to(tl.int32) * INPUT_UNIT, tl.load(entry + 3).to(tl.int32) * BLOCK_K
    values = _moved(values, entry + 4)
    if scales is not None:
        scales = _moved(scales, entry + 5)
    if offsets is not None:
        offsets = _moved(offsets, entry + 6)
    if order is not None:
        order = _moved(order, entry + 7)
    if bias is not None:
        bias = _moved(bias, entry + 8)
    live = first + tl.arange(0, ROWS) < member_count
    picked = tl.load(members + number * row_count + first + tl.arange(0, ROWS), live, 0).to(tl.int64)
    outputs = tile.to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    pitch = (count + OUTPUT_UNIT - 1) // OUTPUT_UNIT * OUTPUT_UNIT
    starts = x + picked // choices_an_input * stride
    total = multiply(
        starts, live, values, scales, offsets, order, outputs, pitch, size_k, inputs,
        0, size_k, CODING, TYPE, EXACT, STEP,
    )  # fmt: skip
    finish(tl.trans(total), bias, None, None, out, picked, live, tile, count, width, ACTIVATION, GATED)
