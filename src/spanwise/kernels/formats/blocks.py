"""ggml's block types, as GGUF files store them, and the layouts that hold their values unchanged."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.integer_layout import IntegerLayout
from spanwise.kernels.formats.places import Index, Places, as_array, as_index, cut


class BlockType(NamedTuple):
    """One of ggml's quantisation types, such as Q4_K."""

    name: str
    weights: int
    bytes: int
    """The weights in one block, and its size."""
    layout: IntegerLayout

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.bytes / self.weights

    def grid(self) -> Array | None:
        """For IQ2 and IQ3, uint8 `[points, magnitudes]`: the points that their blocks index, as places in the table."""
        if not self.name.startswith(("IQ2", "IQ3")):
            return None
        import gguf  # slow to import, and the other types do without it

        (kind := getattr(gguf.quants, self.name)).init_grid()
        return np.asarray(np.searchsorted(self.layout.table[:8], kind.grid[0, 0]), np.uint8)


def _sign_magnitude(*magnitudes: int) -> tuple[int, ...]:
    """A table whose codes are a sign bit over three bits of magnitude."""
    padded = (*magnitudes, *magnitudes[-1:] * (8 - len(magnitudes)))
    return (*padded, *(-magnitude for magnitude in padded))


_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ2 = _sign_magnitude(8, 25, 43)

BLOCK_TYPES = {
    2: BlockType("Q4_0", 32, 18, IntegerLayout("int4")),
    3: BlockType("Q4_1", 32, 20, IntegerLayout("int4", offset="minimum")),
    6: BlockType("Q5_0", 32, 22, IntegerLayout("int5")),
    7: BlockType("Q5_1", 32, 24, IntegerLayout("int5", offset="minimum")),
    8: BlockType("Q8_0", 32, 34, IntegerLayout("int8")),
    10: BlockType("Q2_K", 256, 84, IntegerLayout("table4_by16", "int8", "minimum", tuple(range(16)))),
    11: BlockType("Q3_K", 256, 110, IntegerLayout("table4_by16", "int8", table=tuple(range(-4, 12)))),
    12: BlockType("Q4_K", 256, 144, IntegerLayout("int4", "int8", "minimum")),
    13: BlockType("Q5_K", 256, 176, IntegerLayout("int5", "int8", "minimum")),
    14: BlockType("Q6_K", 256, 210, IntegerLayout("int6", "int8")),
    16: BlockType("IQ2_XXS", 256, 66, IntegerLayout("table4", "int8", table=_IQ2, scale_unit=1 / 8)),
    17: BlockType("IQ2_XS", 256, 74, IntegerLayout("table4_by16", "int8", table=_IQ2, scale_unit=1 / 8)),
    18: BlockType(
        "IQ3_XXS",
        256,
        98,
        IntegerLayout("table4", "int8", table=_sign_magnitude(*range(4, 60, 8), 62), scale_unit=1 / 4),
    ),
    20: BlockType("IQ4_NL", 32, 18, IntegerLayout("table4", table=_IQ4)),
    21: BlockType("IQ3_S", 256, 110, IntegerLayout("table4", "int8", table=_sign_magnitude(*range(1, 16, 2)))),
    22: BlockType("IQ2_S", 256, 82, IntegerLayout("table4_by16", "int8", table=_IQ2, scale_unit=1 / 8)),
    23: BlockType("IQ4_XS", 256, 136, IntegerLayout("table4", "int8", table=_IQ4)),
    39: BlockType("MXFP4", 32, 17, IntegerLayout("table4", "bfloat16", table=_sign_magnitude(0, 1, 2, 3, 4, 6, 8, 12))),
}
"""By their type ids in a GGUF file."""
MXFP4 = BLOCK_TYPES[39]


@dataclass(frozen=True)
class BlockTensor:
    """`[outputs, inputs]` weights, each row a run of blocks. They are read only when they are needed."""

    type: BlockType
    read: Callable[[], Array]
    """uint8 `[outputs, bytes]`."""
    inputs: Places
    """The stored columns that are in use. A cut among columns may fall inside a block."""

    def in_use(self) -> tuple[Array, Array | None]:
        """The blocks that hold the columns in use, and their order as `runs_in_use` gives it."""
        (used, order), size = self.runs_in_use(self.type.weights), self.type.bytes
        return self.read()[:, used.start * size : used.stop * size], order

    def runs_in_use(self, weights: int) -> tuple[slice, Array | None]:
        """With a row cut into runs of `weights`: the runs that hold the columns in use, and those columns' order.

        The order is int32: the input at each place in those runs, or -1. It is None if they lie in order from 0.
        """
        inputs = as_array(self.inputs)
        first, end = int(inputs.min()) // weights, int(inputs.max()) // weights + 1
        places, order = inputs - first * weights, None
        if not np.array_equal(places, np.arange(len(inputs))):
            order = np.full((end - first) * weights, -1, np.int32)
            order[places] = np.arange(len(inputs))
        return slice(first, end), order

    def floats(self) -> Array:
        import gguf

        values: Array = gguf.dequantize(self.read(), gguf.GGMLQuantizationType[self.type.name])
        return values[:, as_index(self.inputs)]

    def rows(self, index: Index) -> "BlockTensor":
        return replace(self, read=lambda: self.read()[index])

    def columns(self, index: Index) -> "BlockTensor":
        return replace(self, inputs=cut(self.inputs, index))
