"""Joins the LoRA updates to the parts of a fused matmul."""

from collections.abc import Sequence

import numpy as np

from spanwise.kernels.interface import LowRank


def fuse(parts: Sequence[LowRank]) -> LowRank:
    """Joins the parts' updates into one, whose `up` is block-diagonal."""
    down = np.concatenate([part.down for part in parts])
    up, row, column = np.zeros((sum(len(part.up) for part in parts), len(down)), np.float32), 0, 0
    for part in parts:
        up[row : row + len(part.up), column : column + len(part.down)] = part.up
        row, column = row + len(part.up), column + len(part.down)
    return LowRank(down, up)
