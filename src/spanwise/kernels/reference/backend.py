"""Every kernel in plain PyTorch. They run where no others can, and are the oracle that those are tested against."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from spanwise.cache.specs import PAGE
from spanwise.core.readout import Draw, LogitEdit
from spanwise.kernels.buffer import Buffer
from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight
from spanwise.kernels.formats.prequantised import float_codes
from spanwise.kernels.interface import (
    NO_TERMS,
    UP_ACTIVATIONS,
    AttentionSpec,
    DeltaNetSpec,
    DeltaNetWeights,
    HeadNorms,
    PagedKV,
    RecurrentState,
    RotaryAxes,
    RowEdits,
    ScoreTerms,
)
from spanwise.kernels.logit_edits import LogitEdits
from spanwise.kernels.reference import recurrent
from spanwise.kernels.reference.pages import Pages
from spanwise.kernels.torch_arrays import to_array, to_tensor
from spanwise.kernels.torch_backend import TorchKernels, tensor_of, to_device

WIDENED_AT_ONCE = 1 << 20  # weights, so that a 16-bit matrix never exists whole in float32
ACTIVATE: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "clamped_gate": lambda x: x.clamp(max=7) * (1.702 * x.clamp(max=7)).sigmoid(),
    "clamped_up": lambda x: x.clamp(-7, 7) + 1,
}


@dataclass(frozen=True)
class DenseMatrix:
    """The reference's packed matrix: `[outputs, inputs]` as floats, or quantised and decoded as it is read."""

    weights: Tensor | QuantisedWeight
    shape: tuple[int, int]
    bias: Tensor | None
    activation: str
    gated: bool

    def floats(self, rows: slice | list[int]) -> Tensor:
        """float32 `[rows, inputs]`: some of the weights' rows, dequantised."""
        if not isinstance(weights := self.weights, QuantisedWeight):
            return weights[rows].float()
        if weights.is_float:
            levels = to_tensor(float_codes(weights.bits)[weights.values[rows]])
        else:
            zeros = weights.centre if weights.zeros is None else to_tensor(weights.zeros[rows, :, None])
            levels = to_tensor(weights.values[rows]).float() - zeros
        scales = to_tensor(weights.scales[rows, :, None])
        runs = levels.view(*scales.shape[:2], -1) * scales
        if weights.minimums is not None:
            runs -= to_tensor(weights.minimums[rows, :, None])
        flat, count = runs.flatten(1), weights.in_features
        return flat[:, :count] if weights.order is None else flat[:, to_tensor(weights.order.argsort()[-count:])]


