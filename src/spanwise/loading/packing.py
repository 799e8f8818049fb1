"""Packs a model's matrices, once it is known that they fit."""

from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.kernels.interface import Kernels
from spanwise.layers.linear import Linear
from spanwise.options import QUANTISED_BITS
from spanwise.utils import machine
from spanwise.utils.logs import logger

SPARE_SHARE = 0.05  # for a matrix being read, activations and the smallest cache


def pack_all(
    name: str,
    matrices: list[Linear],
    bits: int | None,
    kernels: Kernels[Any],
    beside: list[Linear],
    may_quantise: bool,
    remedy: str = "use a smaller model, more memory, or tensor_parallel_size over more devices",
) -> None:
    """Packs `matrices` for the kernels, or refuses the model `name` if they would not fit in memory.

    `beside` are matrices that other processes will put in the same memory. The error suggests each `quantization` that
    would fit, if `may_quantise`, or else gives `remedy`.
    """
    room = int((kernels.gpu_bytes()[0] if kernels.on_gpu else machine.available_memory()) * (1 - SPARE_SHARE))

    def needed(bits: int | None) -> int:
        return sum(matrix.format_at(bits).size for matrix in (*matrices, *beside))

    if needed(bits) > room:
        ways = [
            f'quantization="{kind}" needs {_in_units(size)}'
            for kind, own in QUANTISED_BITS.items()
            if may_quantise and (size := needed(own)) <= room
        ]
        remedy = "; ".join(ways) or remedy
        sizes = f"{_in_units(needed(bits))} for its weights, and {_in_units(room)} of memory is available"
        raise InvalidInputError(f"{name} needs {sizes}: {remedy}.", "model")
    if widenings := [widening for matrix in matrices for widening in matrix.format.widenings]:
        types, saved, kept = zip(*widenings, strict=True)
        message = "The %s kernels widen the %s weights of %s, with their values unchanged: they take %s in place of %s."
        logger.warning(
            message, kernels.name, ", ".join(sorted(set(types))), name, _in_units(sum(kept)), _in_units(sum(saved))
        )
    for matrix in sorted(matrices, key=lambda own: -own.format.size):  # the largest, while there is most room
        matrix.pack()


def _in_units(size: int) -> str:
    return f"{size / 2**30:.3g} GiB" if size >= 2**29 else f"{size / 2**20:.3g} MiB"
