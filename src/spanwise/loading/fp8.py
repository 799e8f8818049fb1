"""Reads the matrices of a checkpoint that is quantised to FP8."""

import functools
import math

import numpy as np

from spanwise.core.errors import CheckpointError
from spanwise.kernels.dtypes import BYTE, FLOAT_TYPES, Array
from spanwise.kernels.formats.fp8 import Fp8Tensor
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.layers.weights import Source
from spanwise.loading.checkpoint import Checkpoint
from spanwise.loading.safetensors_file import E8M0
from spanwise.utils.narrow_floats import FP8_E4M3, to_float32

Block = tuple[int, int]

SCALE_SUFFIXES = ("_scale_inv", "_scale")  # both multiply, whatever the first's name says
SCALE_TYPES = (*FLOAT_TYPES.values(), E8M0, BYTE)


class Fp8Checkpoint:
    """Joins each e4m3 matrix, or stack of them, with its scales. `rest` has the tensors that were not converted."""

    def __init__(self, checkpoint: Checkpoint, blocks: list[Block], rest: Source) -> None:
        """`blocks` are the shapes that the config says share a scale."""
        self._checkpoint, self._blocks, self._rest = checkpoint, blocks, rest

    def __contains__(self, name: str) -> bool:
        return name in self._rest

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        checkpoint = self._checkpoint
        if len(shape) not in (2, 3) or name not in checkpoint or checkpoint.dtype_of(name) != FP8_E4M3:
            return self._rest.find(name, shape)
        values, (*count, outputs, inputs) = checkpoint.find(name, shape, [FP8_E4M3]), shape
        scale_name = next((own for end in SCALE_SUFFIXES if (own := name + end) in checkpoint), name + "_scale_inv")
        scales = checkpoint.find(scale_name, checkpoint.shape_of(scale_name), SCALE_TYPES)
        block = self._block(scale_name, scales.shape, shape)
        grid = _grid((outputs, inputs), block)

        def matrix(values: LazyTensor, scales: LazyTensor) -> LazyTensor:
            read_scales = functools.partial(_read_scales, scales, grid)
            return LazyTensor.of_fp8(Fp8Tensor(values.read, read_scales, block, range(outputs), range(inputs)))

        if not count:
            return matrix(values, scales)
        return LazyTensor.of_stack(shape, lambda index: matrix(values.expert(index), scales.expert(index)))

    def _block(self, name: str, found: tuple[int, ...], shape: tuple[int, ...]) -> Block:
        """The block of weights that share a scale: one that the config gives, the whole matrix, or one output's row."""
        stack, (outputs, inputs) = shape[:-2], shape[-2:]
        options = [*self._blocks, (outputs, inputs), (1, inputs)]
        if stack and outputs % 2 == 0:  # a gate and an up projection may have one each
            options.append((outputs // 2, inputs))
        for block in options:
            if _trimmed(found) == _trimmed(stack + _grid((outputs, inputs), block)):
                return block
        raise CheckpointError(
            f"{name} has the shape {list(found)}, which fits neither the blocks that config.json gives, nor a scale "
            f"for the whole or for each output of a weight of {list(shape)}: check that they belong together."
        )


def _grid(shape: Block, block: Block) -> Block:
    return math.ceil(shape[0] / block[0]), math.ceil(shape[1] / block[1])


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape without its trailing ones, which writers may drop."""
    return _trimmed(shape[:-1]) if shape[-1:] == (1,) else shape


def _read_scales(scales: LazyTensor, grid: Block) -> Array:
    """The scales as float32 `grid`. An E8M0 byte stands for a power of two or, if it is 255, for NaN."""
    stored = np.asarray(scales.read()).reshape(grid)
    if scales.dtype not in (E8M0, BYTE):
        return to_float32(stored)
    exponents = stored.view(np.uint8).astype(np.int32) - 127
    return np.where(exponents == 128, np.nan, np.ldexp(1.0, exponents)).astype(np.float32)
