"""Packs a fused matrix for the native kernels. Parts that differ in format become segments, which run in turn."""

import itertools
from dataclasses import dataclass
from typing import Any

from spanwise.kernels.cpu.library import Library
from spanwise.kernels.cpu.panels import Panels
from spanwise.kernels.cpu.program import Words
from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight
from spanwise.kernels.interface import UP_ACTIVATIONS
from spanwise.kernels.memory import MatrixAllocator

MIN_STAGED_FEATURES = 512  # an AMX tile reads up to 15 lines past the last row


@dataclass(frozen=True)
class PackedMatrix:
    """A fused `[outputs, inputs]` matrix, as the native matmul reads it."""

    segments: list[Words]
    """Each is a `Matrix` of csrc/declarations.h."""
    in_features: int
    out_features: int
    """The width of its result, which in a gated matrix is half its rows."""
    rows: int
    """The number of weight rows, in all its parts."""
    staged_features: int
    """The scratch floats that the kernel needs for each row of input."""
    bytes: int
    first_final: int
    """The segments before this one compute a gate, and leave the residual to the others."""
    arrays: list[Array]
    """Its large arrays, which new values of the same format are written over."""


def pack(
    weights: list[LazyTensor] | QuantisedWeight,
    bias: Array | None,
    activation: str,
    gated: bool,
    library: Library,
    threads: int,
    memory: MatrixAllocator,
) -> PackedMatrix:
    runs = [weights] if isinstance(weights, QuantisedWeight) else _runs(weights, gated)
    rows = sum(map(_rows, runs))
    width, is_split = rows // 2 if gated else rows, gated and len(runs) > 1
    segments, first_row, first_final, staged, size = [], 0, 0, MIN_STAGED_FEATURES, 0
    for run in runs:
        panels = Panels(_rows(run), gated and not is_split, library, threads, memory)
        fields: dict[str, Any] = panels.pack(run)
        if bias is not None:
            fields["bias"] = panels.copy([bias[first_row : first_row + _rows(run), None]])
        is_up = first_row >= width
        fields |= {"first_row": first_row, "first_output": first_row % width, "times_output": is_up}
        fields["activation"] = UP_ACTIVATIONS.get(activation, "identity") if is_up else activation
        segments.append(library.schema.struct("Matrix", **fields))
        first_row, first_final = first_row + _rows(run), first_final + (is_split and not is_up)
        staged, size = max(staged, panels.staged_features), size + panels.bytes
    return PackedMatrix(segments, fields["in_features"], width, rows, staged, size, first_final, memory.arrays)


def overwrite(old: PackedMatrix, new: PackedMatrix) -> bool:
    """Gives `old` the values of `new`, which was packed over its large arrays. False if an address must change."""
    if len(old.segments) != len(new.segments) or list(map(id, old.arrays)) != list(map(id, new.arrays)):
        return False
    small: list[tuple[Any, Any]] = []
    for kept, made in zip(old.segments, new.segments, strict=True):
        differing = [at for at, word in enumerate(made.words) if word != kept.words[at]]
        if not all(at in kept.targets and at in made.targets for at in differing):
            return False
        small += [(kept.targets[at], made.targets[at]) for at in differing]
    if any(len(kept) < len(made) for kept, made in small):
        return False
    for kept, made in small:
        kept[: len(made)] = made
    return True


def _rows(weights: list[LazyTensor] | QuantisedWeight) -> int:
    return len(weights.values) if isinstance(weights, QuantisedWeight) else sum(part.shape[0] for part in weights)


def _runs(parts: list[LazyTensor], gated: bool) -> list[list[LazyTensor] | QuantisedWeight]:
    """Groups adjacent parts that share a format. If there are several groups, none has both gate and up."""

    def kind(part: LazyTensor) -> object:
        stored = (part.blocks and part.blocks.type) or (part.fp8 and part.fp8.group_size)
        return part.rounding or stored, part.dtype.descr

    if all(kind(part) == kind(parts[0]) for part in parts):
        return [parts]
    halves = (parts[: len(parts) // 2], parts[len(parts) // 2 :]) if gated else (parts,)
    return [list(run) for half in halves for _, run in itertools.groupby(half, kind)]
