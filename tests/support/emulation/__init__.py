"""Builds the kernel sets that this CPU cannot run, and runs them under qemu or on stand-in instructions."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from spanwise.kernels.cpu.library import Library, runnable_libraries

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SOURCES = sorted(path for path in (ROOT / "csrc").glob("*.cpp") if path.name != "supported.cpp")
FLAGS = ["-std=c++17", "-ffp-contract=off", "-pthread", "-fPIC", "-Wno-psabi"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
FOREIGN = {"neon": ("aarch64", 4, ["-DSPANWISE_NEON"]), "avx2": ("x86_64", 8, ["-DSPANWISE_AVX2", *AVX2])}
BYTE_DOT, BF16_DOT = "-DSPANWISE_BYTE_DOT", "-DSPANWISE_BF16_DOT"
VARIANTS = {
    "avx512_bf16": {"attention": [BF16_DOT], "linear": [BF16_DOT], "integers": [BYTE_DOT]},
    "avx512_vnni": {"integers": [BYTE_DOT]},
    "avx2_vnni": {"integers": [BYTE_DOT, "-include", str(HERE / "avx_vnni.h")]},
    "neon_dot": {"integers": [BYTE_DOT, "-march=armv8.2-a+dotprod"]},
}
"""The sets that add an instruction to another, and their further flags for each source."""


class RemoteLibrary:
    def __init__(self, name, lanes, command):
        self.name, self.lanes = name, lanes
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def run(self, program, threads, borrows=False):
        extents = {word: _extent(storage) for word, storage in program.storages.items()}
        sizes = dict(extents.values())
        starts = list(sizes)
        self._send(threads, len(program), len(program.words), *program.words, len(sizes))
        for start, size in sizes.items():
            self._send(size)
            self.process.stdin.write(ctypes.string_at(start, size))
        self._send(len(program.storages))
        for word, (start, _) in extents.items():
            self._send(word, starts.index(start), program.words[word] - start)
        self.process.stdin.flush()
        for start, size in sizes.items():
            reply = self.process.stdout.read(size)
            assert len(reply) == size, "the emulated kernels crashed"
            ctypes.memmove(start, reply, size)

    def _send(self, *words):
        self.process.stdin.write(array("q", words).tobytes())


def _extent(storage):
    if isinstance(storage, np.ndarray):
        return storage.ctypes.data, storage.nbytes
    return storage.data_ptr(), storage.nbytes()


def emulated_library(name):
    family, native = name.partition("_")[0], platform.machine()
    if family == "avx512":
        flags = ["-O1", f"-I{HERE}", "-DSPANWISE_AVX512", *(AVX2 if native == "x86_64" else [])]
        return Library(name, _build(name, _tool("g++"), SOURCES, flags, "-shared"))
    architecture, lanes, flags = FOREIGN[family]
    if architecture == native and family in runnable_libraries() and name == "avx2_vnni":
        return Library(name, _build(name, _tool("g++"), SOURCES, ["-O1", *flags], "-shared"))
    compiler, qemu = _tool(f"{architecture}-linux-gnu-g++"), _tool(f"qemu-{architecture}")
    binary = _build(name, compiler, [*SOURCES, HERE / "remote.cpp"], ["-O2", *flags], "-static")
    return RemoteLibrary(name, lanes, [qemu, "-cpu", "max", binary])


def _tool(name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    return name


def _build(name, compiler, sources, flags, link):
    inputs = sorted([*(ROOT / "csrc").rglob("*.*"), *HERE.glob("*.*")])
    stamp = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    if not (folder := ROOT / "build" / "emulation" / stamp).exists():
        shutil.rmtree(folder.parent, ignore_errors=True)
        folder.mkdir(parents=True)

    def compiled(path):
        command = [compiler, *FLAGS, *flags, *VARIANTS.get(name, {}).get(path.stem, ()), "-c", str(path)]
        if not (output := folder / f"{hashlib.sha256(repr(command).encode()).hexdigest()[:16]}.o").exists():
            subprocess.check_call([*command, "-o", output])
        return output

    if not (output := folder / name).exists():
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            subprocess.check_call([compiler, *FLAGS, link, *pool.map(compiled, sources), "-o", output])
    return output
