"""Chooses the kernel set for this machine."""

import os
from typing import Any

import torch

from spanwise.core import checks, machine
from spanwise.core.logs import logger
from spanwise.kernels.cpu.backend import CpuKernels
from spanwise.kernels.cpu.library import runnable_libraries
from spanwise.kernels.interface import Kernels
from spanwise.kernels.portable import PortableKernels


def select_kernels(may_round: bool, device: str = "auto") -> Kernels[Any]:
    """The fastest set, or the one that SPANWISE_KERNELS names. `may_round` lets products round their inputs."""
    threads = machine.thread_count()
    if torch.get_num_threads() > threads:  # PyTorch shares these threads, and knows nothing of CPU quotas
        torch.set_num_threads(threads)
    libraries = runnable_libraries()
    names = [*libraries, PortableKernels.name]
    name = checks.choice("SPANWISE_KERNELS on this machine", os.environ.get("SPANWISE_KERNELS") or names[0], names)
    if name in libraries:
        return CpuKernels(libraries[name], threads, may_round)
    if not libraries:
        logger.warning(
            "No native kernels were built for this CPU, so the portable ones run: slower, and not bit-identical "
            "across batches. On Linux with AVX2 or NEON, install a C++ compiler with OpenMP and reinstall Spanwise."
        )
    return PortableKernels(threads)
