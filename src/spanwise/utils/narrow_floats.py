"""Converts between float32 and the float types that NumPy lacks: bfloat16 and the two kinds of fp8.

An array of such a type holds the raw bits, under a structured dtype whose one field names the type. `ml_dtypes` is not
used, because importing it holds the GIL for most of a second, which would delay start-up or stall every stream.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
FP8_E4M3 = np.dtype([("fp8_e4m3", np.uint8)])
FP8_E5M2 = np.dtype([("fp8_e5m2", np.uint8)])
MANTISSA_BITS = {BFLOAT16: 7, FP8_E4M3: 3, FP8_E5M2: 2}
VALUES_PER_LOOKUP = 1 << 18  # a table lookup takes eight bytes of scratch memory for each value


def to_float32(array: NDArray[Any]) -> NDArray[np.float32]:
    """A contiguous float32 copy of an array of any float type."""
    if array.dtype not in MANTISSA_BITS:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.array(array, np.float32, order="C")
    table, bits = _decoding_table(array.dtype), array.view(array.dtype[0]).reshape(-1)
    values = np.empty(array.size, np.float32)
    for start in range(0, array.size, VALUES_PER_LOOKUP):
        values[start : start + VALUES_PER_LOOKUP] = table[bits[start : start + VALUES_PER_LOOKUP]]
    return values.reshape(array.shape)


def from_float32(values: NDArray[np.float32], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Rounds finite values to the nearest of any float type, with ties to even.

    A value that is out of range becomes infinite, or saturates in fp8_e4m3, which has no infinity.
    """
    if dtype not in MANTISSA_BITS:
        with np.errstate(over="ignore"):
            return values.astype(dtype)
    bits = np.searchsorted(_rounding_thresholds(dtype), np.abs(values))
    bits += np.signbit(values) * _sign_bit(dtype)
    rounded: NDArray[Any] = bits.astype(dtype[0]).view(dtype)
    return rounded


def to_bfloat16(array: NDArray[Any]) -> NDArray[Any]:
    """A matrix of any float type, rounded as `from_float32` does but fast enough for a model's weights. NaN stays."""
    if array.dtype == BFLOAT16:
        return array
    rounded, rows = np.empty(array.shape, np.uint16), max(1, VALUES_PER_LOOKUP // array.shape[1])
    for start in range(0, len(array), rows):
        bits = (values := to_float32(array[start : start + rows])).view(np.uint32)
        rounded[start : start + rows] = np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return rounded.view(BFLOAT16)


def _sign_bit(dtype: np.dtype[Any]) -> int:
    return 1 << (8 * dtype.itemsize - 1)


def _magnitudes(dtype: np.dtype[Any]) -> NDArray[np.float64]:
    """The value of each non-negative bit pattern, in order, up to the first pattern that is not a finite number.

    That last pattern gets the value that it would have if the exponent's range went on.
    """
    mantissas, sign_bit = 1 << MANTISSA_BITS[dtype], _sign_bit(dtype)
    first_special = sign_bit - (1 if dtype == FP8_E4M3 else mantissas)
    exponent, mantissa = np.divmod(np.arange(first_special + 1), mantissas)
    bias = sign_bit // mantissas // 2 - 1
    magnitudes: NDArray[np.float64] = np.ldexp((exponent > 0) + mantissa / mantissas, np.maximum(exponent, 1) - bias)
    return magnitudes


@functools.cache
def _decoding_table(dtype: np.dtype[Any]) -> NDArray[np.float32]:
    """The value of every bit pattern."""
    finite, positive = _magnitudes(dtype)[:-1], np.full(_sign_bit(dtype), np.nan, np.float32)
    positive[: len(finite)] = finite
    if dtype != FP8_E4M3:
        positive[len(finite)] = np.inf
    return np.concatenate([positive, -positive])


@functools.cache
def _rounding_thresholds(dtype: np.dtype[Any]) -> NDArray[np.float64]:
    """Entry i is the largest magnitude that rounds to the bit pattern i."""
    magnitudes = _magnitudes(dtype)[: -1 if dtype == FP8_E4M3 else None]
    thresholds = (magnitudes[:-1] + magnitudes[1:]) / 2
    thresholds[1::2] = np.nextafter(thresholds[1::2], 0)  # a tie rounds up from an odd pattern
    return thresholds
