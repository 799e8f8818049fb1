"""The cores and memory that this process may really use, inside a container too."""

import contextlib
import ctypes
import math
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from spanwise.utils import checks

MEMINFO = Path("/proc/meminfo")
CPU_ROOT = Path("/sys/devices/system/cpu")
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def thread_count() -> int:
    """For kernels: `SPANWISE_NUM_THREADS`, or else the usable physical cores, capped by `OMP_NUM_THREADS`."""
    if setting := os.environ.get("SPANWISE_NUM_THREADS"):
        return checks.integer("SPANWISE_NUM_THREADS", int(setting) if setting.isdecimal() else setting, 1, 256)
    limits = [core_count(), _physical_core_count(), 256]
    if (setting := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        limits.append(int(setting))
    return max(1, min(limits))


def core_count() -> int:
    """The cores that this process may use, given its affinity mask and its cgroups' CPU quotas."""
    limits = [len(_allowed_cpus()), *_cpu_quotas()]  # spinning beyond a quota throttles every thread
    return max(1, math.floor(min(limits)))


def available_memory() -> int:
    """The bytes that this process could still allocate, within the machine's memory and its cgroups' limits."""
    room = [_system_available_memory()]
    for folder in _cgroups("memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        used = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
        if limit and used and limit[0] != "max":
            words = _words(folder / "memory.stat")
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            # The kernel gives cached files back on demand, and a checkpoint just read is one.
            files = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
            room.append(int(limit[0]) - int(used[0]) + files)
    return max(0, min(room))


def release_free_memory() -> None:
    """Returns freed memory to the system. glibc keeps it in each thread's arena, so the threads' peaks would add up."""
    with contextlib.suppress(AttributeError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def _system_available_memory() -> int:
    """Reads Linux's own estimate, since importing psutil would add some 10 ms to every start."""
    sizes = {words[0]: int(words[1]) << 10 for words in map(str.split, _read(MEMINFO).splitlines()) if len(words) == 3}
    if 0 < sizes.get("MemAvailable:", 0) <= sizes.get("MemTotal:", 0):
        return sizes["MemAvailable:"]
    import psutil  # for another system, or a container that misreports its memory

    return psutil.virtual_memory().available


def _allowed_cpus() -> Collection[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


def _physical_core_count() -> int:
    """Hyper-threads share a core's arithmetic and caches, so a second kernel thread there only slows the first."""
    return len({_read(CPU_ROOT / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in _allowed_cpus()})


def _cpu_quotas() -> Iterator[float]:
    """The CPU quota, in cores, of each cgroup that has one."""
    for folder in _cgroups("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0] not in ("max", "-1"):
            yield int(words[0]) / int(words[1])


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, in both versions of the hierarchy."""
    for line in _read(CGROUP_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            group = Path(path.lstrip("/"))
            yield from (root / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
