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

from spanwise.kernels.cpu.library import Library

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
SOURCES = sorted(path for path in (ROOT / "csrc").glob("*.cpp") if path.name != "supported.cpp")
FLAGS = ["-std=c++17", "-ffp-contract=off", "-fopenmp", "-fPIC", "-Wno-psabi"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
FOREIGN = {"neon": ("aarch64", 4, ["-DSPANWISE_NEON"]), "avx2": ("x86_64", 8, ["-DSPANWISE_AVX2", *AVX2])}
STAND_IN = {"avx512": ["-DSPANWISE_AVX512"], "avx512_bf16": ["-DSPANWISE_AVX512", "-DSPANWISE_BF16_DOT"]}


class RemoteLibrary:
    def __init__(self, name, lanes, command):
        self.name, self.lanes = name, lanes
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def run(self, program, threads):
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
    if name in STAND_IN:
        flags = ["-O1", f"-I{HERE}", *STAND_IN[name], *(AVX2 if platform.machine() == "x86_64" else [])]
        return Library(name, _build(name, _tool("g++"), SOURCES, flags, "-shared"))
    architecture, lanes, flags = FOREIGN[name]
    compiler, qemu = _tool(f"{architecture}-linux-gnu-g++"), _tool(f"qemu-{architecture}")
    binary = _build(name, compiler, [*SOURCES, HERE / "remote.cpp"], ["-O2", *flags], "-static")
    return RemoteLibrary(name, lanes, [qemu, "-cpu", "max", binary])


def _tool(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("SPANWISE_TEST_ALL_KERNELS") else pytest.skip)(f"{name} is not installed")
    return name


def _build(name, compiler, sources, flags, link):
    inputs = sorted([*(ROOT / "csrc").rglob("*.*"), *HERE.glob("*.*")])
    stamp = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    folder = ROOT / "build" / "emulation" / name
    if not (output := folder / stamp).exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        commands = [[compiler, *FLAGS, *flags, "-c", path, "-o", folder / f"{path.stem}.o"] for path in sources]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(subprocess.check_call, commands))
        subprocess.check_call([compiler, *FLAGS, link, *folder.glob("*.o"), "-o", output])
    return output
