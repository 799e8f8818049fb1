"""The kernel interface on a compiled library. Results are bit-identical whatever the batch or thread count."""

import numpy as np
import torch
from torch import Tensor

from spanwise.core.errors import CheckpointError
from spanwise.core.readout import Draw
from spanwise.kernels.cpu import packing
from spanwise.kernels.cpu.library import Library
from spanwise.kernels.cpu.packing import PackedMatrix
from spanwise.kernels.cpu.program import Argument, Kernel, Program
from spanwise.kernels.cpu.recording import Recording
from spanwise.kernels.interface import Batch, Forward, Heads, Kernels, Stored
from spanwise.kernels.memory import Slabs

MOST_HEAD_DIM = 256


class CpuKernels(Kernels[PackedMatrix]):
    def __init__(self, library: Library, threads: int, may_round: bool) -> None:
        self.name, self.threads = library.name, threads
        self._library = library
        self._may_round = may_round
        self._slabs = Slabs()
        self._recording: Recording | None = None

    def pack(
        self, parts: list[Stored], bias: Tensor | None = None, activation: str = "identity", gated: bool = False
    ) -> PackedMatrix:
        return packing.pack(parts, bias, activation, gated, self._library.lanes, self._slabs)

    def lookup(self, matrix: PackedMatrix, ids: list[int]) -> Tensor:
        out, program = np.empty((len(ids), matrix.depth), np.float32), Program()
        program.add(Kernel.LOOKUP, len(ids), np.array(ids, np.int64), matrix.panels, matrix.dtype, matrix.depth, out)
        self._library.run(program, 1)  # a team on the caller's thread would be a second pool
        return torch.from_numpy(out)

    # Each token's pass evicts everything from the CPU's caches, and NumPy has less code to fetch again.
    def take_rows(self, table: Tensor, rows: list[int]) -> Tensor:
        return torch.from_numpy(table.numpy().take(rows, axis=0))

    def put_rows(self, table: Tensor, rows: list[int], values: Tensor) -> None:
        table.numpy()[rows] = values.numpy()

    def linear(
        self, x: Tensor, matrix: PackedMatrix, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        rows = x.shape[0]
        out = self._buffer(rows, matrix.width) if out is None else out
        staging = self._buffer(rows, matrix.padded_depth)
        weights = matrix.panels, matrix.dtype, matrix.panels.shape[0], matrix.bias
        options = residual, matrix.activation, matrix.gated, self._may_round
        self.call(Kernel.LINEAR, rows, x, matrix.depth, *weights, *options, staging, out, matrix.width)
        return out

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        rows, width = x.shape
        out = self._buffer(rows, width)
        self.call(Kernel.NORM, rows, x, width, weight, bias, float(epsilon), out)
        return out

    def add_rows(self, x: Tensor, table: Tensor, indices: Tensor) -> Tensor:
        rows, width = x.shape
        out = self._buffer(rows, width)
        self.call(Kernel.ADD_ROWS, rows, x, width, table, indices, out)
        return out

    def rotary_angles(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        out = self._buffer(len(positions), 2 * len(frequencies))
        self.call(Kernel.ROTARY_ANGLES, len(positions), positions, frequencies, len(frequencies), out)
        return out

    def attention(self, qkv: Tensor, angles: Tensor | None, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
        if heads.dim > MOST_HEAD_DIM:
            raise CheckpointError(
                f"The native kernels take heads of up to {MOST_HEAD_DIM} dimensions, and this model's have "
                f"{heads.dim}: set SPANWISE_KERNELS=portable."
            )
        out = self._buffer(len(qkv), heads.queries * heads.dim)
        sizes = heads.queries, heads.keys, heads.dim, float(heads.scale)
        paging = cache, cache.dtype, cache.stride(0), batch.indices, batch.visible, batch.tables, batch.pages
        self.call(Kernel.ATTENTION, len(qkv), qkv, angles, *sizes, *paging, out)
        return out

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        rows, vocabulary = logits.shape
        weights, tokens = np.empty((self.threads, vocabulary), np.float32), np.empty(rows, np.int64)
        self.call(Kernel.SAMPLE, rows, logits, vocabulary, np.array(draws, np.float64), weights, tokens)
        drawn: list[int] = tokens.tolist()
        return drawn

    def score(self, logits: Tensor, ids: Tensor, top: int, normalise: bool) -> tuple[Tensor, Tensor, Tensor]:
        rows, given = ids.shape
        ids = torch.nn.functional.pad(ids, (0, top))
        values, ranks = self._buffer(rows, given + top), torch.empty_like(ids)
        self.call(Kernel.SCORE, rows, logits, logits.shape[1], given, top, normalise, ids, values, ranks)
        return ids, values, ranks

    def compile(self, forward: Forward, width: int, most_rows: int) -> Forward:
        x = torch.empty(most_rows, width, dtype=torch.float32)
        batch = Batch(*(torch.empty(most_rows, dtype=torch.int32) for _ in Batch._fields))
        recording = Recording([x, *batch])
        try:
            self._recording = recording
            outputs = forward(x, batch)
        finally:
            self._recording = None
        recording.finish()
        library, threads = self._library, self.threads

        def replay(rows: Tensor, batch: Batch) -> list[Tensor]:
            library.run(recording.bind([rows, *batch]), threads)
            return [rows if output is x else output[: rows.shape[0]] for output in outputs]

        return replay

    def call(self, kernel: Kernel, rows: int, *arguments: Argument) -> None:
        """Runs a kernel now, or adds it to the forward pass being recorded."""
        program = Program() if self._recording is None else self._recording.program
        program.add(kernel, rows, *arguments)
        if self._recording is None:
            self._library.run(program, self.threads)

    def _buffer(self, rows: int, width: int) -> Tensor:
        if self._recording is None:
            return torch.from_numpy(np.empty((rows, width), np.float32))
        return self._recording.buffer(rows, width)
