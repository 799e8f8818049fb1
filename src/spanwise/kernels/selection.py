"""Chooses the device and the kernel set for this machine. PyTorch is imported only if it may be needed."""

import ctypes
import os
from typing import Any

from spanwise.core.errors import InvalidInputError
from spanwise.kernels import openmp
from spanwise.kernels.cpu.backend import CpuKernels
from spanwise.kernels.cpu.library import runnable_libraries
from spanwise.kernels.interface import Kernels
from spanwise.utils import checks, machine
from spanwise.utils.logs import logger

TRITON, PORTABLE = "triton", "portable"
MIN_CAPABILITY = (8, 0)


def uses_gpu(device: str = "auto") -> bool:
    """Whether the current GPU can be used, unless `device` or SPANWISE_KERNELS asks for the CPU."""
    if device == "cpu" or (device == "auto" and not _may_have_gpu()):
        return False
    if (obstacle := _gpu_obstacle()) is not None and device == "cuda":
        raise InvalidInputError(f'device="cuda" cannot be used. {obstacle}, or pass device="cpu".', "device")
    return obstacle is None


def select_kernels(allow_low_precision: bool, device: str = "auto", prefer_bfloat16: bool = False) -> Kernels[Any]:
    """The fastest set, or the one that SPANWISE_KERNELS names. With low precision, matmuls may round their inputs."""
    threads, on_gpu, asked = machine.thread_count(), uses_gpu(device), os.environ.get("SPANWISE_KERNELS")
    openmp.limit_torch_threads(threads)
    if on_gpu or asked == TRITON:
        return _triton_kernels(on_gpu, threads, allow_low_precision)
    if device == "auto" and not asked and _may_have_gpu() and openmp.loaded_torch().cuda.is_available():
        logger.warning('There is a GPU, but the CPU is used. %s, or pass device="cpu".', _gpu_obstacle())
    libraries = runnable_libraries()
    names = [*libraries, PORTABLE]
    name = checks.choice("SPANWISE_KERNELS on this machine", asked or names[0], names)
    if name in libraries:
        return CpuKernels(libraries[name], threads, allow_low_precision, prefer_bfloat16)
    if not libraries:
        logger.warning(
            "No native kernels were built for this CPU, so the portable ones run: slower, and not bit-identical "
            "across batches. On Linux with AVX2 or NEON, install a C++ compiler and reinstall Spanwise."
        )
    from spanwise.kernels.reference.backend import ReferenceKernels

    return ReferenceKernels(threads)


def _may_have_gpu() -> bool:
    """False if a GPU can be ruled out without importing PyTorch, which takes seconds."""
    if openmp.loaded_torch() is not None:
        return True
    asked = os.environ.get("SPANWISE_KERNELS") or TRITON
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or asked != TRITON:
        return False
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")  # NVIDIA's driver
    except OSError:
        return False
    return True


def _triton_kernels(on_gpu: bool, threads: int, allow_low_precision: bool) -> Kernels[Any]:
    if not on_gpu and (_triton_obstacle() or not _is_interpreted()):
        obstacle = _triton_obstacle() or "On the CPU they run only in Triton's interpreter: set TRITON_INTERPRET=1"
        raise InvalidInputError(f"The triton kernels cannot run. {obstacle}, or unset SPANWISE_KERNELS.", "device")
    import torch

    from spanwise.kernels.triton.backend import TritonKernels
    from spanwise.kernels.triton.checked import CheckedKernels

    setting = checks.choice("SPANWISE_BATCH_INVARIANT", os.environ.get("SPANWISE_BATCH_INVARIANT") or "1", ("0", "1"))
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    return (CheckedKernels if on_gpu else TritonKernels)(device, threads, allow_low_precision, invariant=setting == "1")


def _gpu_obstacle() -> str | None:
    """Why no GPU can be used, with the remedy."""
    import torch

    if (asked := os.environ.get("SPANWISE_KERNELS") or TRITON) != TRITON:
        return f"SPANWISE_KERNELS is {asked!r}, and only the triton kernels run on a GPU: unset it"
    if not torch.version.cuda:
        return f"PyTorch {torch.__version__} was built without CUDA: install a build that has it"
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU: check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
    if (capability := torch.cuda.get_device_capability()) < MIN_CAPABILITY:
        return "The GPU has compute capability {}.{}: use one with {}.{} or more".format(*capability, *MIN_CAPABILITY)
    return _triton_obstacle() or ("TRITON_INTERPRET runs kernels on the CPU: unset it" if _is_interpreted() else None)


def _triton_obstacle() -> str | None:
    try:
        import triton  # noqa: F401
    except ImportError as error:
        return f"Triton cannot be imported ({error}): run pip install '.[cuda]' in Spanwise's folder"
    return None


def _is_interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)
