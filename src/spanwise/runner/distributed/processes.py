"""Ranks as child processes on this machine."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil
import torch

from spanwise.core.errors import CheckpointError, EngineStoppedError, InvalidInputError
from spanwise.loading.loader import LoadedModel
from spanwise.loading.sharding import check_devices
from spanwise.options import EngineArgs
from spanwise.runner.distributed.worker import Worker
from spanwise.utils import machine

SECONDS_TO_DIE = 0.2  # a rank's peers may notice its death before its parent can
SECONDS_TO_STALL = 10  # stopped, as by SIGSTOP. A profiler stops a process for far less


class Processes:
    """A `Launcher` of new interpreters. They neither fork nor import the script, so it needs no `__main__` guard."""

    def __init__(self, args: EngineArgs, loaded: LoadedModel) -> None:
        devices = (torch.cuda.device_count(), "GPUs") if loaded.kernels.on_gpu else (machine.core_count(), "cores")
        check_devices(args, loaded.shape, *devices)
        size = args.tensor_parallel_size
        threads = str(max(1, machine.thread_count() // size))
        variables = {
            "SPANWISE_NUM_THREADS": threads,
            "OMP_NUM_THREADS": threads,
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }
        self._links, self._processes = list[Connection](), list[subprocess.Popen[bytes]]()
        self._stopped_since: dict[int, float] = {}
        self._stalled: int | None = None
        for rank in range(size):
            near, far = socket.socketpair()
            with far:
                command = [sys.executable, "-P", "-m", __name__, *map(str, (rank, size, far.fileno()))]
                # In a session of its own, Ctrl-C reaches only the caller, which then ends it.
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    pass_fds=[far.fileno()],
                    env=os.environ | variables,
                    start_new_session=True,
                )
            self._processes.append(process)
            self._links.append(Connection(near.detach()))

    def listen(self) -> tuple[str, int]:
        rendezvous: tuple[str, int] = self.call("listen", "127.0.0.1")[0]
        return rendezvous

    def call(self, method: str, *arguments: Any) -> list[Any]:
        message, results = pickle.dumps((method, arguments)), dict[Connection, Any]()
        try:
            for link in self._links:
                link.send_bytes(message)
            while waiting := [link for link in self._links if link not in results]:
                for link in (link for link in wait(waiting) if isinstance(link, Connection)):
                    results[link] = pickle.loads(link.recv_bytes())
                    if isinstance(results[link], Exception):
                        raise results[link]
        except Exception:
            for process in self._processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(SECONDS_TO_DIE)
            self.check()
            raise
        return [results[link] for link in self._links]

    def interrupt(self, stalled_only: bool = False) -> None:
        now = time.monotonic()
        for rank, process in enumerate(self._processes):
            if not _is_stopped(process):
                self._stopped_since.pop(rank, None)
            elif now - self._stopped_since.setdefault(rank, now) > SECONDS_TO_STALL:
                self._stalled = rank
        if self._stalled is not None or not stalled_only:
            for process in self._processes:
                process.kill()

    def check(self) -> None:
        if self._stalled is not None:
            cause = f"Rank {self._stalled} was suspended for over {SECONDS_TO_STALL} seconds"
            raise EngineStoppedError(f"{cause}, so the engine has stopped: start it again.")
        for rank, process in enumerate(self._processes):
            if (status := process.poll()) is not None:
                end = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
                raise EngineStoppedError(f"Rank {rank} {end}, so the engine has stopped: start it again.")

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process, link in zip(self._processes, self._links, strict=True):
            process.communicate()
            link.close()


def _is_stopped(process: subprocess.Popen[bytes]) -> bool:
    with suppress(psutil.Error):
        return process.returncode is None and psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
    return False


def _serve(rank: int, size: int, link: Connection) -> None:
    """A rank's main loop: pins itself to its share of the cores, and answers calls to its `Worker`."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[len(cores) * rank // size : len(cores) * (rank + 1) // size] or cores)
    own = Worker(rank, size)
    while True:
        method, arguments = pickle.loads(link.recv_bytes())
        try:
            result = getattr(own, method)(*arguments)
        except (InvalidInputError, CheckpointError) as error:
            result = error
        except Exception as error:
            result = RuntimeError(f"rank {rank} failed with {type(error).__name__}: {error}")
        link.send_bytes(pickle.dumps(result))


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # nothing is written, so it returns when the parent is gone, however it went
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        _serve(int(sys.argv[1]), int(sys.argv[2]), Connection(int(sys.argv[3])))
    os._exit(0)
