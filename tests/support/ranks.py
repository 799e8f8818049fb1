"""Tensor-parallel ranks on threads, for the `on_threads` fixture."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from spanwise.runner.distributed import exchange, worker


class Threads:
    """Ranks that cost no process, and so may outnumber the cores. Only the newest group can run."""

    def __init__(self, args, loaded):
        size = args.tensor_parallel_size
        self.ranks, self._pool = [worker.Worker(at, size) for at in range(size)], ThreadPoolExecutor(size)
        self._barrier, self._sums, self._own = threading.Barrier(size, timeout=120), [None] * size, threading.local()
        exchange.distributed = self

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

    # What the ranks use of torch.distributed

    def all_reduce(self, sums):
        sums.copy_(self._gather(sums).sum(0))

    def all_gather(self, parts, own):
        for part, theirs in zip(parts, self._gather(own), strict=True):
            part.copy_(theirs)

    def all_to_all_single(self, parts, own):
        parts.copy_(self._gather(own.view(len(self.ranks), -1))[:, self._own.rank].flatten())

    def broadcast(self, rows, source):
        rows.copy_(self._gather(rows)[source])

    def _gather(self, own):
        self._sums[self._own.rank] = own
        self._barrier.wait()
        gathered = torch.stack(self._sums)
        self._barrier.wait()
        return gathered
