"""Chooses the device and the kernel set for this machine."""

import os
from typing import Any

import torch

from spanwise.core.errors import InvalidInputError
from spanwise.kernels.cpu.backend import CpuKernels
from spanwise.kernels.cpu.library import runnable_libraries
from spanwise.kernels.interface import Kernels
from spanwise.kernels.memory import CPU
from spanwise.kernels.reference.backend import ReferenceKernels
from spanwise.utils import checks, machine
from spanwise.utils.logs import logger

TRITON = "triton"
MIN_CAPABILITY = (8, 0)


def select_device(device: str = "auto") -> torch.device:
    """The current GPU if it can be used, unless `device` or SPANWISE_KERNELS asks for the CPU."""
    if device == "cpu":
        return CPU
    if (obstacle := _gpu_obstacle()) is None:
        return torch.device("cuda", torch.cuda.current_device())
    if device == "cuda":
        raise InvalidInputError(f'device="cuda" cannot be used. {obstacle}, or pass device="cpu".', "device")
    return CPU


def select_kernels(allow_low_precision: bool, device: str = "auto") -> Kernels[Any]:
    """The fastest set, or the one that SPANWISE_KERNELS names."""
    threads = machine.thread_count()
    if torch.get_num_threads() > threads:  # PyTorch knows nothing of CPU quotas
        torch.set_num_threads(threads)
    place, asked = select_device(device), os.environ.get("SPANWISE_KERNELS")
    if place != CPU or asked == TRITON:
        return _triton_kernels(place, threads, allow_low_precision)
    if device == "auto" and not asked and torch.cuda.is_available():
        logger.warning('There is a GPU, but the CPU is used. %s, or pass device="cpu".', _gpu_obstacle())
    libraries = runnable_libraries()
    names = [*libraries, ReferenceKernels.name]
    name = checks.choice("SPANWISE_KERNELS on this machine", asked or names[0], names)
    if name in libraries:
        return CpuKernels(libraries[name], threads, allow_low_precision)
    if not libraries:
        logger.warning(
            "No native kernels were built for this CPU, so the portable ones run: slower, and not bit-identical "
            "across batches. On Linux with AVX2 or NEON, install a C++ compiler and reinstall Spanwise."
        )
    return ReferenceKernels(threads)


def _triton_kernels(device: torch.device, threads: int, allow_low_precision: bool) -> Kernels[Any]:
    if device == CPU and (_triton_obstacle() or not _is_interpreted()):
        obstacle = _triton_obstacle() or "On the CPU they run only in Triton's interpreter: set TRITON_INTERPRET=1"
        raise InvalidInputError(f"The triton kernels cannot run. {obstacle}, or unset SPANWISE_KERNELS.", "device")
    from spanwise.kernels.triton.backend import TritonKernels

    setting = checks.choice("SPANWISE_BATCH_INVARIANT", os.environ.get("SPANWISE_BATCH_INVARIANT") or "1", ("0", "1"))
    return TritonKernels(device, threads, allow_low_precision, invariant=setting == "1")


def _gpu_obstacle() -> str | None:
    """Why no GPU can be used, with the remedy."""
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
