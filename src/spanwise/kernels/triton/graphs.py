"""Replays small steps as CUDA graphs, so that a decode step is one launch and not several hundred."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch
from torch import Tensor

from spanwise.kernels.buffer import Buffer, RecordedBuffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.interface import Batch, Forward
from spanwise.kernels.torch_backend import CAPTURING
from spanwise.kernels.triton.deferred import Deferred, DeferredRows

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
        self._padding = np.array([0, *padding.values()], np.int32)[:, None]
        self._known_pages = np.zeros(MAX_PAGES, np.int32)
        """What the device's page table holds."""
        with torch.inference_mode(False):  # or they could never be written outside that mode
            room = len(self._padding) * self._buckets[-1] + 2 * MAX_PAGES
            self._inputs = torch.zeros(room, dtype=torch.int32, device=device)
            """A step's one upload: the token ids, each column, and the places and values of changed pages."""
            self._page_table = torch.zeros(MAX_PAGES, dtype=torch.int32, device=device)
            self._x = torch.zeros(self._buckets[-1], width, dtype=torch.float32, device=device)

    def __call__(self, batch: Batch) -> list[Buffer]:
        """Runs a step, whose columns and page table must be `Deferred`. One too large for a graph runs eagerly."""
        embeddings, rows = batch.embeddings, len(batch.embeddings)
        if rows > self._buckets[-1] or len(batch.page_table) > MAX_PAGES:
            return self._forward(batch)
        bucket = self._buckets[bisect_left(self._buckets, rows)]
        columns = self._padding.repeat(bucket, 1)
        columns[1:, :rows] = [cast(Deferred, batch.columns[name]).host for name in self._names]
        tokens = embeddings if isinstance(embeddings, DeferredRows) and not embeddings.is_made else None
        if tokens is not None:
            columns[0, :rows] = tokens.host
        self._upload(columns, cast(Deferred, batch.page_table).host)
        if tokens is not None:
            tokens.look_up(self._inputs[:bucket], self._x)
        else:
            self._x[:rows] = embeddings.array
            self._x[rows:bucket].zero_()  # padding rows are all alike, so that they wake few experts
        if bucket not in self._replays:
            self._replays[bucket] = self._record(bucket)
        return [Buffer(output[:rows]) for output in self._replays[bucket]()]

    def _upload(self, columns: Array, page_table: Array) -> None:
        """Uploads the step's inputs in one copy. The page table stays on the device, so only its changes go."""
        places = np.flatnonzero(page_table != self._known_pages[: len(page_table)])
        joined = np.concatenate([columns.ravel(), places, page_table[places]], dtype=np.int32, casting="same_kind")
        self._known_pages[places] = -1  # no page, until the device is sure to have the new ones
        self._inputs[: len(joined)].copy_(torch.from_numpy(joined).pin_memory(), non_blocking=True)
        if len(places):
            there, pages = self._inputs[columns.size : len(joined)].view(2, -1)
            self._page_table[there] = pages
            self._known_pages[places] = page_table[places]

    def _record(self, bucket: int) -> Work:
        _, *arrays = self._inputs[: len(self._padding) * bucket].view(-1, bucket)
        columns = dict(zip(self._names, map(RecordedBuffer, arrays), strict=True))
        forward, batch = self._forward, Batch(RecordedBuffer(self._x[:bucket]), columns, Buffer(self._page_table))
        forward(batch)  # compiles, packs and connects, which a capture may not; the cache gets the same values twice
        return self._capture(lambda: [output.array for output in forward(batch)])


class CudaCapture:
    """A `Capture` by CUDA graphs. They share one memory pool, so one's results last only until another runs."""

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
    """Pauses the garbage collector, since freeing an older graph would spoil a capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
