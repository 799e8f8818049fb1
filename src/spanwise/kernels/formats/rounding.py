"""The int8 and int4 formats, for floating-point weights that are rounded while they load."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from spanwise.core.errors import CheckpointError
from spanwise.kernels.dtypes import FLOAT32, Array
from spanwise.kernels.formats.format import Format, size_of
from spanwise.kernels.formats.integer_layout import IntegerLayout
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight, Rounding
from spanwise.kernels.interface import Kernels
from spanwise.utils.narrow_floats import to_float32

SAMPLED_ROWS = 128
FLOOR = 1e-4  # of the mean, so that a dead channel has a finite scale


class InputHints(NamedTuple):
    """What a layer knows about which of a matrix's inputs matter, with no calibration text."""

    feeders: Sequence[LazyTensor] = ()
    """For a down projection: the gate and up projections whose outputs are its inputs."""
    value_rows: int = 0
    """For attention's projections: how many of the last rows give values."""


class RoundedFormat(Format):
    """Integers with a float16 scale for each group, which the native kernels round as they pack."""

    def __init__(self, parts: list[LazyTensor], bits: int) -> None:
        self._layout = IntegerLayout(f"int{bits}")
        self.arithmetic, self.size = self._layout.arithmetic, size_of(parts, self._layout.bits_per_weight)

    def encode(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> list[LazyTensor]:
        rounding = Rounding(self._layout, self._input_scales(parts, kernels))
        return [replace(part, rounding=rounding) for part in parts]

    def _input_scales(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> Array | None:
        return None


class RotatedFormat(RoundedFormat):
    """`RoundedFormat`, after each input is scaled and each group goes through a Hadamard rotation.

    The rotation spreads a group's outliers, so its weights fill their few levels. The scales move precision to the
    inputs that are likely to be large: training leaves small weights on those.
    """

    def __init__(self, parts: list[LazyTensor], bits: int, hints: InputHints) -> None:
        super().__init__(parts, bits)
        self._hints = hints

    def _input_scales(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> Array:
        (feeders, value_rows), self._hints = self._hints, InputHints()  # lets go of the checkpoint
        if value_rows:  # an attention sink has huge inputs, and its values must stay near zero
            parts = [parts[-1].rows(slice(-value_rows, None))]
        with np.errstate(all="ignore"):  # a weight that is not finite is refused when it is rounded
            columns = _relative(sum(_relative(_column_squares(part.read())) for part in parts))
            if feeders:  # a neuron with large weights gives large activations
                rows = math.prod(kernels.sum_squares(part.read()).astype(np.float64) for part in feeders)
                scales = (columns / _relative(rows)) ** 0.25
            else:
                scales = columns**0.5
        return np.where(np.isfinite(scales), scales, 1).astype(FLOAT32)


class PortableRoundedFormat(Format):
    """`RoundedFormat` for the back ends that are written in PyTorch."""

    def __init__(self, parts: list[LazyTensor], bits: int) -> None:
        self.arithmetic, self._bits = f"int{bits}", bits
        self.size = size_of(parts, IntegerLayout(self.arithmetic).bits_per_weight)

    def encode(self, parts: list[LazyTensor], kernels: Kernels[Any]) -> QuantisedWeight:
        """Reads one part at a time, so the whole is never held in floating point."""
        from spanwise.kernels.torch_rounding import quantise

        rounded = []
        for part in parts:
            rounded.append(quantise(part.read(), self._bits))
            if not np.isfinite(rounded[-1][1]).all():
                raise unroundable(part)
        values, scales = rounded[0] if len(parts) == 1 else map(np.concatenate, zip(*rounded, strict=True))
        return QuantisedWeight(values, scales, None, None, parts[0].shape[1], self._bits)


def unroundable(part: LazyTensor) -> CheckpointError:
    name = part.origin.name if part.origin else "A matrix"
    return CheckpointError(f"{name} holds NaN or huge values, and cannot be quantised: check the file.")


def _column_squares(weights: Array) -> Array:
    """Each column's sum of squares, over about `SAMPLED_ROWS` of the rows."""
    sample = to_float32(weights[:: len(weights) // SAMPLED_ROWS | 1])
    squares: Array = np.einsum("ij,ij->j", sample, sample)
    return squares


def _relative(values: Any) -> Array:
    relative: Array = values / values.mean() + FLOOR
    return relative
