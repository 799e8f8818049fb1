"""For each kernel, a trial: a call that is shaped as a real one, on random rows.

A trial keeps the real call's weights and settings, and writes to none of its arguments.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from spanwise.cache.specs import PAGE
from spanwise.core.readout import Draw, LogitEdit
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.interface import (
    NO_TERMS,
    AttentionSpec,
    HeadNorms,
    PagedKV,
    RecurrentState,
    RotaryAxes,
    RowEdits,
    ScoreTerms,
)
from spanwise.kernels.reference.backend import ReferenceKernels
from spanwise.kernels.triton.grouped import most_rows_in_small_tiles
from spanwise.kernels.triton.packing import DeviceMatrix

BATCHES = (300, 200, 100, 40, 9, 1)
"""Numbers of rows that reach every tile. Each batch is the end of the first."""
FEW_BATCHES = (8, 1)
ROUNDED, UNROUNDED = 2e-2, 1e-4


class Trial(NamedTuple):
    """One kernel's self-check, which `CheckedKernels` runs on both back ends."""

    run: Callable[[Any, int], Any]
    """`run(kernels, count)` calls it on the last `count` rows. The results' last rows belong to those."""
    tolerance: float
    """As a share of the largest value in a row, or of the rows' mean of that if it is more."""
    batches: tuple[int, ...]


