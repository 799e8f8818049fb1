"""The layout of an adapter's matrices for csrc/low_rank.cpp.

Both are cut into strips of one vector of outputs, each stored input by input. In a fused product, a part's outputs
depend on that part's ranks alone, so a strip of the second matrix keeps only its band of inputs.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from spanwise.kernels.cpu.program import Words
from spanwise.kernels.interface import LowRank

UPDATES_A_CALL = 4
NO_UPDATE = Words(None, None, 0, 0.0)


def pack(parts: Sequence[LowRank], lanes: int, dtype: torch.dtype) -> Words:
    """The fields of `Update` in csrc/kernels.h."""
    down, down_scale = _strips(torch.cat([part.down for part in parts]), lanes)
    up, up_scale = _strips(torch.block_diag(*(part.up for part in parts)), lanes)
    used = up.ne(0).any(2)
    kept = (used.cumsum(1) > 0) & (used.flip(1).cumsum(1).flip(1) > 0)
    bands = torch.stack([kept.int().argmax(1), kept.sum(1)], 1)
    return Words(torch.cat([down.flatten(0, 1), up[kept]]).to(dtype), bands, len(down), down_scale * up_scale)


def _strips(matrix: Tensor, lanes: int) -> tuple[Tensor, float]:
    """Less a power of two, which brings any adapter into the range where float16 is precise."""
    scale = 2.0 ** math.frexp(matrix.abs().max().item())[1]
    padded = functional.pad(matrix / scale, (0, 0, 0, -len(matrix) % lanes))
    return padded.unflatten(0, (-1, lanes)).transpose(1, 2), scale
