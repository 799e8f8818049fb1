"""Builds the kernel sets that this CPU cannot run, and runs them under qemu or on stand-in instructions."""

import ctypes
import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from numpy.lib.array_utils import byte_bounds

from spanwise.kernels.cpu.library import Library, runnable_libraries
from spanwise.kernels.cpu.program import Schema, Words

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SOURCES = sorted(path for path in (ROOT / "csrc").glob("*.cpp") if path.name != "supported.cpp")
FLAGS = ["-std=c++17", "-ffp-contract=off", "-pthread", "-fPIC", "-Wno-psabi"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
FOREIGN = {"neon": ("aarch64", 4, ["-DSPANWISE_NEON"]), "avx2": ("x86_64", 8, ["-DSPANWISE_AVX2", *AVX2])}
BYTE_DOT, BF16_DOT = "-DSPANWISE_BYTE_DOT", "-DSPANWISE_BF16_DOT"
AMX = [BYTE_DOT, BF16_DOT, "-DSPANWISE_AMX", "-include", str(HERE / "amx.h")]
VARIANTS = {
    "avx512_amx": dict.fromkeys(("attention", "linear", "integers"), AMX),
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
        self.schema = Schema(self.process.stdout.read(int.from_bytes(self.process.stdout.read(8), "little")).decode())

    call = Library.call

    def run(self, program, threads, borrows=False):
        """The program is the first buffer. The others are all that it points to, directly or not."""
        sizes, pointers, pending, results = {}, [], [program], set()
        for words in pending:
            start = words.words.buffer_info()[0]
            sizes[start] = 8 * len(words.words)
            for word, target in words.targets.items():
                if isinstance(target, Words):
                    pending.append(target)
                    pointers.append((start, word, target.words.buffer_info()[0], 0))
                else:
                    low, high = byte_bounds(target)
                    sizes[low] = max(high - low, sizes.get(low, 0))
                    results |= {low} if target.flags.writeable else set()
                    pointers.append((start, word, low, target.ctypes.data - low))
        starts = list(sizes)
        self._send(threads, len(program), len(sizes))
        for start, size in sizes.items():
            self._send(size)
            self.process.stdin.write(ctypes.string_at(start, size))
        self._send(len(pointers))
        for holder, word, target, offset in pointers:
            self._send(starts.index(holder), word, starts.index(target), offset)
        self.process.stdin.flush()
        for start, size in sizes.items():
            reply = self.process.stdout.read(size)
            assert len(reply) == size, "the emulated kernels crashed"
            if start in results:
                ctypes.memmove(start, reply, size)

    def _send(self, *words):
        self.process.stdin.write(array("q", words).tobytes())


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


def _build(*arguments):
    with open(__file__) as lock:  # two workers may need the same set
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _build_alone(*arguments)


def _build_alone(name, compiler, sources, flags, link):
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
