"""The kernel interface in Triton."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from cachetools import LRUCache

from spanwise.core.readout import Draw, LogitEdit
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight
from spanwise.kernels.interface import (
    NO_TERMS,
    AttentionSpec,
    Batch,
    DeltaNetSpec,
    DeltaNetWeights,
    Forward,
    HeadNorms,
    PagedKV,
    RecurrentState,
    RotaryAxes,
    RowEdits,
    ScoreTerms,
)
from spanwise.kernels.logit_edits import LogitEdits, draw_table
from spanwise.kernels.torch_backend import TorchKernels, tensor_of, to_device, to_device_together
from spanwise.kernels.triton import (
    attention,
    attention_maps,
    graphs,
    grouped,
    heads,
    linear,
    packing,
    recurrent,
    rows,
    sampling,
)
from spanwise.kernels.triton.deferred import Deferred, DeferredRows
from spanwise.kernels.triton.logits import adjust, guide
from spanwise.kernels.triton.packing import DeviceMatrix

KEPT_TABLES = 8192  # several passes' worth: a capture must find those that the pass before it made


class TritonKernels(TorchKernels[DeviceMatrix]):
    """If `invariant`, results are bit-identical whatever the batch. If not, larger matmuls go to cuBLAS."""

    name = "triton"

    def __init__(self, device: torch.device, threads: int, allow_low_precision: bool, invariant: bool = True) -> None:
        super().__init__(device, threads)
        self._exact, self._invariant = not allow_low_precision, invariant
        self._tables: LRUCache[tuple[int, ...], list[grouped.Table]] = LRUCache(KEPT_TABLES)
        self._captured_tables: list[list[grouped.Table]] | None = None

    def pack(
        self,
        weights: list[LazyTensor] | QuantisedWeight,
        bias: Array | None = None,
        activation: str = "identity",
        gated: bool = False,
    ) -> DeviceMatrix:
        return packing.pack(weights, bias, activation, gated, self.device)

    def repack(
        self,
        matrix: DeviceMatrix,
        weights: list[LazyTensor] | QuantisedWeight,
        bias: Array | None = None,
        activation: str = "identity",
        gated: bool = False,
    ) -> DeviceMatrix:
        packed = self.pack(weights, bias, activation, gated)
        return matrix if packing.overwrite(matrix, packed) else packed

    def pack_into(self, weights: Array, into: DeviceMatrix) -> None:
        into.values[: into.outputs, : into.inputs] = to_device(weights, self.device)

    def lookup(self, matrix: DeviceMatrix, ids: list[int], scale: float = 1) -> Buffer:
        upload = functools.partial(to_device, device=self.device)
        return DeferredRows(np.array(ids, np.int32), upload, functools.partial(linear.lookup, matrix, scale))

    def linear(
        self,
        x: Buffer,
        matrix: DeviceMatrix,
        residual: Buffer | None = None,
        out: Buffer | None = None,
        added: Buffer | None = None,
    ) -> Buffer:
        out = Buffer(x.array.new_empty(len(x), matrix.width)) if out is None else out
        linear.linear(x.array, matrix, tensor_of(added), tensor_of(residual), out.array, self._exact, self._invariant)
        return out

    def grouped_matmul(
        self, x: Buffer, matrices: Sequence[DeviceMatrix], choices: Buffer, width: int, split: bool = False
    ) -> Buffer:
        key = tuple(matrix.serial for matrix in matrices)
        if (tables := self._tables.get(key)) is None:
            tables = self._tables[key] = grouped.tables_of(matrices, self.device)
        if self._captured_tables is not None:
            self._captured_tables.append(tables)
        return Buffer(grouped.grouped_matmul(x.array, matrices, tables, choices.array, width, split, self._exact))

    def route(self, logits: Buffer, top_k: int, normalise: bool, scales: Buffer | None = None) -> tuple[Buffer, Buffer]:
        choices, routing_weights = rows.route(logits.array, top_k, normalise, tensor_of(scales))
        return Buffer(choices), Buffer(routing_weights)

    def moe_combine(self, x: Buffer, routing_weights: Buffer, residual: Buffer | None = None) -> Buffer:
        return Buffer(rows.moe_combine(x.array, routing_weights.array, tensor_of(residual)))

    def norm(
        self, x: Buffer, weight: Buffer, bias: Buffer | None, epsilon: float, residual: Buffer | None = None
    ) -> Buffer:
        return Buffer(rows.norm(x.array, weight.array, tensor_of(bias), epsilon, tensor_of(residual)))

    def elementwise(
        self,
        x: Buffer,
        activation: str = "identity",
        times: Buffer | None = None,
        plus: Buffer | None = None,
        scale: float = 1,
        factor: float = 1,
        out: Buffer | None = None,
    ) -> Buffer:
        out = Buffer(torch.empty_like(x.array)) if out is None else out
        rows.elementwise(x.array, activation, tensor_of(times), tensor_of(plus), scale, factor, out.array)
        return out

    def steer(self, x: Buffer, layer: int, edits: RowEdits) -> Buffer:
        return Buffer(rows.steer(x.array, layer, edits))

    def rotary_angles(
        self, positions: Buffer, frequencies: Buffer, scale: float = 1, axes: RotaryAxes | None = None
    ) -> Buffer:
        return Buffer(rows.rotary_angles(positions.array, frequencies.array, scale, axes))

    def write_kv(
        self, qkv: Buffer, angles: Buffer | None, spec: AttentionSpec, kv: PagedKV, norms: HeadNorms | None = None
    ) -> None:
        heads.prepare_heads(qkv.array, angles, spec, kv, norms, None, writes=True)

    def attend(
        self,
        qkv: Buffer,
        angles: Buffer | None,
        spec: AttentionSpec,
        kv: PagedKV,
        norms: HeadNorms | None = None,
        terms: ScoreTerms = NO_TERMS,
    ) -> Buffer:
        queries = heads.query_buffer(qkv.array, spec, kv, self._exact)
        heads.prepare_heads(qkv.array, angles, spec, kv, norms, queries, writes=False)
        return Buffer(attention.attend(queries, spec, kv, terms, self._exact))

    def attention_map(
        self,
        qkv: Buffer,
        angles: Buffer | None,
        spec: AttentionSpec,
        kv: PagedKV,
        length: int,
        norms: HeadNorms | None = None,
        terms: ScoreTerms = NO_TERMS,
    ) -> Buffer:
        queries = heads.query_buffer(qkv.array, spec, kv, exact=True)
        heads.prepare_heads(qkv.array, angles, spec, kv, norms, queries, writes=False)
        return Buffer(attention_maps.attention_map(queries, spec, kv, length, terms))

    def causal_conv(self, x: Buffer, weight: Buffer, bias: Buffer | None, state: RecurrentState) -> Buffer:
        return Buffer(recurrent.causal_conv(x.array, weight.array, tensor_of(bias), state))

    def gated_delta_net(
        self, qkvz: Buffer, gates: Buffer, spec: DeltaNetSpec, weights: DeltaNetWeights, state: RecurrentState
    ) -> Buffer:
        return Buffer(recurrent.gated_delta_net(qkvz.array, gates.array, spec, weights, state))

    def guide_logits(self, logits: Buffer, negative: Buffer, scales: Array) -> None:
        guide(logits.array, negative.array, to_device(scales, self.device))

    def adjust_logits(self, logits: Buffer, edits: Sequence[LogitEdit]) -> None:
        adjust(logits.array, to_device_together(LogitEdits.of(edits), self.device))

    def sample(self, logits: Buffer, draws: list[Draw]) -> list[int]:
        return sampling.sample(logits.array, to_device(draw_table(draws), self.device))

    def adjust_and_sample(self, logits: Buffer, edits: Sequence[LogitEdit], draws: list[Draw]) -> list[int]:
        if not edits:
            return self.sample(logits, draws)
        *fields, settings = to_device_together([*LogitEdits.of(edits), draw_table(draws)], self.device)
        adjust(logits.array, fields)
        return sampling.sample(logits.array, settings)

    def score(self, logits: Buffer, ids: Array, top: int, normalise: bool) -> tuple[Array, Array, Array]:
        found, values, ranks = sampling.score(logits.array, self._indices(ids), top, normalise)
        return found.numpy(), values.numpy(), ranks.numpy()

    def with_exact_attention(self) -> "TritonKernels":
        return type(self)(self.device, self.threads, allow_low_precision=False)

    def batch(self, embeddings: Buffer, columns: Mapping[str, Array], page_table: Array) -> Batch:
        parts = [page_table, *columns.values()]
        upload = functools.cache(functools.partial(to_device_together, parts, self.device))
        table, *rest = (Deferred(part, lambda at=at: upload()[at]) for at, part in enumerate(parts))  # type: ignore[misc]
        return Batch(embeddings, dict(zip(columns, rest, strict=True)), table)

    def compile(self, forward: Forward, width: int, padding: Mapping[str, int], max_rows: int) -> Forward:
        if not self.on_gpu:
            return forward
        capture, held = graphs.CudaCapture(self.device), list[list[grouped.Table]]()

        def capture_holding_tables(work: graphs.Work) -> graphs.Work:
            """A graph has their addresses, so they must last as long as it does."""
            self._captured_tables = held
            try:
                return capture(work)
            finally:
                self._captured_tables = None

        return graphs.Graphs(forward, width, padding, max_rows, self.device, capture_holding_tables)
