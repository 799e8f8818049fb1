"""The kernel interface on a compiled library. Results are bit-identical whatever the batch or thread count."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from spanwise.core.errors import CheckpointError
from spanwise.core.readout import Draw
from spanwise.kernels import openmp
from spanwise.kernels.cpu import lora, packing
from spanwise.kernels.cpu.library import Library
from spanwise.kernels.cpu.packing import PackedMatrix
from spanwise.kernels.cpu.program import DTYPE_CODES, Argument, Kernel, Program, Words
from spanwise.kernels.cpu.recording import Recording
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight
from spanwise.kernels.interface import AttentionSpec, Batch, Forward, HeadNorms, Kernels, LowRank
from spanwise.kernels.memory import Slabs

MAX_HEAD_DIM = 256
PARTIAL_FLOATS = 1 << 20  # room for the attention of a few rows to a long context, by segment
NO_MATRIX = Words(*[0] * 13)


class CpuKernels(Kernels[PackedMatrix]):
    def __init__(self, library: Library, threads: int, allow_low_precision: bool) -> None:
        self.name, self.threads = library.name, threads
        self.has_bfloat16_dot = library.name.endswith("bf16")
        self._library = library
        self._allow_low_precision = allow_low_precision
        self._has_rounded_products = False
        self._update_dtype = torch.float16 if allow_low_precision else torch.float32
        self._slabs = Slabs()
        self._partials = torch.empty(PARTIAL_FLOATS, dtype=torch.float32)
        self._recording: Recording | None = None
        self._borrows_threads = False

    def share_threads_with_torch(self) -> None:
        self._borrows_threads = True

    def stepping(self) -> AbstractContextManager[None]:
        # PyTorch's idle threads spin for milliseconds after each operation, on the cores that the kernels need next.
        shares = self._borrows_threads and openmp.parallel_region
        return openmp.ThreadLimit(self._library.usable_threads(self.threads) if shares else 1)

    def pack(
        self,
        weights: list[LazyTensor] | QuantisedWeight,
        bias: Tensor | None = None,
        activation: str = "identity",
        gated: bool = False,
    ) -> PackedMatrix:
        matrix = packing.pack(weights, bias, activation, gated, self._library.lanes, self._slabs.zeros)
        self._has_rounded_products |= self._allow_low_precision and matrix.code >= DTYPE_CODES[torch.bfloat16]
        return matrix

    def attention_dtype(self, usual: torch.dtype) -> torch.dtype:
        # Where products round their inputs anyway, the bfloat16 dot product adds little error to attention.
        return torch.bfloat16 if self._has_rounded_products and self.has_bfloat16_dot else usual

    def lookup(self, matrix: PackedMatrix, ids: list[int]) -> Tensor:
        out, program = np.empty((len(ids), matrix.depth), np.float32), Program()
        program.add(Kernel.LOOKUP, len(ids), matrix.fields, np.array(ids, np.int64), out)
        self._library.run(program, 1)  # alone, so that it never waits for a step to give up the pool
        return torch.from_numpy(out)

    # Each token's pass evicts everything from the CPU's caches, and NumPy has less code to fetch again.
    def take_rows(self, table: Tensor, rows: list[int]) -> Tensor:
        return torch.from_numpy(table.numpy().take(rows, axis=0))

    def put_rows(self, table: Tensor, rows: list[int], values: Tensor) -> None:
        table.numpy()[rows] = values.numpy()

    def linear(
        self,
        x: Tensor,
        matrix: PackedMatrix,
        residual: Tensor | None = None,
        out: Tensor | None = None,
        added: Tensor | None = None,
    ) -> Tensor:
        rows = x.shape[0]
        out, staging = self._buffer(rows, matrix.width) if out is None else out, self._buffer(rows, matrix.staged_depth)
        places = x, matrix.depth, staging, out, matrix.width
        self.call(Kernel.LINEAR, rows, matrix.fields, self._allow_low_precision, *places, added, residual)
        return out

    def grouped_matmul(
        self, x: Tensor, matrices: Sequence[PackedMatrix | None], choices: Tensor, width: int, split: bool = False
    ) -> Tensor:
        rows, top_k = len(x), choices.numel() // len(x)
        out = self._buffer(rows, top_k * width)
        staging = self._buffer(rows, max((matrix.staged_depth for matrix in matrices if matrix), default=1))
        places = Words(
            self._allow_low_precision, x, x.shape[1] // (top_k if split else 1), staging, out, width, None, None
        )
        program = Program() if self._recording is None else self._recording.program
        for choice, matrix in enumerate([None, *matrices], -1):
            fields = NO_MATRIX if matrix is None else matrix.fields
            program.add(Kernel.LINEAR, rows, fields, places, choices, top_k, choice, split)
        if self._recording is None:
            self._run(program)
        return out

    def pack_update(self, parts: Sequence[LowRank]) -> Words:
        return lora.pack(parts, self._library.lanes, self._update_dtype)

    def low_rank(self, x: Tensor, updates: Sequence[Words | None], choices: Tensor | None, width: int) -> Tensor:
        out = self._buffer(len(x), width)
        places = x, x.shape[1], out, width, self._update_dtype, choices
        for first in range(0, len(updates), lora.UPDATES_A_CALL):
            own = [update or lora.NO_UPDATE for update in updates[first : first + lora.UPDATES_A_CALL]]
            self.call(Kernel.LOW_RANK, len(x), *places, first, len(own), *own)
        return out

    def route(self, logits: Tensor, top_k: int, normalise: bool) -> tuple[Tensor, Tensor]:
        rows, count = logits.shape
        choices, shares = self._buffer(rows, top_k, torch.int32), self._buffer(rows, top_k)
        self.call(Kernel.ROUTE, rows, logits, count, top_k, normalise, choices, shares)
        return choices, shares

    def moe_combine(self, x: Tensor, shares: Tensor, residual: Tensor | None = None) -> Tensor:
        rows, top_k = shares.shape
        out = self._buffer(rows, x.shape[1] // top_k)
        self.call(Kernel.BLEND, rows, x, out.shape[1], shares, top_k, residual, out)
        return out

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, residual: Tensor | None = None
    ) -> Tensor:
        rows, width = x.shape
        out = self._buffer(rows, width)
        self.call(Kernel.NORM, rows, x, width, weight, bias, float(epsilon), residual, out)
        return out

    def add_rows(self, x: Tensor, table: Tensor, indices: Tensor) -> Tensor:
        rows, width = x.shape
        out = self._buffer(rows, width)
        self.call(Kernel.ADD_ROWS, rows, x, width, table, indices, out)
        return out

    def rotary_angles(self, positions: Tensor, frequencies: Tensor, scale: float = 1) -> Tensor:
        out = self._buffer(len(positions), 2 * len(frequencies))
        self.call(Kernel.ROTARY_ANGLES, len(positions), positions, frequencies, len(frequencies), float(scale), out)
        return out

    def attention(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        heads: AttentionSpec,
        cache: Tensor,
        batch: Batch,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        if heads.dim > MAX_HEAD_DIM:
            raise CheckpointError(
                f"The native kernels take heads of up to {MAX_HEAD_DIM} dimensions, and this model's have "
                f"{heads.dim}: set SPANWISE_KERNELS=portable."
            )
        out = self._buffer(len(qkv), heads.queries * heads.dim)
        sizes = heads.queries, heads.keys, heads.dim, float(heads.scale), heads.window, float(heads.softcap)
        turning = angles, 0 if angles is None else angles.shape[1]
        norming = (None, 0) if norms is None else (norms.weights, float(norms.epsilon))
        storage = cache, cache.dtype, self._allow_low_precision, cache.stride(0)
        paging = batch.indices, batch.visible, batch.tables, batch.pages, self._partials, PARTIAL_FLOATS
        self.call(Kernel.ATTENTION, len(qkv), qkv, *turning, *norming, *sizes, *storage, *paging, out)
        return out

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        rows, vocabulary = logits.shape
        tokens = np.empty(rows, np.int64)
        self.call(Kernel.SAMPLE, rows, logits, vocabulary, np.array(draws, np.float64), tokens)
        drawn: list[int] = tokens.tolist()
        return drawn

    def score(self, logits: Tensor, ids: Tensor, top: int, normalise: bool) -> tuple[Tensor, Tensor, Tensor]:
        rows, given = ids.shape
        ids = torch.nn.functional.pad(ids, (0, top))
        values, ranks = self._buffer(rows, given + top), torch.empty_like(ids)
        self.call(Kernel.SCORE, rows, logits, logits.shape[1], given, top, normalise, ids, values, ranks)
        return ids, values, ranks

    def exchange(self, x: Tensor, edit: Callable[[Tensor], None]) -> Tensor:
        if self._recording is None:
            return super().exchange(x, edit)
        self._recording.exchange(x, edit)
        return x

    def compile(self, forward: Forward, width: int, max_rows: int) -> Forward:
        x = torch.empty(max_rows, width, dtype=torch.float32)
        batch = Batch(*(torch.empty(max_rows, dtype=torch.int32) for _ in Batch._fields))
        recording = Recording([x, *batch])
        try:
            self._recording = recording
            outputs = forward(x, batch)
        finally:
            self._recording = None
        recording.finish()

        def replay(rows: Tensor, batch: Batch) -> list[Tensor]:
            recording.replay([rows, *batch], self._run)
            return [rows if output is x else output[: rows.shape[0]] for output in outputs]

        return replay

    def call(self, kernel: Kernel, rows: int, *arguments: Argument) -> None:
        """Runs a kernel now, or adds it to the forward pass being recorded."""
        program = Program() if self._recording is None else self._recording.program
        program.add(kernel, rows, *arguments)
        if self._recording is None:
            self._run(program)

    def _run(self, program: Program) -> None:
        self._library.run(program, self.threads, self._borrows_threads)

    def _buffer(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if self._recording is None:
            return torch.from_numpy(np.empty((rows, width), np.float32 if dtype is torch.float32 else np.int32))
        return self._recording.buffer(rows, width, dtype)