class Trials:
    """Makes the `Trial` of each kernel, by a method with that kernel's name and arguments."""

    def __init__(self, reference: ReferenceKernels) -> None:
        self._reference, self._random, self._rows = reference, np.random.default_rng(0), BATCHES[0]

    def lookup(self, matrix: DeviceMatrix, ids: list[int], scale: float = 1) -> Trial:
        ids = self._random.integers(matrix.outputs, size=self._rows).tolist()
        return Trial(lambda on, count: on.lookup(matrix, ids[-count:], scale), UNROUNDED, FEW_BATCHES)

    def linear(
        self,
        x: Buffer,
        matrix: DeviceMatrix,
        residual: Buffer | None = None,
        out: Buffer | None = None,
        added: Buffer | None = None,
    ) -> Trial:
        x, residual, added = self._like(x), self._like(residual, 0.01), self._like(added, 0.01)  # or they would hide it
        return Trial(
            lambda on, n: on.linear(_last(x, n), matrix, _last(residual, n), None, _last(added, n)), ROUNDED, BATCHES
        )

    def grouped_matmul(
        self, x: Buffer, matrices: Sequence[DeviceMatrix], choices: Buffer, width: int, split: bool = False
    ) -> Trial:
        top_k = choices.array[0].numel()
        self._rows = max(self._rows, most_rows_in_small_tiles(len(matrices), top_k) + 1)
        x, order = self._like(x), self._random.random((self._rows, len(matrices))).argsort()
        choices, batches = self._integers(order[:, :top_k]), (self._rows, *BATCHES[1:])
        return Trial(
            lambda on, n: on.grouped_matmul(_last(x, n), matrices, _last(choices, n), width, split), ROUNDED, batches
        )

    def route(self, logits: Buffer, top_k: int, normalise: bool, scales: Buffer | None = None) -> Trial:
        logits = self._like(logits)
        return Trial(lambda on, n: on.route(_last(logits, n), top_k, normalise, scales), UNROUNDED, FEW_BATCHES)

    def moe_combine(self, x: Buffer, routing_weights: Buffer, residual: Buffer | None = None) -> Trial:
        operands = [self._like(each) for each in (x, routing_weights, residual)]
        return Trial(lambda on, n: on.moe_combine(*(_last(each, n) for each in operands)), UNROUNDED, FEW_BATCHES)

    def norm(
        self, x: Buffer, weight: Buffer, bias: Buffer | None, epsilon: float, residual: Buffer | None = None
    ) -> Trial:
        x, residual = self._like(x), self._like(residual)
        return Trial(
            lambda on, n: on.norm(_last(x, n), weight, bias, epsilon, _last(residual, n)), UNROUNDED, FEW_BATCHES
        )

    def elementwise(
        self,
        x: Buffer,
        activation: str = "identity",
        times: Buffer | None = None,
        plus: Buffer | None = None,
        scale: float = 1,
        factor: float = 1,
        out: Buffer | None = None,
    ) -> Trial:
        x, times, plus = (self._like(each) for each in (x, times, plus))
        return Trial(
            lambda on, n: on.elementwise(_last(x, n), activation, _last(times, n), _last(plus, n), 1.5, 0.75),
            UNROUNDED,
            FEW_BATCHES,
        )

    def steer(self, x: Buffer, layer: int, edits: RowEdits) -> Trial:
        """Every other row adds one vector and projects it out, or replaces itself with another."""
        x, factors = self._like(x), self._reference.upload(np.array([[1, 0.5, -0.01], [0, 2, 0]], np.float32))
        offsets, lists = self._integers(np.resize([0, -1, 4, -1], self._rows)), self._integers([2, 4, 0, 0, 2, 3, 1])
        return Trial(
            lambda on, n: on.steer(_last(x, n), 0, RowEdits(_last(x, 2), factors, _last(offsets, n), lists)),
            UNROUNDED,
            FEW_BATCHES,
        )

    def rotary_angles(
        self, positions: Buffer, frequencies: Buffer, scale: float = 1, axes: RotaryAxes | None = None
    ) -> Trial:
        places = [self._integers(self._random.integers(1 << 17, size=self._rows)) for _ in range(3)]

        def run(on: Any, count: int) -> Any:
            usual, heights, widths = (_last(each, count) for each in places)
            return on.rotary_angles(usual, frequencies, scale, axes and RotaryAxes(heights, widths, axes.choices))

        return Trial(run, UNROUNDED, FEW_BATCHES)

    def write_kv(
        self, qkv: Buffer, angles: Buffer | None, spec: AttentionSpec, kv: PagedKV, norms: HeadNorms | None = None
    ) -> Trial:
        qkv, angles, kv = self._like(qkv), self._angles(angles), self._cache(kv, [self._rows])

        def run(on: Any, count: int) -> Any:
            kv.pages.array.zero_()
            on.write_kv(_last(qkv, count), _last(angles, count), spec, _last_rows(kv, count), norms)
            written = self._reference.pages(kv, spec).read(kv.page_table.array, self._rows)
            return tuple(own.transpose(0, 1)[-count:] for own in written)

        return Trial(run, ROUNDED, FEW_BATCHES)

    def attend(
        self,
        qkv: Buffer,
        angles: Buffer | None,
        spec: AttentionSpec,
        kv: PagedKV,
        norms: HeadNorms | None = None,
        terms: ScoreTerms = NO_TERMS,
    ) -> Trial:
        """A prompt and a sequence of one row, so that both tiles run in the whole batch."""
        return self._attention("attend", [self._rows - 1, 1], qkv, angles, spec, kv, (), norms, terms)

    def attention_map(
        self,
        qkv: Buffer,
        angles: Buffer | None,
        spec: AttentionSpec,
        kv: PagedKV,
        length: int,
        norms: HeadNorms | None = None,
        terms: ScoreTerms = NO_TERMS,
    ) -> Trial:
        trial = self._attention("attention_map", [self._rows], qkv, angles, spec, kv, (self._rows,), norms, terms)
        return trial._replace(batches=FEW_BATCHES)

    def causal_conv(self, x: Buffer, weight: Buffer, bias: Buffer | None, state: RecurrentState) -> Trial:
        x = self._like(x)
        return self._recurrence(state, 1, lambda on, n, own: on.causal_conv(_last(x, n), weight, bias, own))

    def gated_delta_net(self, qkvz: Buffer, gates: Buffer, spec: Any, weights: Any, state: RecurrentState) -> Trial:
        qkvz, gates = self._like(qkvz), self._like(gates)
        return self._recurrence(
            state,
            spec.num_key_heads,
            lambda on, n, own: on.gated_delta_net(_last(qkvz, n), _last(gates, n), spec, weights, own),
        )

    def guide_logits(self, logits: Buffer, negative: Buffer, scales: Array) -> Trial:
        logits, negative = self._logits(logits), self._logits(negative)

        def run(on: Any, count: int) -> Any:
            on.guide_logits(own := _last(logits, count), _last(negative, count), np.full(count, 1.5, np.float32))
            return own

        return Trial(run, UNROUNDED, FEW_BATCHES)

    def adjust_logits(self, logits: Buffer, edits: Sequence[LogitEdit]) -> Trial:
        logits, ids = self._logits(logits), self._random.permutation(logits.width)[:2000].astype(np.int32)
        mask = self._random.integers(256, size=math.ceil(logits.width / 8), dtype=np.uint8)
        biases, seen = ((own, self._random.integers(3, size=len(own)).astype(np.float32)) for own in (ids[::2], ids))

        def run(on: Any, count: int) -> Any:
            edits = [LogitEdit(row, mask, [biases], seen, (1.3, 0.5, 0.25)) for row in range(count)]
            on.adjust_logits(own := _last(logits, count), edits)
            return own.array.clamp(min=-100)

        return Trial(run, UNROUNDED, FEW_BATCHES)

    def sample(self, logits: Buffer, draws: list[Draw]) -> Trial:
        settings = (0, 0, 1, 0), (1, 0, 1, 0.01), (1, 0, 0.9, 0), (0.7, 20, 0.8, 0)
        logits, draws = self._logits(logits), [Draw._make([*own, at]) for own in settings for at in (0.3, 0.8)]
        return Trial(lambda on, n: np.array(on.sample(_last(logits, n), draws[-n:])), UNROUNDED, FEW_BATCHES)

    def score(self, logits: Buffer, ids: Array, top: int, normalise: bool) -> Trial:
        logits, ids = self._logits(logits), self._random.integers(logits.width, size=(FEW_BATCHES[0], 2))
        return Trial(lambda on, n: on.score(_last(logits, n), ids[-n:], 1, normalise), UNROUNDED, FEW_BATCHES)

    def _attention(
        self,
        kernel: str,
        lengths: list[int],
        qkv: Buffer,
        angles: Buffer | None,
        spec: AttentionSpec,
        kv: PagedKV,
        further: tuple[int, ...],
        norms: HeadNorms | None,
        terms: ScoreTerms,
    ) -> Trial:
        """Scores are kept near 1, since rounding would otherwise change a softmax by more than the tolerance."""
        size = (spec.scale * math.sqrt(spec.head_dim)) ** -0.5
        qkv, angles, kv = self._like(qkv, size), self._angles(angles), self._cache(kv, lengths)
        norms = norms and norms._replace(weights=Buffer(torch.full_like(norms.weights.array, size)))
        if terms.position_bias is not None:
            terms = terms._replace(position_bias=self._floats(spec.num_heads, 2 * self._rows + 1))
        written = self._floats(self._rows, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim, size=size)
        self._reference.write_kv(written, angles, spec, kv, norms)

        def run(on: Any, count: int) -> Any:
            operands = _last(qkv, count), _last(angles, count), spec, _last_rows(kv, count)
            return getattr(on, kernel)(*operands, *further, norms, terms)

        return Trial(run, ROUNDED, BATCHES)

    def _recurrence(self, real: RecurrentState, heads: int, call: Callable[[Any, int, RecurrentState], Any]) -> Trial:
        """Each batch starts a sequence from one random state. The last row's state is kept, and compared."""
        rows, shape = FEW_BATCHES[0], real.memory.array.shape[1:]
        blocks = math.ceil(heads / shape[0])
        before, table = self._floats(blocks, *shape, size=0.1).array, self._integers(range(2 * blocks))
        reads = self._integers([0 if rows - row in FEW_BATCHES else -1 for row in range(rows)])
        writes = self._integers([-1] * (rows - 1) + [blocks])

        def run(on: Any, count: int) -> Any:
            memory = Buffer(torch.cat([before, torch.zeros_like(before)]))
            out = call(on, count, RecurrentState(memory, 0, _last(reads, count), _last(writes, count), table))
            return out, memory.array[blocks:].view(1, -1)

        return Trial(run, ROUNDED, FEW_BATCHES)

    def _cache(self, real: PagedKV, lengths: list[int]) -> PagedKV:
        """Empty pages like the real ones, for sequences of these lengths."""
        counts = [math.ceil(length / PAGE) for length in lengths]
        positions = np.concatenate([np.arange(length) for length in lengths])
        columns = positions, positions + 1, np.repeat(np.cumsum([0, *counts[:-1]]), lengths)
        pages = real.pages.array.new_zeros(sum(counts), *real.pages.array.shape[1:])
        return PagedKV(Buffer(pages), *map(self._integers, (*columns, self._random.permutation(sum(counts)))))

    def _angles(self, real: Buffer | None) -> Buffer | None:
        angles = None if real is None else self._floats(self._rows, real.width // 2).array
        return None if angles is None else Buffer(torch.cat([angles.cos(), angles.sin()], 1))

    def _logits(self, real: Buffer) -> Buffer:
        return self._floats(FEW_BATCHES[0], real.width, size=5)

    def _like(self, real: Buffer | None, size: float = 1) -> Any:
        return None if real is None else self._floats(self._rows, real.width, size=size)

    def _floats(self, *shape: int, size: float = 1) -> Buffer:
        return self._reference.upload(self._random.standard_normal(shape, np.float32) * np.float32(size))

    def _integers(self, values: Any) -> Buffer:
        return self._reference.upload(np.array(values, np.int32))


def _last(buffer: Buffer | None, count: int) -> Any:
    """A copy of the last `count` rows, which is aligned as a real operand is."""
    return None if buffer is None else Buffer(buffer.array[-count:].clone())


def _last_rows(kv: PagedKV, count: int) -> PagedKV:
    positions, context_lens, offsets = (_last(column, count) for column in kv[1:4])
    return PagedKV(kv.pages, positions, context_lens, offsets, kv.page_table)