class ReferenceKernels(TorchKernels[DenseMatrix]):
    """The portable back end. PyTorch's order of summation depends on shapes, so last bits vary with the batch."""

    name = "portable"
    transposes_keys = True

    def __init__(self, threads: int, device: torch.device | None = None) -> None:
        super().__init__(device or torch.device("cpu"), threads)

    def pack(
        self,
        weights: list[LazyTensor] | QuantisedWeight,
        bias: Array | None = None,
        activation: str = "identity",
        gated: bool = False,
    ) -> DenseMatrix:
        ending = None if bias is None else to_tensor(bias).to(self.device), activation, gated
        if isinstance(weights, QuantisedWeight):
            return DenseMatrix(weights, (len(weights.values), weights.in_features), *ending)
        joined = torch.cat([to_tensor(part.read()) for part in weights]).to(self.device)
        return DenseMatrix(joined, (len(joined), joined.shape[1]), *ending)

    def pack_into(self, weights: Array, into: DenseMatrix) -> None:
        cast(Tensor, into.weights).copy_(to_tensor(weights))

    def lookup(self, matrix: DenseMatrix, ids: list[int], scale: float = 1) -> Buffer:
        return Buffer(matrix.floats(ids) * scale)

    def linear(
        self,
        x: Buffer,
        matrix: DenseMatrix,
        residual: Buffer | None = None,
        out: Buffer | None = None,
        added: Buffer | None = None,
    ) -> Buffer:
        step = max(1, WIDENED_AT_ONCE // x.width)
        slabs = (matrix.floats(slice(start, start + step)) for start in range(0, matrix.shape[0], step))
        result = torch.cat([functional.linear(x.array, slab) for slab in slabs], dim=1)
        for term in (matrix.bias, tensor_of(added)):
            if term is not None:
                result += term
        if matrix.gated:
            gate, up = result.chunk(2, dim=1)
            result = ACTIVATE[matrix.activation](gate) * ACTIVATE[UP_ACTIVATIONS.get(matrix.activation, "identity")](up)
        else:
            result = ACTIVATE[matrix.activation](result)
        if residual is not None:
            result += residual.array
        return Buffer(result if out is None else out.array.copy_(result))

    def grouped_matmul(
        self, x: Buffer, matrices: Sequence[DenseMatrix], choices: Buffer, width: int, split: bool = False
    ) -> Buffer:
        chosen = choices.array.view(len(x), -1)
        inputs = x.array.view(*chosen.shape, -1) if split else x.array[:, None].expand(*chosen.shape, -1)
        out = x.array.new_zeros(*chosen.shape, width)
        for choice in chosen.unique().tolist():
            if choice >= 0:
                out[chosen == choice] = self.linear(Buffer(inputs[chosen == choice]), matrices[choice]).array
        return Buffer(out.flatten(1))

    def route(self, logits: Buffer, top_k: int, normalise: bool, scales: Buffer | None = None) -> tuple[Buffer, Buffer]:
        scores = logits.array
        choices = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        weights = scores.gather(1, choices).softmax(1) if normalise else scores.softmax(1).gather(1, choices)
        return Buffer(choices.int()), Buffer(weights if scales is None else weights * scales.array[choices])

    def moe_combine(self, x: Buffer, routing_weights: Buffer, residual: Buffer | None = None) -> Buffer:
        weights = routing_weights.array
        return _plus((x.array.view(*weights.shape, -1) * weights[:, :, None]).sum(1), residual)

    def norm(
        self, x: Buffer, weight: Buffer, bias: Buffer | None, epsilon: float, residual: Buffer | None = None
    ) -> Buffer:
        if bias is None:
            return _plus(functional.rms_norm(x.array, [x.width], weight.array, epsilon), residual)
        return _plus(functional.layer_norm(x.array, [x.width], weight.array, bias.array, epsilon), residual)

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
        result = _plus(ACTIVATE[activation](x.array * scale) * factor * (1 if times is None else times.array), plus)
        return result if out is None else Buffer(out.array.copy_(result.array))

    def steer(self, x: Buffer, layer: int, edits: RowEdits) -> Buffer:
        out, offsets = x.array.clone(), edits.offsets.array
        for offset in set(offsets.tolist()) - {-1}:
            own, rows = edits.page_table.array[offset:], out[offsets == offset]
            for slot in own[own[layer] : own[layer + 1]].tolist():
                vector, (keep, add, project) = edits.vectors.array[slot], edits.factors.array[slot].tolist()
                amount = add + (project * (rows @ vector)[:, None] if project else 0)
                rows = (rows if keep else torch.zeros_like(rows)) + vector * amount
            out[offsets == offset] = rows
        return Buffer(out)

    def rotary_angles(
        self, positions: Buffer, frequencies: Buffer, scale: float = 1, axes: RotaryAxes | None = None
    ) -> Buffer:
        taken = positions.array[:, None]
        if axes is not None:
            taken = torch.stack([positions.array, axes.heights.array, axes.widths.array], 1)[:, axes.choices.array]
        angles = taken.float() * frequencies.array
        return Buffer(torch.cat([angles.cos(), angles.sin()], dim=1) * scale)

    def pages(self, kv: PagedKV, spec: AttentionSpec) -> Pages:
        return Pages(kv.pages.array, spec.num_kv_heads, spec.head_dim, self.transposes_keys)

    def write_kv(
        self, qkv: Buffer, angles: Buffer | None, spec: AttentionSpec, kv: PagedKV, norms: HeadNorms | None = None
    ) -> None:
        _, keys, values = qkv.array.unflatten(1, (-1, spec.head_dim)).split(
            [spec.num_heads, *[spec.num_kv_heads] * 2], 1
        )
        if norms is not None and norms.values:
            values = functional.rms_norm(values, [spec.head_dim], eps=norms.epsilon)
        positions, cache = kv.cache_positions.array, self.pages(kv, spec)
        slots = kv.page_table.array[kv.page_offsets.array + positions // PAGE], positions % PAGE
        cache.write(slots, _norm_and_rotate(keys, 1, angles, norms), values)

    def attend(
        self,
        qkv: Buffer,
        angles: Buffer | None,
        spec: AttentionSpec,
        kv: PagedKV,
        norms: HeadNorms | None = None,
        terms: ScoreTerms = NO_TERMS,
    ) -> Buffer:
        queries = _norm_and_rotate(qkv.array.unflatten(1, (-1, spec.head_dim))[:, : spec.num_heads], 0, angles, norms)
        cache = self.pages(kv, spec)
        offsets, counts = (each.tolist() for each in kv.page_offsets.array.unique_consecutive(return_counts=True))
        columns, outputs = (queries, kv.cache_positions.array, kv.context_lens.array), []
        for offset, query, positions, context_lens in zip(
            offsets, *(own.split(counts) for own in columns), strict=True
        ):
            length = int(context_lens[-1])
            pages = kv.page_table.array[offset : offset + math.ceil(length / PAGE)]
            keys, values = cache.read(pages, length)
            visible, ahead = _visibility(positions, context_lens, length, spec)
            # A mask hides no NaN, so it is taken out, and given to the rows that see its position.
            faulty = ~(keys + values * 0).isfinite().all(2).all(0)
            mixed = _attend(
                query.transpose(0, 1), keys.nan_to_num(0), values.nan_to_num(0), visible, ahead, spec, terms
            )
            outputs.append(mixed.transpose(0, 1).flatten(1).masked_fill((visible & faulty).any(1, True), math.nan))
        return Buffer(torch.cat(outputs))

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
        queries = _norm_and_rotate(qkv.array.unflatten(1, (-1, spec.head_dim))[:, : spec.num_heads], 0, angles, norms)
        seen, offset = int(kv.context_lens.array.max()), int(kv.page_offsets.array[0])
        pages = kv.page_table.array[offset : offset + math.ceil(seen / PAGE)]
        keys, _ = self.pages(kv, spec).read(pages, seen)
        visible, ahead = _visibility(kv.cache_positions.array, kv.context_lens.array, seen, spec)
        weights = _probabilities(queries.transpose(0, 1), keys, visible, ahead, spec, terms)
        return Buffer(functional.pad(weights, (0, length - seen)).transpose(0, 1).flatten(1))

    def causal_conv(self, x: Buffer, weight: Buffer, bias: Buffer | None, state: RecurrentState) -> Buffer:
        return _plus(recurrent.causal_conv(x.array, weight.array, state), bias)

    def gated_delta_net(
        self, qkvz: Buffer, gates: Buffer, spec: DeltaNetSpec, weights: DeltaNetWeights, state: RecurrentState
    ) -> Buffer:
        return Buffer(recurrent.gated_delta_net(qkvz.array, gates.array, spec, weights, state))

    def guide_logits(self, logits: Buffer, negative: Buffer, scales: Array) -> None:
        own, other = logits.array.log_softmax(1), negative.array.log_softmax(1)
        logits.array.copy_((own - other) * self.upload(scales).array[:, None] + other)

    def adjust_logits(self, logits: Buffer, edits: Sequence[LogitEdit]) -> None:
        """Takes a few operations over the whole batch, none of which waits for the device."""
        batch, flat, width = LogitEdits.of(edits), logits.array.view(-1), logits.width
        rows, masks, *ends = batch.rows.T
        bias_counts, seen_counts = (np.diff(column, prepend=0) for column in ends)
        if len(batch.masks):
            masked, bits = self._indices(rows[masks >= 0]), to_device(batch.masks, self.device)
            allowed = (bits[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=self.device) & 1).flatten(1)
            logits.array[masked] = logits.array[masked].masked_fill(allowed[:, :width] == 0, -math.inf)
        places, is_ban = np.repeat(rows, bias_counts) * width + batch.bias_ids, batch.biases == -math.inf
        if not is_ban.all():
            flat.index_add_(0, self._indices(places[~is_ban]), to_device(batch.biases[~is_ban], self.device))
        if is_ban.any():
            flat.index_fill_(0, self._indices(places[is_ban]), -math.inf)
        if len(batch.seen_ids):
            repetition, frequency, presence = np.repeat(batch.penalties, seen_counts, axis=0).T
            taken = np.where(batch.seen_counts > 0, batch.seen_counts * frequency + presence, np.float32(0))
            seen = self._indices(np.repeat(rows, seen_counts) * width + batch.seen_ids)
            values, (factors, taken_there) = flat[seen], to_device(np.stack([repetition, taken]), self.device)
            flat[seen] = torch.where(values > 0, values / factors, values * factors) - taken_there

    def sample(self, logits: Buffer, draws: list[Draw]) -> list[int]:
        return [_draw_token(row, draw) for row, draw in zip(logits.array, draws, strict=True)]

    def score(self, logits: Buffer, ids: Array, top: int, normalise: bool) -> tuple[Array, Array, Array]:
        scores, order = logits.array, logits.array.argsort(dim=1, descending=True, stable=True)
        chosen = torch.cat([self._indices(ids), order[:, :top]], dim=1)
        if normalise:
            peak = scores.amax(1, keepdim=True)  # may be infinite
            scores = torch.where(scores == peak, 0, scores - peak).log_softmax(1)
        return (
            to_array(chosen),
            to_array(scores.gather(1, chosen)),
            to_array(order.argsort(dim=1).gather(1, chosen) + 1),
        )


def _plus(x: Tensor, added: Buffer | None) -> Buffer:
    return Buffer(x if added is None else x + added.array)


def _norm_and_rotate(heads: Tensor, which: int, angles: Buffer | None, norms: HeadNorms | None) -> Tensor:
    """Query heads (0) or key heads (1), normalised and rotated."""
    if norms is not None:
        heads = functional.rms_norm(heads, heads.shape[2:], norms.weights.array[which], norms.epsilon)
    return heads if angles is None else _rotate(heads, angles.array)


def _visibility(positions: Tensor, context_lens: Tensor, length: int, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
    """`[rows, length]`: whether each row sees each key, and the key's position less its own."""
    slots = torch.arange(length, device=context_lens.device)
    ahead = slots - positions[:, None]
    return (slots < context_lens[:, None]) & (ahead <= spec.lookahead) & (-ahead < (spec.window or length)), ahead


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    ahead: Tensor,
    spec: AttentionSpec,
    terms: ScoreTerms,
) -> Tensor:
    if not spec.softcap and terms == NO_TERMS:
        return functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], visible, scale=spec.scale, enable_gqa=True
        )[0]
    values = values.repeat_interleave(spec.num_heads // spec.num_kv_heads, 0)
    return _probabilities(queries, keys, visible, ahead, spec, terms) @ values


def _probabilities(
    queries: Tensor, keys: Tensor, visible: Tensor, ahead: Tensor, spec: AttentionSpec, terms: ScoreTerms
) -> Tensor:
    scores = queries @ keys.repeat_interleave(spec.num_heads // spec.num_kv_heads, 0).mT * spec.scale
    if spec.softcap:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    if terms.position_bias is not None:
        scores += terms.position_bias.array[:, ahead + terms.position_bias.width // 2]
    scores = scores.masked_fill(~visible, -math.inf)
    if terms.sinks is not None:
        scores = torch.cat([scores, terms.sinks.array[:, None, None].expand(-1, len(visible), 1)], 2)
    return scores.softmax(2)[:, :, : keys.shape[1]]


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    low, high = x[:, :, : angles.shape[1]].chunk(2, dim=2)
    cosine, sine = angles[:, None].chunk(2, dim=2)
    return torch.cat([low * cosine - high * sine, high * cosine + low * sine, x[:, :, angles.shape[1] :]], dim=2)


def _draw_token(logits: Tensor, draw: Draw) -> int:
    peak = float(logits.max())
    if not peak > -math.inf:
        return -1
    if draw.temperature == 0 or peak == math.inf:
        return int(logits.argmax())
    weights = ((logits - peak) / draw.temperature).exp().double()
    cutoff = draw.min_p
    if 0 < draw.top_k < len(weights):
        cutoff = max(cutoff, float(weights.topk(draw.top_k).values[-1]))
    if draw.top_p < 1:
        ordered = weights[weights >= cutoff].sort(descending=True).values
        masses = ordered.cumsum(0)
        cutoff = float(ordered[torch.searchsorted(masses, draw.top_p * masses[-1])])
    dropped = weights < cutoff
    logits.div_(draw.temperature).masked_fill_(dropped, -math.inf)
    masses = weights.masked_fill(dropped, 0).cumsum(0)
    return int(torch.searchsorted(masses, draw.uniform * masses[-1], right=True))
