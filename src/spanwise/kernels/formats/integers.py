"""The int8 and int4 formats: weights that are rounded while they load, and those that were saved quantised."""

from typing import Any

import numpy as np

from spanwise.core.errors import CheckpointError
from spanwise.kernels.formats.format import FloatFormat, Format
from spanwise.kernels.formats.lazy_tensor import GROUP, IntegerTensor, LazyTensor, QuantisedWeight
from spanwise.kernels.interface import Kernels


class RoundedFormat(Format):
    """Floating-point weights, rounded to integers with a float16 scale for each group."""

    def __init__(self, bits: int) -> None:
        self.name, self._bits = f"int{bits}", bits

    def size(self, count: int) -> int:
        return int(count * (self._bits / 8 + 2 / GROUP))

    def encode(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> QuantisedWeight:
        """Reads one part at a time, so the whole is never held in floating point."""
        rounded = []
        for part in parts:
            rounded.append(kernels.quantise(part.read(), self._bits))
            if not np.isfinite(rounded[-1][1]).all():
                name = part.origin.name if part.origin else "A matrix"
                raise CheckpointError(f"{name} holds NaN or huge values, and cannot be quantised: check the file.")
        values, scales = rounded[0] if len(parts) == 1 else map(np.concatenate, zip(*rounded, strict=True))
        return QuantisedWeight(values, scales, None, None, parts[0].shape[1], self._bits)


class PrequantisedFormat(Format):
    """A checkpoint's own integers, unchanged. Each group has a scale, and may have a zero point."""

    def __init__(self, bits: int) -> None:
        self.name, self._bits = f"int{bits}", bits

    def size(self, count: int) -> int:
        return int(count * (self._bits / 8 + 4 / GROUP))

    def encode(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> QuantisedWeight:
        return regroup([part.integers() for part in parts if part.integers])


def format_for(parts: list[LazyTensor], bits: int | None) -> Format:
    """The format that keeps these parts as they were saved, or that rounds floats to `bits`."""
    if all(part.integers for part in parts):
        return PrequantisedFormat(max(part.bits or 8 for part in parts))
    return RoundedFormat(bits) if bits else FloatFormat(parts)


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
