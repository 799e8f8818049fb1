"""Compiles the kernel sets that this CPU cannot run.

As a script, it builds the other architecture's ahead of the tests. It needs no package, so CI runs it early.
"""

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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


def shared_library(name, flags):
    """At -O1, the stand-in instructions take ten times as long to compile."""
    return _build(name, "g++", SOURCES, ["-Og", *flags], "-shared")


def foreign_program(name):
    """A static program for qemu, which runs the calls that it reads from its input."""
    architecture, _, flags = FOREIGN[name.partition("_")[0]]
    return _build(name, f"{architecture}-linux-gnu-g++", [*SOURCES, HERE / "remote.cpp"], ["-O2", *flags], "-static")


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


if __name__ == "__main__":
    for name in (*FOREIGN, *VARIANTS):
        if (family := name.partition("_")[0]) in FOREIGN and FOREIGN[family][0] != platform.machine():
            foreign_program(name)
