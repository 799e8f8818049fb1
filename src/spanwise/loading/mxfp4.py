"""Reads the experts of a checkpoint that is quantised to MXFP4, as gpt-oss is."""

import functools

import numpy as np

from spanwise.core.errors import CheckpointError
from spanwise.kernels.dtypes import BYTE, Array
from spanwise.kernels.formats.blocks import MXFP4
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.loading.checkpoint import Checkpoint

BLOCKS_AT_ONCE = 1 << 13  # so that they stay in the CPU's caches
LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)
GGML_BLOCK = np.dtype([("scale", np.uint8), ("codes", "V16")])


class Mxfp4Checkpoint:
    """Shows each pair of `_blocks` and `_scales` as the stack `[experts, inputs, outputs]` that it stands for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._read_expert = functools.lru_cache(1)(_read_expert)  # a gate and its up projection are read in turn

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint or f"{name}_blocks" in self._checkpoint

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        if len(shape) != 3 or f"{name}_blocks" not in self._checkpoint:
            return self._checkpoint.find(name, shape)
        count, inputs, outputs = shape
        if inputs % MXFP4.weights:
            raise CheckpointError(
                f"config.json gives {name} {inputs} inputs, and MXFP4 needs a multiple of 32: correct it."
            )
        grid = count, outputs, inputs // MXFP4.weights
        codes = self._checkpoint.find(f"{name}_blocks", (*grid, 16), [BYTE])
        scales = self._checkpoint.find(f"{name}_scales", grid, [BYTE])

        def expert(index: int) -> LazyTensor:
            read = functools.partial(self._read_expert, codes, scales, index)
            return LazyTensor.of_transpose(LazyTensor.of_blocks(MXFP4, (outputs, inputs), read))

        return LazyTensor.of_stack(shape, expert)


def _read_expert(codes: LazyTensor, scales: LazyTensor, index: int) -> Array:
    """uint8 `[outputs, bytes]`: one matrix as ggml's blocks."""
    own = scales.read()[index]
    halves, blocks = codes.read()[index].view(np.uint64).reshape(-1, 2), np.empty(own.size, GGML_BLOCK)
    blocks["scale"] = own.ravel()
    for start in range(0, own.size, BLOCKS_AT_ONCE):
        blocks["codes"][start : start + BLOCKS_AT_ONCE] = _reordered(halves[start : start + BLOCKS_AT_ONCE])
    return blocks.view(np.uint8).reshape(len(own), -1)


def _reordered(halves: Array) -> Array:
    """From uint64 `[blocks, 2]`, whose bytes hold adjacent weights, to blocks whose bytes hold weights 16 apart."""
    first, second, four = halves[:, 0], halves[:, 1], np.uint64(4)
    even = (first & LOW_NIBBLES) | (second & LOW_NIBBLES) << four
    odd = (first >> four & LOW_NIBBLES) | (second & ~LOW_NIBBLES)
    pairs: Array = even.view(np.uint8) | odd.view(np.uint8).astype(np.uint16) << 8
    return pairs.view("V16")
