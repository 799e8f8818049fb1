"""ggml's blocks with their values unchanged, for the back ends that are written in PyTorch."""

from typing import Any, cast

import numpy as np

from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.blocks import BlockTensor
from spanwise.kernels.formats.format import Format, size_of, widenings_of
from spanwise.kernels.formats.integer_layout import CODES, GROUP
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight
from spanwise.kernels.formats.places import as_array
from spanwise.kernels.formats.unpacking import level_range, unpack
from spanwise.kernels.interface import Kernels


class PortableBlocksFormat(Format):
    """Codes of 4 or 8 bits, with a scale and perhaps a minimum per 16 or 32: the smallest that holds every part."""

    def __init__(self, parts: list[LazyTensor]) -> None:
        kinds = [cast(BlockTensor, part.blocks).type for part in parts]
        least, most = (pick(level for kind in kinds for level in level_range(kind)) for pick in (min, max))
        self._zero_point, self._bits = -least, 4 if most - least < 16 else 8
        self._runs = max(CODES[kind.layout.dtype][1] for kind in kinds)
        self._has_minimums = any(kind.layout.offset == "minimum" for kind in kinds)
        is_narrow = all(kind.layout.scale_dtype == "float16" for kind in kinds)
        self._dtype = np.dtype(np.float16 if is_narrow else np.float32)
        bits = self._bits + self._runs * (1 + self._has_minimums) * 8 * self._dtype.itemsize / GROUP
        self.arithmetic, self.size = f"int{self._bits}", size_of(parts, bits)
        wider = [part for part, kind in zip(parts, kinds, strict=True) if kind.bits_per_weight < bits]
        self.widenings = widenings_of(wider, bits)

    @staticmethod
    def holds(parts: list[LazyTensor]) -> bool:
        """Whether this format applies: all the parts are ggml's blocks, cut to the same columns."""
        inputs = [as_array(part.blocks.inputs) for part in parts if part.blocks]
        return len(inputs) == len(parts) and all(np.array_equal(own, inputs[0]) for own in inputs)

    def encode(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> QuantisedWeight:
        saved = [cast(BlockTensor, part.blocks) for part in parts]
        groups, order = saved[0].runs_in_use(GROUP)
        columns = zip(*(self._read(own) for own in saved), strict=True)
        values, scales, minimums = (np.concatenate([own[:, groups] for own in column]) for column in columns)
        return QuantisedWeight(
            *(values, scales.reshape(len(values), -1), None, order, parts[0].shape[1], self._bits),
            minimums=minimums.reshape(len(values), -1) if self._has_minimums else None,
            zero_point=self._zero_point,
        )

    def _read(self, saved: BlockTensor) -> tuple[Array, Array, Array]:
        """Codes `[outputs, groups, GROUP]`, and scales and minimums `[outputs, groups, scales per group]`."""
        rows = saved.read()
        levels, scales, minimums = unpack(saved.type, rows.reshape(-1, saved.type.bytes))
        codes = (levels.view(np.uint8) + np.uint8(self._zero_point)).reshape(len(rows), -1, GROUP)

        def by_group(values: Array) -> Array:
            own = values.astype(self._dtype).reshape(*codes.shape[:2], -1)
            return np.broadcast_to(own, (*codes.shape[:2], self._runs))

        return codes, by_group(scales), by_group(np.zeros_like(scales) if minimums is None else minimums)
