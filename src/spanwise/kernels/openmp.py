"""PyTorch's OpenMP threads, which must not compete with the kernels' own. Nothing here imports PyTorch."""

import ctypes
import functools
import os
import sys
from typing import Any

SOFT_PAUSE = 1  # omp_pause_soft, which keeps the settings

_is_forked = False


def loaded_torch() -> Any:
    """PyTorch, if the program has imported it, and otherwise None."""
    torch = sys.modules.get("torch")
    # Another thread may be in the middle of the import.
    return None if torch is None or getattr(torch.__spec__, "_initializing", False) else torch


def limit_torch_threads(threads: int) -> None:
    """Lowers PyTorch's thread count to `threads`, since its default ignores CPU quotas."""
    if (torch := loaded_torch()) is not None and torch.get_num_threads() > threads:
        torch.set_num_threads(threads)


def parallel_region() -> int | None:
    """The address of the function that runs work on those threads, or None if they cannot be used."""
    runtime = None if _is_forked or loaded_torch() is None else _runtime()
    return None if runtime is None else ctypes.cast(runtime.GOMP_parallel, ctypes.c_void_p).value


def release_threads() -> None:
    """Ends the calling thread's team, which would spin for milliseconds on the cores that another is about to use."""
    runtime = None if _is_forked or loaded_torch() is None else _runtime()
    if runtime is not None and hasattr(runtime, "omp_pause_resource_all"):
        runtime.omp_pause_resource_all(SOFT_PAUSE)


class ThreadLimit:
    """Caps PyTorch's threads for the calling thread alone. `torch.set_num_threads` would reach the others too."""

    def __init__(self, threads: int) -> None:
        self._threads, self._before = threads, 0

    def __enter__(self) -> None:
        if (torch := loaded_torch()) is not None and (runtime := _runtime()) is not None:
            self._before = torch.get_num_threads()  # which also sets this thread's count up, so nothing later resets it
            runtime.omp_set_num_threads(min(self._threads, self._before))

    def __exit__(self, *error: object) -> None:
        if self._before and (runtime := _runtime()) is not None:
            runtime.omp_set_num_threads(self._before)


@functools.cache
def _runtime() -> ctypes.CDLL | None:
    library = ctypes.CDLL(loaded_torch()._C.__file__)  # a symbol is also looked for in what that library links to
    return library if hasattr(library, "GOMP_parallel") else None


def _forget_threads() -> None:
    """In a forked child, OpenMP would wait for ever for threads that only the parent has."""
    global _is_forked
    if (torch := loaded_torch()) is not None:
        _is_forked = True
        torch.set_num_threads(1)  # for its BLAS too, which keeps a count of its own


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
