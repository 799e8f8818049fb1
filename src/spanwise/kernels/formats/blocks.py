"""ggml's block types, as GGUF files store them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spanwise.kernels.dtypes import Array


class BlockType(NamedTuple):
    name: str
    weights: int
    bytes: int
    """Both are for one block."""


BLOCK_TYPES = {
    2: BlockType("Q4_0", 32, 18),
    3: BlockType("Q4_1", 32, 20),
    6: BlockType("Q5_0", 32, 22),
    7: BlockType("Q5_1", 32, 24),
    8: BlockType("Q8_0", 32, 34),
    10: BlockType("Q2_K", 256, 84),
    11: BlockType("Q3_K", 256, 110),
    12: BlockType("Q4_K", 256, 144),
    13: BlockType("Q5_K", 256, 176),
    14: BlockType("Q6_K", 256, 210),
    16: BlockType("IQ2_XXS", 256, 66),
    17: BlockType("IQ2_XS", 256, 74),
    18: BlockType("IQ3_XXS", 256, 98),
    20: BlockType("IQ4_NL", 32, 18),
    21: BlockType("IQ3_S", 256, 110),
    22: BlockType("IQ2_S", 256, 82),
    23: BlockType("IQ4_XS", 256, 136),
    39: BlockType("MXFP4", 32, 17),
}
"""By their ids in a file."""


@dataclass(frozen=True)
class BlockTensor:
    """`[outputs, inputs]` weights, each row a run of blocks. They are read only when they are needed."""

    type: BlockType
    read: Callable[[], Array]
    """uint8 `[outputs, bytes]`."""
    inputs: range | Array
    """The stored columns that are in use. A cut among columns may fall inside a block."""

    def floats(self) -> Array:
        import gguf  # slow to import, and the native kernels do without it

        values: Array = gguf.dequantize(self.read(), gguf.GGMLQuantizationType[self.type.name])
        return values if len(self.inputs) == values.shape[1] and isinstance(self.inputs, range) else values[:, self.inputs]

    def rows(self, index: slice | Array) -> "BlockTensor":
        return replace(self, read=lambda: self.read()[index])

    def columns(self, index: slice | Array) -> "BlockTensor":
        return replace(self, inputs=self.inputs[index] if isinstance(index, slice) else np.asarray(self.inputs)[index])
