"""PyTorch's OpenMP threads, which must not compete with the kernels' own."""

import ctypes
import os

import torch

_runtime = ctypes.CDLL(torch._C.__file__)  # a symbol is also looked for in what that library links to
_has_openmp = hasattr(_runtime, "GOMP_parallel")

parallel_region = ctypes.cast(_runtime.GOMP_parallel, ctypes.c_void_p).value if _has_openmp else None
"""The address of the function that runs work on those threads, or None if they cannot be used."""


class ThreadLimit:
    """Caps PyTorch's threads for the calling thread alone. `torch.set_num_threads` would reach the others too."""

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def __enter__(self) -> None:
        self._before = torch.get_num_threads()  # which also sets this thread's count up, so nothing later resets it
        if _has_openmp:
            _runtime.omp_set_num_threads(min(self._threads, self._before))

    def __exit__(self, *error: object) -> None:
        if _has_openmp:
            _runtime.omp_set_num_threads(self._before)


def _forget_threads() -> None:
    """In a forked child, OpenMP would wait for ever for threads that only the parent has."""
    global parallel_region
    parallel_region = None
    torch.set_num_threads(1)  # for its BLAS too, which keeps a count of its own


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
