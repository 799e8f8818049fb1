"""Weights that were saved as FP8: an e4m3 byte for each, times a scale for each block of the matrix."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.integer_layout import GROUP
from spanwise.kernels.formats.places import Index, Places, as_array, as_index, cut
from spanwise.utils.narrow_floats import FP8_E4M3, to_float32

GROUP_SIZES = (4 * GROUP, 2 * GROUP, GROUP)
"""The numbers of inputs that may share a scale in the native kernels: see csrc/fp8.h."""


@dataclass(frozen=True)
class Fp8Tensor:
    """`[outputs, inputs]` weights, which are read only when they are needed. Blocks at the edges may be partial."""

    read_values: Callable[[], Array]
    """The stored matrix, as e4m3."""
    read_scales: Callable[[], Array]
    """float32, with one for each of its blocks."""
    block: tuple[int, int]
    outputs: Places
    inputs: Places
    """The stored rows and columns that are in use. A cut may fall inside a block."""

    def values(self) -> Array:
        """uint8 `[outputs, inputs]`."""
        values: Array = self.read_values().view(np.uint8)[as_index(self.outputs)][:, as_index(self.inputs)]
        return values

    def scales(self) -> Array:
        """float32 `[outputs, blocks of inputs]`."""
        scales: Array = self.read_scales()[as_array(self.outputs) // self.block[0]]
        return scales

    def groups(self) -> Array:
        """Each input's column in `scales`."""
        return as_array(self.inputs) // self.block[1]

    @functools.cached_property
    def group_size(self) -> int | None:
        """The largest of `GROUP_SIZES` for which no group of inputs spans two blocks, if there is one."""
        starts = np.flatnonzero(np.diff(self.groups())) + 1
        return next((size for size in GROUP_SIZES if not (starts % size).any()), None)

    def floats(self) -> Array:
        weights = to_float32(self.values().view(FP8_E4M3))
        weights *= self.scales().take(self.groups(), axis=1)
        return weights

    def rows(self, index: Index) -> "Fp8Tensor":
        return replace(self, outputs=cut(self.outputs, index))

    def columns(self, index: Index) -> "Fp8Tensor":
        return replace(self, inputs=cut(self.inputs, index))

    def transposed(self) -> "Fp8Tensor":
        values, scales = self.read_values, self.read_scales
        return Fp8Tensor(lambda: values().T, lambda: scales().T, self.block[::-1], self.inputs, self.outputs)
