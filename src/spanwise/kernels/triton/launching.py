"""The one way in which kernels start."""

import threading
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

_interpreter = threading.Lock()  # it keeps the running program's place in a global


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *arguments: Any, **settings: Any) -> None:
    """Multiplies and adds are not fused: the compiler would fuse other pairs in each variant of a kernel."""
    if triton.knobs.runtime.interpret:
        with _interpreter, np.errstate(all="ignore"):
            kernel[grid](first, *arguments, **settings)
    else:
        with torch.cuda.device(first.get_device()):  # Triton takes the thread's device, which starts as the first
            kernel[grid](first, *arguments, **settings, enable_fp_fusion=False)


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def power_of_two(size: int) -> int:
    """The least that holds `size`."""
    return 1 << (size - 1).bit_length()
