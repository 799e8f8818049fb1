"""Weights that were saved as integers, as GPTQ, AWQ and compressed-tensors do."""

from typing import Any

import numpy as np

from spanwise.kernels.formats.format import Format, size_of
from spanwise.kernels.formats.integer_layout import GROUP, IntegerLayout
from spanwise.kernels.formats.lazy_tensor import IntegerTensor, LazyTensor, QuantisedWeight
from spanwise.kernels.interface import Kernels


class PrequantisedFormat(Format):
    """A checkpoint's own integers, unchanged. Each group has a scale, and may have a zero point."""

    def __init__(self, parts: list[LazyTensor]) -> None:
        self.arithmetic = f"int{max(part.bits or 8 for part in parts)}"
        self.size = size_of(parts, IntegerLayout(self.arithmetic, offset="zero_point").bits_per_weight)

    def encode(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> QuantisedWeight:
        return regroup([part.integers() for part in parts if part.integers])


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
