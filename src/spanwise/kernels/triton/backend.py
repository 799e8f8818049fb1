"""The kernel interface in Triton."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from spanwise.core.readout import Draw
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight
from spanwise.kernels.interface import AttentionSpec, Batch, Forward, HeadNorms, Kernels
from spanwise.kernels.triton import attention, graphs, grouped, linear, packing, rows, sampling
from spanwise.kernels.triton.launching import upload
from spanwise.kernels.triton.packing import DeviceMatrix

KEPT_TABLES = 8192  # several passes' worth: a capture must find those that the pass before it made


class TritonKernels(Kernels[DeviceMatrix]):
    """If `invariant`, results are bit-identical whatever the batch. If not, larger products go to cuBLAS."""

    name = "triton"

    def __init__(self, device: torch.device, threads: int, allow_low_precision: bool, invariant: bool = True) -> None:
        self.device, self.threads = device, threads
        self._exact, self._invariant = not allow_low_precision, invariant
        self._tables: LRUCache[tuple[int, ...], list[grouped.Table]] = LRUCache(KEPT_TABLES)
        self._captured_tables: list[list[grouped.Table]] | None = None

    def pack(
        self,
        weights: list[LazyTensor] | QuantisedWeight,
        bias: Tensor | None = None,
        activation: str = "identity",
        gated: bool = False,
    ) -> DeviceMatrix:
        return packing.pack(weights, bias, activation, gated, self.device)

    def lookup(self, matrix: DeviceMatrix, ids: list[int]) -> Tensor:
        return linear.lookup(matrix, self._indices(ids))

    def linear(
        self,
        x: Tensor,
        matrix: DeviceMatrix,
        residual: Tensor | None = None,
        out: Tensor | None = None,
        added: Tensor | None = None,
    ) -> Tensor:
        out = x.new_empty(len(x), matrix.width) if out is None else out
        linear.linear(x.contiguous(), matrix, _dense(added), _dense(residual), out, self._exact, self._invariant)
        return out

    def grouped_matmul(
        self, x: Tensor, matrices: Sequence[DeviceMatrix | None], choices: Tensor, width: int, split: bool = False
    ) -> Tensor:
        key = tuple(-1 if matrix is None else matrix.serial for matrix in matrices)
        if (tables := self._tables.get(key)) is None:
            tables = self._tables[key] = grouped.tables_of(matrices, self.device)
        if self._captured_tables is not None:
            self._captured_tables.append(tables)
        return grouped.grouped_matmul(x.contiguous(), matrices, tables, choices.contiguous(), width, split, self._exact)

    def route(self, logits: Tensor, top_k: int, normalise: bool) -> tuple[Tensor, Tensor]:
        return rows.route(logits.contiguous(), top_k, normalise)

    def moe_combine(self, x: Tensor, shares: Tensor, residual: Tensor | None = None) -> Tensor:
        return rows.moe_combine(x.contiguous(), shares.contiguous(), _dense(residual))

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, residual: Tensor | None = None
    ) -> Tensor:
        return rows.norm(x.contiguous(), weight, bias, epsilon, _dense(residual))

    def add_rows(self, x: Tensor, table: Tensor, indices: Tensor) -> Tensor:
        return x + table.index_select(0, indices)

    def rotary_angles(self, positions: Tensor, frequencies: Tensor, scale: float = 1) -> Tensor:
        return rows.rotary_angles(positions, frequencies, scale)

    def attention(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        heads: AttentionSpec,
        cache: Tensor,
        batch: Batch,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        return attention.attention(qkv.contiguous(), angles, heads, cache, batch, norms, self._exact)

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        return sampling.sample(logits, draws)

    def score(self, logits: Tensor, ids: Tensor, top: int, normalise: bool) -> tuple[Tensor, Tensor, Tensor]:
        return sampling.score(logits.contiguous(), ids.contiguous(), top, normalise)

    def with_exact_attention(self) -> "TritonKernels":
        return TritonKernels(self.device, self.threads, allow_low_precision=False)

    def batch(self, columns: list[list[int]]) -> Batch:
        joined = upload(np.fromiter(chain.from_iterable(columns), np.int32), self.device)
        return Batch(*joined.split([len(column) for column in columns]))

    def take_rows(self, table: Tensor, rows: list[int]) -> Tensor:
        return table.index_select(0, self._indices(rows))

    def put_rows(self, table: Tensor, rows: list[int], values: Tensor) -> None:
        table.index_copy_(0, self._indices(rows), values)

    def compile(self, forward: Forward, width: int, max_rows: int) -> Forward:
        if self.device.type != "cuda":
            return forward
        capture, held = graphs.CudaCapture(self.device), list[list[grouped.Table]]()

        def capture_holding_tables(work: graphs.Work) -> graphs.Work:
            """A graph has their addresses, so they must last as long as it does."""
            self._captured_tables = held
            try:
                return capture(work)
            finally:
                self._captured_tables = None

        return graphs.Graphs(forward, width, max_rows, self.device, capture_holding_tables)

    def _indices(self, values: list[int]) -> Tensor:
        return upload(np.array(values, np.int64), self.device)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
