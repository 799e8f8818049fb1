"""Tensor-parallel ranks on threads, for the `on_threads` fixture."""

import threading
from concurrent.futures import ThreadPoolExecutor

from spanwise.runner.distributed import worker


class Threads:
    """Ranks that cost no process, and so may outnumber the cores. Only the newest group can run."""

    def __init__(self, args, loaded):
        size = args.tensor_parallel_size
        self.ranks, self._pool = [worker.Worker(at, size) for at in range(size)], ThreadPoolExecutor(size)
        self._barrier, self._sums, self._own = threading.Barrier(size, timeout=120), [None] * size, threading.local()
        worker.distributed.all_gather = self._all_gather

    def listen(self):
        self.ranks[0]._store = None
        return ()

    def call(self, method, *arguments):
        def call_one(at):
            self._own.rank = at
            return getattr(self.ranks[at], method)(*arguments)

        return list(self._pool.map(call_one, range(len(self.ranks))))

    def check(self):
        """None can die."""

    def interrupt(self, stalled_only=False):
        """Nor stall."""

    def close(self):
        self._pool.shutdown()

    def _all_gather(self, parts, sums):
        self._sums[self._own.rank] = sums
        self._barrier.wait()
        for part, own in zip(parts, self._sums, strict=True):
            part.copy_(own)
        self._barrier.wait()
