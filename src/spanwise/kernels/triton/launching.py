"""The one way in which kernels start.

From sm_90 on, a kernel may start while the one before it still runs: programmatic dependent launch. So every kernel
calls `await_inputs` before it reads an activation or writes anything.
"""

import functools
import threading
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from spanwise.kernels.triton.arithmetic import INTERPRETED

MAX_REGISTERS = 255  # unless it is told so, ptxas may spill a little to fit more programs at once

_interpreter = threading.Lock()  # it keeps the running program's place in a global


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *arguments: Any, **settings: Any) -> None:
    """Launches a kernel on the GPU of `first`, with no fused multiply-adds: each variant would fuse other pairs."""
    if triton.knobs.runtime.interpret:
        with _interpreter, np.errstate(all="ignore"):
            kernel[grid](first, *arguments, **settings)
    else:
        with torch.cuda.device(first.get_device()):  # Triton takes the thread's, which starts as the first
            kernel[grid](first, *arguments, **settings, enable_fp_fusion=False, launch_pdl=capability(first) >= 90)


@triton.jit
def await_inputs() -> None:
    """Lets the next kernel start, and waits until all earlier ones have finished."""
    if not INTERPRETED and tl.target_info.cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


def capability(tensor: Tensor) -> int:
    """The compute capability of a tensor's GPU, such as 90 for sm_90, or 0 in the interpreter."""
    return 0 if triton.knobs.runtime.interpret else _capability(tensor.get_device())


@functools.cache
def _capability(device: int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def tiles(size: int, tile: int) -> int:
    """How many tiles cover `size`: the division, rounded up."""
    return -(-size // tile)


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()
