"""Keeps the engine's own tensors out of a caller's inference mode."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from spanwise.kernels.openmp import loaded_torch
from spanwise.utils.lazy_imports import torch


def writable_tensors() -> AbstractContextManager[Any]:
    """Tensors that are made in PyTorch's inference mode could never be written outside it. Those made here can."""
    return torch.inference_mode(False) if loaded_torch() else nullcontext()
