"""Replays small steps as CUDA graphs, so that a decode step is one launch and not several hundred."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from spanwise.kernels.buffer import Buffer, RecordedBuffer
from spanwise.kernels.interface import Batch, Forward
from spanwise.kernels.torch_backend import CAPTURING

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
MAX_PAGES = 1 << 20

Work = Callable[[], list[Tensor]]
Capture = Callable[[Work], Work]
"""Records work, and gives a function that does it again on the same memory."""


class Graphs:
    """A forward pass with a graph for each bucket of row counts, captured when a step first needs it."""

    def __init__(
        self,
        forward: Forward,
        width: int,
        padding: Mapping[str, int],
        max_rows: int,
        device: torch.device,
        capture: Capture,
    ) -> None:
        self._forward, self._capture, self._names = forward, capture, list(padding)
        self._buckets = BUCKETS[: bisect_left(BUCKETS, max_rows) + 1]
        self._replays: dict[int, Work] = {}
        with torch.inference_mode(False):  # or they could never be written outside that mode
            self._padding = torch.tensor([[value] for value in padding.values()], dtype=torch.int32, device=device)
            self._columns = self._padding.repeat(1, self._buckets[-1])
            self._page_table = torch.zeros(MAX_PAGES, dtype=torch.int32, device=device)
            self._x = torch.zeros(self._buckets[-1], width, dtype=torch.float32, device=device)

    def __call__(self, batch: Batch) -> list[Buffer]:
        rows = len(batch.embeddings)
        if rows > self._buckets[-1] or len(batch.page_table) > len(self._page_table):
            return self._forward(batch)
        bucket = self._buckets[bisect_left(self._buckets, rows)]
        self._x[:rows] = batch.embeddings.array
        self._columns[:, :rows] = torch.stack([batch.columns[name].array for name in self._names])
        self._page_table[: len(batch.page_table)] = batch.page_table.array
        if rows < bucket:
            self._x[rows:bucket].zero_()  # all alike, so that they wake few experts
            self._columns[:, rows:bucket] = self._padding
        if bucket not in self._replays:
            self._replays[bucket] = self._record(bucket)
        return [Buffer(output[:rows]) for output in self._replays[bucket]()]

    def _record(self, bucket: int) -> Work:
        columns = dict(zip(self._names, map(RecordedBuffer, self._columns[:, :bucket]), strict=True))
        forward, batch = self._forward, Batch(RecordedBuffer(self._x[:bucket]), columns, Buffer(self._page_table))
        forward(batch)  # compiles, packs and connects, which a capture may not; the cache gets the same values twice
        return self._capture(lambda: [output.array for output in forward(batch)])


class CudaCapture:
    """Its graphs share their memory, so one's results last only until another runs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool, self._stream = device, torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        # Other threads may go on using the device.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with CAPTURING, _no_collection(), torch.cuda.device(self._device), torch.inference_mode(False), capturing:
            outputs = work()

        def replay() -> list[Tensor]:
            graph.replay()
            return outputs

        return replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an older graph would spoil a capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
