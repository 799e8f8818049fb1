"""Weights that were saved as integers, as GPTQ, AWQ and compressed-tensors do, or as floats of 8 or 4 bits."""

from typing import Any, cast

import numpy as np

from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.blocks import MXFP4, BlockTensor
from spanwise.kernels.formats.format import Format, size_of
from spanwise.kernels.formats.integer_layout import GROUP, IntegerLayout
from spanwise.kernels.formats.lazy_tensor import IntegerTensor, LazyTensor, QuantisedWeight
from spanwise.kernels.formats.places import as_index
from spanwise.kernels.interface import Kernels
from spanwise.utils.narrow_floats import FP8_E4M3, to_float32


class PrequantisedFormat(Format):
    """A checkpoint's own integers, unchanged. Each group has a scale, and may have a zero point."""

    def __init__(self, parts: list[LazyTensor]) -> None:
        self.arithmetic = f"int{max(part.bits or 8 for part in parts)}"
        self.size = size_of(parts, IntegerLayout(self.arithmetic, offset="zero_point").bits_per_weight)

    def encode(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> QuantisedWeight:
        return regroup([part.integers() for part in parts if part.integers])


class FloatCodesFormat(Format):
    """FP8 or MXFP4 weights, unchanged, for the back ends that are written in PyTorch."""

    arithmetic = "bfloat16"

    def __init__(self, parts: list[LazyTensor]) -> None:
        self.size = size_of(parts, IntegerLayout("int8" if parts[0].fp8 else "int4", "float32").bits_per_weight)

    def encode(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> QuantisedWeight:
        return regroup([_codes_of(part) for part in parts])._replace(is_float=True)


def float_codes(bits: int) -> Array:
    """What each code stands for: e4m3, or twice e2m1, as in ggml's MXFP4."""
    return to_float32(np.arange(256, dtype=np.uint8).view(FP8_E4M3) if bits == 8 else np.array(MXFP4.layout.table))


def _codes_of(part: LazyTensor) -> IntegerTensor:
    """An FP8 or MXFP4 part's raw codes as integers. Its zero points are the default, so `regroup` drops them."""
    if part.fp8:
        scales = part.fp8.scales()
        return IntegerTensor(part.fp8.values(), scales, np.full_like(scales, 128), part.fp8.groups(), 8)
    saved = cast(BlockTensor, part.blocks)
    blocks = saved.read().reshape(part.shape[0], -1, MXFP4.bytes)
    codes = np.concatenate([blocks[:, :, 1:] & 15, blocks[:, :, 1:] >> 4], axis=2).reshape(len(blocks), -1)
    scales = np.ldexp(np.float32(1), blocks[:, :, 0].astype(np.int32) - 128)
    whole = IntegerTensor(codes, scales, np.full_like(scales, 8), np.arange(codes.shape[1]) // MXFP4.weights, 4)
    return whole.columns(as_index(saved.inputs))


def regroup(parts: list[IntegerTensor]) -> QuantisedWeight:
    """Reorders and pads the inputs until each of the kernels' groups lies within one saved group of every part."""
    inputs, bits = len(parts[0].groups), max(part.bits for part in parts)
    groups = np.unique(np.stack([part.groups for part in parts]), axis=1, return_inverse=True)[1].ravel()
    members = np.split(groups.argsort(kind="stable"), np.bincount(groups).cumsum()[:-1])
    order = np.concatenate([np.pad(own, (0, -len(own) % GROUP), constant_values=-1) for own in members])
    in_order = np.array_equal(order[:inputs], np.arange(inputs))
    values = np.concatenate([part.values for part in parts])
    values = np.pad(values, [(0, 0), (0, -inputs % GROUP)]) if in_order else values[:, order]  # padding meets zeros
    scales = np.concatenate([part.scales[:, part.groups[order[::GROUP]]] for part in parts])
    zeros = np.concatenate([part.zeros[:, part.groups[order[::GROUP]]] for part in parts])
    with np.errstate(over="ignore"):
        narrow = scales.astype(np.float16)
    return QuantisedWeight(
        values.reshape(len(values), -1, GROUP),
        narrow if np.array_equal(narrow, scales) else scales,
        None if (zeros == 2 ** (bits - 1)).all() else zeros.astype(np.float16),
        None if in_order else order.astype(np.int32),
        inputs,
        bits,
    )
