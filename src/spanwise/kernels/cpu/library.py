"""Finds and loads the compiled kernel sets."""

import ctypes
import functools
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from spanwise.kernels import openmp
from spanwise.kernels.cpu.program import Program, Schema

FASTEST_FIRST = ("avx512_amx", "avx512_bf16", "avx512_vnni", "avx512", "avx2_vnni", "avx2", "neon_dot", "neon")


class TaskCounts(NamedTuple):
    """How a program would be shared among threads, as in csrc/team.h. Tests check the sharing with it."""

    jobs: int
    barriers: int
    tasks: int
    shares: int


class Library:
    """The shared library that csrc/ was compiled into for one instruction set."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self._native = ctypes.CDLL(str(path))  # calls through it release the GIL
        self._native.spanwise_run.argtypes = (ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
        self._native.spanwise_run.restype = None

    @property
    def supported(self) -> bool:
        return bool(self._native.spanwise_supported())

    @functools.cached_property
    def lanes(self) -> int:
        """The floats in one vector register."""
        return int(self._native.spanwise_lanes())

    @functools.cached_property
    def schema(self) -> Schema:
        self._native.spanwise_schema.restype = ctypes.c_char_p
        return Schema(self._native.spanwise_schema().decode())

    def usable_threads(self, threads: int) -> int:
        """How many of these threads the pool uses now. It gives some up while other programs want the cores."""
        return int(self._native.spanwise_usable_threads(threads))

    def call(self, kernel: str, threads: int, /, **fields: Any) -> None:
        """Runs one kernel now."""
        (program := Program(self.schema)).add(kernel, fields)
        self.run(program, threads)

    def run(self, program: Program, threads: int, borrows: bool = False) -> None:
        """Runs a program on the library's own threads or, with `borrows`, on PyTorch's."""
        region = openmp.parallel_region() if borrows else None
        self._native.spanwise_run(program.words.buffer_info()[0], len(program), threads, region)

    def count_tasks(self, program: Program, threads: int) -> TaskCounts:
        """Runs on this thread alone, and tells how that many threads would have shared the work."""
        counts, address = (ctypes.c_int64 * len(TaskCounts._fields))(), ctypes.c_void_p(program.words.buffer_info()[0])
        self._native.spanwise_count_tasks(address, len(program), threads, counts)
        return TaskCounts(*counts)


@functools.cache
def runnable_libraries() -> dict[str, Library]:
    """The sets that were built and that this CPU can run, fastest first."""
    folders = import_module("spanwise.kernels.cpu").__path__  # an editable install has two
    paths = {name: path for name in FASTEST_FIRST for top in folders if (path := Path(top, f"lib{name}.so")).exists()}
    libraries = (Library(name, path) for name, path in paths.items())
    return {library.name: library for library in libraries if library.supported}
