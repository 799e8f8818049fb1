"""Runs the kernel sets that this CPU cannot, under qemu or on stand-in instructions."""

import ctypes
import platform
import shutil
import subprocess
from array import array

import pytest
from numpy.lib.array_utils import byte_bounds

from spanwise.kernels.cpu.library import Library, runnable_libraries
from spanwise.kernels.cpu.program import Schema, Words
from tests.support.emulation.building import AVX2, FOREIGN, HERE, foreign_program, shared_library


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
        _need("g++")
        flags = [f"-I{HERE}", "-DSPANWISE_AVX512", *(AVX2 if native == "x86_64" else [])]
        return Library(name, shared_library(name, flags))
    architecture, lanes, flags = FOREIGN[family]
    if architecture == native and family in runnable_libraries() and name == "avx2_vnni":
        _need("g++")
        return Library(name, shared_library(name, flags))
    _need(f"{architecture}-linux-gnu-g++")
    _need(qemu := f"qemu-{architecture}")
    return RemoteLibrary(name, lanes, [qemu, "-cpu", "max", foreign_program(name)])


def _need(name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
