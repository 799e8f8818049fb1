"""The kernel interface on a compiled library, over NumPy arrays.

Results are bit-identical whatever the batch or thread count. csrc/declarations.h names each kernel's fields.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from spanwise.core.errors import CheckpointError
from spanwise.core.readout import Draw, LogitEdit
from spanwise.kernels import openmp
from spanwise.kernels.buffer import Buffer, RecordedBuffer, values_of
from spanwise.kernels.cpu import lora, packing
from spanwise.kernels.cpu.library import Library
from spanwise.kernels.cpu.packing import PackedMatrix
from spanwise.kernels.cpu.program import Program, Words
from spanwise.kernels.cpu.recording import Recording
from spanwise.kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, Array, DType, name_of
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight
from spanwise.kernels.interface import (
    NO_TERMS,
    AttentionSpec,
    Batch,
    DeltaNetSpec,
    DeltaNetWeights,
    Forward,
    HeadNorms,
    Kernels,
    LoRASlots,
    LowRank,
    PagedKV,
    RecurrentState,
    RotaryAxes,
    RowEdits,
    ScoreTerms,
)
from spanwise.kernels.logit_edits import LogitEdits, draw_table
from spanwise.kernels.memory import MatrixAllocator, SlabAllocator, aligned_empty, lazy_zeros

if TYPE_CHECKING:
    from torch import Tensor

MAX_HEAD_DIM = 512
PARTIAL_FLOATS = 1 << 20  # room for the attention of a few rows to a long context, by segment


class CpuKernels(Kernels[PackedMatrix]):
    """Each method fills in one native call, which runs at once or, within `compile`, joins the recording."""

    has_native_formats = True

    def __init__(
        self, library: Library, threads: int, allow_low_precision: bool, prefer_bfloat16: bool = False
    ) -> None:
        self.name, self.threads = library.name, threads
        self.has_bfloat16_dot = library.name.endswith(("bf16", "amx"))
        self.all_bfloat16 = prefer_bfloat16 and self.has_bfloat16_dot  # elsewhere, rounding would gain nothing
        self._library, self._allow_low_precision = library, allow_low_precision
        self._lora_dtype = FLOAT16 if allow_low_precision else FLOAT32
        self._slabs, self._partials = SlabAllocator(), aligned_empty((PARTIAL_FLOATS,), FLOAT32)
        self._recording: Recording | None = None
        self._borrows_threads = False

    def upload(self, values: Array | Tensor) -> Buffer:
        return Buffer(np.ascontiguousarray(values if isinstance(values, np.ndarray) else values.cpu().numpy()))

    def download(self, buffer: Buffer) -> Array:
        values: Array = values_of(buffer)
        return values

    def as_tensor(self, buffer: Buffer) -> Tensor:
        from spanwise.kernels.torch_arrays import to_tensor

        return to_tensor(values_of(buffer))

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Buffer:
        return Buffer(lazy_zeros(shape, dtype))

    def view(self, memory: Buffer, stride: int, offset: int, shape: tuple[int, ...], dtype: DType) -> Buffer:
        part = memory.array.reshape(-1, stride)[:, offset : offset + math.prod(shape) * dtype.itemsize]
        return Buffer(part.view(dtype).reshape(len(part), *shape))

    def copy(self, source: Buffer, destination: Buffer) -> None:
        np.copyto(values_of(destination), values_of(source))

    def concat(self, parts: Sequence[Buffer], axis: int = 0) -> Buffer:
        return Buffer(np.concatenate([values_of(part) for part in parts], axis))

    def take_rows(self, table: Buffer, rows: Sequence[int] | Array) -> Buffer:
        return Buffer(values_of(table)[_row_index(table, rows)])

    def put_rows(self, table: Buffer, rows: Sequence[int] | Array, values: Buffer) -> None:
        values_of(table)[_row_index(table, rows)] = values_of(values)

    def trim_memory(self) -> None:
        self._slabs = SlabAllocator()

    def convert(self, weights: Array, out: Array) -> None:
        dtypes = {"input_dtype": name_of(weights.dtype), "output_dtype": name_of(out.dtype)}
        self._library.call("Convert", self.threads, rows=out.size, input=weights, output=out, **dtypes)

    def sum_squares(self, weights: Array) -> Array:
        out, source = np.empty(len(weights), FLOAT32), {"dtype": name_of(weights.dtype), "width": weights.shape[1]}
        self._library.call(
            "SumSquares", self.threads, rows=len(out), input=np.ascontiguousarray(weights), output=out, **source
        )
        return out

    def pack(
        self,
        weights: list[LazyTensor] | QuantisedWeight,
        bias: Array | None = None,
        activation: str = "identity",
        gated: bool = False,
    ) -> PackedMatrix:
        return self._pack(weights, bias, activation, gated, MatrixAllocator(self._slabs))

    def repack(
        self,
        matrix: PackedMatrix,
        weights: list[LazyTensor] | QuantisedWeight,
        bias: Array | None = None,
        activation: str = "identity",
        gated: bool = False,
    ) -> PackedMatrix:
        packed = self._pack(weights, bias, activation, gated, MatrixAllocator(self._slabs, matrix.arrays))
        return matrix if packing.overwrite(matrix, packed) else packed

    def pack_lora(self, parts: Sequence[LowRank]) -> Words:
        return lora.pack(parts, self._library, self._lora_dtype)

    def lora_slots(self, count: int, in_features: int, out_features: int, updates: Sequence[Any]) -> LoRASlots:
        def apply(x: Buffer, slots: Words, slot_ids: Buffer | int) -> Buffer:
            out = self._buffer(len(x), out_features)
            sizes = {"rows": len(x), "in_features": in_features, "out_features": out_features}
            choice = {"slot" if isinstance(slot_ids, int) else "slot_ids": slot_ids}
            self.call("Lora", input=x, output=out, dtype=self._lora_dtype.name, slots=slots, **sizes, **choice)
            return out

        return lora.SlotTable(self._library.schema, count, apply)

    def attention_dtype(self, usual: DType, arithmetic: Collection[str]) -> DType:
        # Where matmuls round their inputs anyway, the bfloat16 dot product adds little error to attention.
        rounds = self._allow_low_precision and any(name not in ("float32", "float16") for name in arithmetic)
        return BFLOAT16 if rounds and self.has_bfloat16_dot else usual

    def lookup(self, matrix: PackedMatrix, ids: list[int], scale: float = 1) -> Buffer:
        out, (fields,) = np.empty((len(ids), matrix.in_features), FLOAT32), matrix.segments
        # On one thread, so that it never waits for a step to give up the pool.
        self._library.call("Lookup", 1, rows=len(ids), matrix=fields, ids=np.array(ids, np.int64), output=out)
        if scale != 1:
            out *= np.float32(scale)
        return Buffer(out)

    def linear(
        self,
        x: Buffer,
        matrix: PackedMatrix,
        residual: Buffer | None = None,
        out: Buffer | None = None,
        added: Buffer | None = None,
    ) -> Buffer:
        rows = len(x)
        out = self._buffer(rows, matrix.out_features) if out is None else out
        staging = self._buffer(rows, matrix.staged_features)
        for index, segment in enumerate(matrix.segments):
            self.call(
                "Linear",
                rows=rows,
                matrix=segment,
                allow_low_precision=self._allow_low_precision,
                input=x,
                input_stride=matrix.in_features,
                staging=staging,
                output=out,
                output_stride=matrix.out_features,
                added=added,
                added_stride=matrix.rows,
                residual=residual if index >= matrix.first_final else None,
            )
        return out

    def grouped_matmul(
        self, x: Buffer, matrices: Sequence[PackedMatrix], choices: Buffer, width: int, split: bool = False
    ) -> Buffer:
        rows, top_k = len(x), choices.width
        out, segments = self._buffer(rows, top_k * width), [matrix.segments for matrix in matrices]
        self.call(
            "GroupedMatmul",
            rows=rows,
            matrices=Words.joined([segment for own in segments for segment in own]),
            first_segments=np.cumsum([0, *map(len, segments)], dtype=INT32),
            experts=len(matrices),
            allow_low_precision=self._allow_low_precision,
            input=x,
            input_stride=x.width // (top_k if split else 1),
            staged_features=max(matrix.staged_features for matrix in matrices),
            output=out,
            width=width,
            choices=choices,
            top_k=top_k,
            split=split,
        )
        return out

    def route(self, logits: Buffer, top_k: int, normalise: bool, scales: Buffer | None = None) -> tuple[Buffer, Buffer]:
        choices, weights = self._buffer(len(logits), top_k, INT32), self._buffer(len(logits), top_k)
        sizes = {"rows": len(logits), "count": logits.width, "top_k": top_k, "normalise": normalise}
        self.call("Route", logits=logits, scales=scales, choices=choices, routing_weights=weights, **sizes)
        return choices, weights

    def moe_combine(self, x: Buffer, routing_weights: Buffer, residual: Buffer | None = None) -> Buffer:
        top_k = routing_weights.width
        operands = {"routing_weights": routing_weights, "top_k": top_k, "residual": residual}
        return self._map_rows("MoeCombine", x, x.width // top_k, **operands)

    def norm(
        self, x: Buffer, weight: Buffer, bias: Buffer | None, epsilon: float, residual: Buffer | None = None
    ) -> Buffer:
        return self._map_rows("Norm", x, x.width, weight=weight, bias=bias, epsilon=epsilon, residual=residual)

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
        operands = {"activation": activation, "times": times, "plus": plus, "scale": scale, "factor": factor}
        return self._map_rows("Elementwise", x, x.width, out, **operands)

    def take_columns(self, x: Buffer, start: int, stop: int) -> Buffer:
        return self._map_rows("TakeColumns", x, stop - start, input_stride=x.width, first=start)

    def add_rows(self, x: Buffer, table: Buffer, indices: Buffer) -> Buffer:
        return self._map_rows("AddRows", x, x.width, table=table, indices=indices)

    def steer(self, x: Buffer, layer: int, edits: RowEdits) -> Buffer:
        return self._map_rows("Steer", x, x.width, layer=layer, **edits._asdict())

    def rotary_angles(
        self, positions: Buffer, frequencies: Buffer, scale: float = 1, axes: RotaryAxes | None = None
    ) -> Buffer:
        out = self._buffer(len(positions), 2 * len(frequencies))
        fields: dict[str, Any] = {"rows": len(positions), "count": len(frequencies), "scale": scale}
        if axes is not None:
            fields |= {"heights": axes.heights, "widths": axes.widths, "axes": axes.choices}
        self.call("RotaryAngles", positions=positions, frequencies=frequencies, output=out, **fields)
        return out

    def write_kv(
        self, qkv: Buffer, angles: Buffer | None, spec: AttentionSpec, kv: PagedKV, norms: HeadNorms | None = None
    ) -> None:
        self.call("WriteKv", rows=len(qkv), inputs=self._attention_inputs(qkv, angles, spec, kv, norms))

    def attend(
        self,
        qkv: Buffer,
        angles: Buffer | None,
        spec: AttentionSpec,
        kv: PagedKV,
        norms: HeadNorms | None = None,
        terms: ScoreTerms = NO_TERMS,
    ) -> Buffer:
        out = self._buffer(len(qkv), spec.num_heads * spec.head_dim)
        self.call(
            "Attend",
            rows=len(qkv),
            inputs=self._attention_inputs(qkv, angles, spec, kv, norms),
            allow_low_precision=self._allow_low_precision,
            partials=self._partials,
            partial_floats=len(self._partials),
            output=out,
            **_score_fields(spec, kv, terms),
        )
        return out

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
        out = self._buffer(len(qkv), spec.num_heads * length)
        inputs = self._attention_inputs(qkv, angles, spec, kv, norms)
        self.call(
            "AttentionMap", rows=len(qkv), inputs=inputs, length=length, output=out, **_score_fields(spec, kv, terms)
        )
        return out

    def causal_conv(self, x: Buffer, weight: Buffer, bias: Buffer | None, state: RecurrentState) -> Buffer:
        operands = {"kernel_size": len(weight), "weight": weight, "bias": bias, "state": self._recurrent_state(state)}
        return self._map_rows("CausalConv", x, x.width, **operands)

    def gated_delta_net(
        self, qkvz: Buffer, gates: Buffer, spec: DeltaNetSpec, weights: DeltaNetWeights, state: RecurrentState
    ) -> Buffer:
        out = self._buffer(len(qkvz), spec.num_value_heads * spec.value_dim)
        operands = {"input": qkvz, "gates": gates, "state": self._recurrent_state(state), "output": out}
        self.call("GatedDeltaNet", rows=len(qkvz), **operands, **asdict(spec), **weights._asdict())
        return out

    def exchange(self, x: Buffer, edit: Callable[[Buffer], None]) -> Buffer:
        if self._recording is None:
            return super().exchange(x, edit)
        self._recording.exchange(x, edit)
        return x

    def compile(self, forward: Forward, width: int, padding: Mapping[str, int], max_rows: int) -> Forward:
        x = RecordedBuffer(np.empty((max_rows, width), FLOAT32))
        page_table, *columns = (RecordedBuffer(np.empty(max_rows, INT32)) for _ in range(1 + len(padding)))
        recording = Recording(self._library.schema, [x, page_table, *columns])
        try:
            self._recording = recording
            outputs = forward(Batch(x, dict(zip(padding, columns, strict=True)), page_table))
        finally:
            self._recording = None
        recording.finish()

        def replay(batch: Batch) -> list[Buffer]:
            recording.replay(
                [batch.embeddings, batch.page_table, *[batch.columns[name] for name in padding]], self._run
            )
            rows = len(batch.embeddings)
            return [batch.embeddings if output is x else Buffer(output.array[:rows]) for output in outputs]

        return replay

    def guide_logits(self, logits: Buffer, negative: Buffer, scales: Array) -> None:
        self.call(
            "GuideLogits", rows=len(logits), logits=logits, negative=negative, vocab_size=logits.width, scales=scales
        )

    def adjust_logits(self, logits: Buffer, edits: Sequence[LogitEdit]) -> None:
        fields = LogitEdits.of(edits)._asdict()
        fields |= {"index": fields["rows"], "rows": len(edits), "mask_bytes": fields["masks"].shape[1]}
        self.call("AdjustLogits", logits=logits, vocab_size=logits.width, **fields)

    def sample(self, logits: Buffer, draws: list[Draw]) -> list[int]:
        tokens, settings = np.empty(len(draws), np.int64), draw_table(draws)
        self.call("Sample", rows=len(draws), logits=logits, vocab_size=logits.width, draws=settings, tokens=tokens)
        drawn: list[int] = tokens.tolist()
        return drawn

    def score(self, logits: Buffer, ids: Array, top: int, normalise: bool) -> tuple[Array, Array, Array]:
        rows, given = ids.shape
        ids = np.concatenate([ids, np.empty((rows, top), np.int64)], axis=1)
        values, ranks = np.empty(ids.shape, FLOAT32), np.empty_like(ids)
        sizes = {"rows": rows, "vocab_size": logits.width, "given": given, "top": top}
        self.call("Score", logits=logits, normalise=normalise, ids=ids, values=values, ranks=ranks, **sizes)
        return ids, values, ranks

    def share_threads_with_torch(self) -> None:
        openmp.limit_torch_threads(self.threads)
        self._borrows_threads = True

    def stepping(self) -> AbstractContextManager[None]:
        # PyTorch's idle threads spin for milliseconds after each operation, on the cores that the kernels need next.
        shares = self._borrows_threads and openmp.parallel_region()
        return openmp.ThreadLimit(self._library.usable_threads(self.threads) if shares else 1)

    def call(self, kernel: str, /, **fields: Any) -> None:
        """Runs a kernel now, or adds it to the forward pass that is being recorded."""
        (program := self._program()).add(kernel, fields)
        if self._recording is None:
            self._run(program)

    def _pack(
        self,
        weights: list[LazyTensor] | QuantisedWeight,
        bias: Array | None,
        activation: str,
        gated: bool,
        memory: MatrixAllocator,
    ) -> PackedMatrix:
        if self.all_bfloat16 and isinstance(weights, list):
            weights = [part if part.blocks or part.rounding else part.narrowed() for part in weights]
        return packing.pack(weights, bias, activation, gated, self._library, self.threads, memory)

    def _map_rows(self, kernel: str, x: Buffer, width: int, out: Buffer | None = None, /, **fields: Any) -> Buffer:
        """Calls a kernel that makes a row of `width` from each row of `x`."""
        out = self._buffer(len(x), width) if out is None else out
        self.call(kernel, rows=len(x), input=x, width=width, output=out, **fields)
        return out

    def _attention_inputs(
        self, qkv: Buffer, angles: Buffer | None, spec: AttentionSpec, kv: PagedKV, norms: HeadNorms | None
    ) -> Words:
        if spec.head_dim > MAX_HEAD_DIM:
            raise CheckpointError(
                f"The native kernels take heads of up to {MAX_HEAD_DIM} dimensions, and this model's have "
                f"{spec.head_dim}: set SPANWISE_KERNELS=portable."
            )
        return self._library.schema.struct(
            "AttentionInputs",
            qkv=qkv,
            row_width=qkv.width,
            angles=angles,
            rotary_dim=0 if angles is None else angles.width,
            norms=None if norms is None else norms.weights,
            norms_values=norms is not None and norms.values,
            epsilon=None if norms is None else norms.epsilon,
            num_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            cache=kv.pages,
            dtype=name_of(kv.pages.array.dtype),
            page_stride=_stride(kv.pages),
            cache_positions=kv.cache_positions,
            page_offsets=kv.page_offsets,
            page_table=kv.page_table,
        )

    def _recurrent_state(self, state: RecurrentState) -> Words:
        _, heads, size = state.memory.array.shape
        layout = {"block_stride": _stride(state.memory), "heads_a_block": heads, "head_size": size}
        return self._library.schema.struct("RecurrentState", **state._asdict(), **layout)

    def _program(self) -> Program:
        return Program(self._library.schema) if self._recording is None else self._recording.program

    def _run(self, program: Program) -> None:
        self._library.run(program, self.threads, self._borrows_threads)

    def _buffer(self, rows: int, width: int, dtype: DType = FLOAT32) -> Buffer:
        """An uninitialised `[rows, width]` activation. While recording, it comes from the recording's arena."""
        if self._recording is None:
            return Buffer(np.empty((rows, width), dtype))
        return self._recording.buffer(rows, width, dtype)


def _score_fields(spec: AttentionSpec, kv: PagedKV, terms: ScoreTerms) -> dict[str, Any]:
    """The native call's fields that shape attention's scores: the scale, the mask, sinks and biases."""
    fields = {"scale": spec.scale, "window": spec.window, "lookahead": spec.lookahead, "softcap": spec.softcap}
    max_distance = None if terms.position_bias is None else terms.position_bias.width // 2
    return {**fields, **terms._asdict(), "context_lens": kv.context_lens, "max_distance": max_distance}


def _stride(buffer: Buffer) -> int:
    """The distance from one row to the next, in elements."""
    return int(buffer.array.strides[0] // buffer.array.itemsize)


def _row_index(table: Buffer, rows: Sequence[int] | Array) -> Any:
    return np.asarray(rows) if table.array.ndim == 2 else np.divmod(np.asarray(rows), table.array.shape[1])
