"""Chooses each matrix's format."""

from typing import Any

from spanwise.kernels.formats.blocks import MXFP4
from spanwise.kernels.formats.format import FloatFormat, Format, NativeFormat
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.kernels.formats.portable_blocks import PortableBlocksFormat
from spanwise.kernels.formats.prequantised import FloatCodesFormat, PrequantisedFormat
from spanwise.kernels.formats.rounding import InputHints, PortableRoundedFormat, RotatedFormat, RoundedFormat
from spanwise.kernels.interface import Kernels


def format_for(parts: list[LazyTensor], bits: int | None, kernels: Kernels[Any], hints: InputHints) -> Format:
    """The format that keeps these parts as they were saved, or that rounds floats to at least `bits`."""
    if all(part.integers for part in parts):
        return PrequantisedFormat(parts)
    if not kernels.has_native_formats:
        is_mxfp4 = all(part.blocks and part.blocks.type == MXFP4 for part in parts)
        if is_mxfp4 or (not bits and all(part.fp8 for part in parts)):
            return FloatCodesFormat(parts)
        if PortableBlocksFormat.holds(parts):
            return PortableBlocksFormat(parts)
        return PortableRoundedFormat(parts, 4 if bits < 6 else 8) if bits else FloatFormat(parts)
    if not bits or any(part.blocks for part in parts):
        return NativeFormat([part.narrowed() if kernels.all_bfloat16 else part for part in parts])
    return RotatedFormat(parts, bits, hints) if bits < 6 else RoundedFormat(parts, bits)
