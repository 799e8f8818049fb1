"""Reads ggml's blocks in NumPy, as integers and scales. csrc/blocks.cpp does the same for the native kernels."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.blocks import BlockType


class Unpacked(NamedTuple):
    """Each block's weights are `levels * scales - minimums`. Adjacent levels share the last two, in equal runs."""

    levels: Array
    """int8 `[blocks, weights]`, or uint8 below 128."""
    scales: Array
    minimums: Array | None = None
    """Both are float32 `[blocks, runs]`."""


def unpack(kind: BlockType, blocks: Array) -> Unpacked:
    """Splits uint8 `[blocks, bytes]` into integer levels, scales and minimums."""
    if kind.name.startswith(("IQ2", "IQ3")):
        return _gridded(kind, blocks)
    return _READERS.get(kind.name, _legacy)(kind, blocks)


def level_range(kind: BlockType) -> tuple[int, int]:
    """The least and the greatest level of a type."""
    layout = kind.layout
    if layout.table:
        return min(layout.table), max(layout.table)
    least = 0 if layout.offset == "minimum" else -(1 << layout.bits - 1)
    return least, least + (1 << layout.bits) - 1


def _half(blocks: Array, at: int) -> Array:
    """float32 `[blocks, 1]`: the float16 at byte `at` of each block."""
    return np.ascontiguousarray(blocks[:, at : at + 2]).view(np.float16).astype(np.float32)


def _fields(data: Array, bits: int, run: int) -> Array:
    """Splits bytes into fields of `bits`. Each `run` of bytes gives all its lowest fields first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1
    return fields.reshape(len(data), -1)


def _signed(codes: Array, zero: int) -> Array:
    return codes.view(np.int8) - np.int8(zero)


def _legacy(kind: BlockType, blocks: Array) -> Unpacked:
    """Q4_0, Q4_1, Q5_0 and Q5_1."""
    codes = _fields(blocks[:, -16:], 4, 16)
    if kind.layout.bits == 5:
        codes |= _fields(blocks[:, -20:-16], 1, 1) << 4
    if kind.layout.offset == "minimum":
        return Unpacked(codes, _half(blocks, 0), -_half(blocks, 2))
    return Unpacked(_signed(codes, 1 << kind.layout.bits - 1), _half(blocks, 0))


def _q8_0(kind: BlockType, blocks: Array) -> Unpacked:
    return Unpacked(blocks[:, 2:].view(np.int8), _half(blocks, 0))


def _q2_k(kind: BlockType, blocks: Array) -> Unpacked:
    scales, minimums = _half(blocks, 80) * (blocks[:, :16] & 15), _half(blocks, 82) * (blocks[:, :16] >> 4)
    return Unpacked(_fields(blocks[:, 16:80], 2, 32), scales, minimums)


def _q3_k(kind: BlockType, blocks: Array) -> Unpacked:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return Unpacked(_signed(codes, 4), _half(blocks, 108) * _signed(scales, 32))


def _q4_k_or_q5_k(kind: BlockType, blocks: Array) -> Unpacked:
    codes = _fields(blocks[:, -128:], 4, 32)
    if kind.layout.bits == 5:
        codes |= _fields(blocks[:, 16:48], 1, 32) << 4
    early, late = blocks[:, 4:12], _fields(blocks[:, 12:16], 4, 4)  # each has four scales, then four minimums
    both = np.concatenate([own.reshape(-1, 2, 4) for own in (early & 63, late | early >> 6 << 4)], axis=2)
    return Unpacked(codes, _half(blocks, 0) * both[:, 0], _half(blocks, 2) * both[:, 1])


def _q6_k(kind: BlockType, blocks: Array) -> Unpacked:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return Unpacked(_signed(codes, 32), _half(blocks, 208) * blocks[:, 192:208].view(np.int8))


def _tabled(kind: BlockType, blocks: Array) -> Unpacked:
    """IQ4_NL, IQ4_XS and MXFP4."""
    levels = np.array(kind.layout.table, np.int8)[_fields(blocks[:, -kind.weights // 2 :], 4, 16)]
    if kind.name == "MXFP4":
        return Unpacked(levels, np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128))
    if kind.name == "IQ4_NL":
        return Unpacked(levels, _half(blocks, 0))
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return Unpacked(levels, _half(blocks, 0) * _signed(scales, 32))


def _gridded(kind: BlockType, blocks: Array) -> Unpacked:
    """IQ2 and IQ3, whose points each stand for eight or four magnitudes, with a byte of signs for every eight."""
    data = np.ascontiguousarray(blocks[:, 2:])
    if kind.name.endswith("XXS"):  # a word holds four times seven signs, and then a scale
        if kind.name == "IQ2_XXS":
            points, words = data.reshape(-1, 8, 8)[:, :, :4], data.view(np.uint32)[:, 1::2]
        else:
            points, words = data[:, :64], data.view(np.uint32)[:, 16:]
        signs, scales = _with_parity(words[:, :, None] >> np.arange(0, 28, 7, dtype=np.uint32) & 127), words >> 28
    elif kind.name == "IQ2_XS":
        pairs = data.view(np.uint16)[:, :32]
        points, signs, scales = pairs & 511, _with_parity(pairs >> 9), _fields(data[:, 64:], 4, 1)
    elif kind.name == "IQ2_S":
        points = data[:, :32] | _fields(data[:, 64:72], 2, 1).astype(np.uint16) << 8
        signs, scales = data[:, 32:64], _fields(data[:, 72:], 4, 1)
    else:
        points = data[:, :64] | _fields(data[:, 64:72], 1, 1).astype(np.uint16) << 8
        signs, scales = data[:, 72:104], _fields(data[:, 104:], 4, 1)
    places = cast(Array, kind.grid())[points].reshape(len(data), -1) | _fields(signs.reshape(len(data), -1), 1, 1) << 3
    scales = _half(blocks, 0) * (2 * scales + 1).astype(np.float32) * np.float32(kind.layout.scale_unit)
    return Unpacked(np.array(kind.layout.table, np.int8)[places], scales)


def _with_parity(seven: Array) -> Array:
    """Eight signs are stored as seven, and have an even number set."""
    return np.array([bits | bits.bit_count() % 2 << 7 for bits in range(128)], np.uint8)[seven]


_READERS: dict[str, Callable[[BlockType, Array], Unpacked]] = {
    **{"Q8_0": _q8_0, "Q2_K": _q2_k, "Q3_K": _q3_k, "Q4_K": _q4_k_or_q5_k, "Q5_K": _q4_k_or_q5_k, "Q6_K": _q6_k},
    **dict.fromkeys(("IQ4_NL", "IQ4_XS", "MXFP4"), _tabled),
}
