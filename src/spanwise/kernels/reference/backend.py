"""Every kernel in plain PyTorch: the fallback, and the oracle that the others are tested against."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from spanwise.core.readout import Draw
from spanwise.kernels.formats.lazy_tensor import LazyTensor, QuantisedWeight
from spanwise.kernels.interface import PAGE, AttentionSpec, Batch, HeadNorms, Kernels

WIDENED_AT_ONCE = 1 << 20  # weights, so that a 16-bit matrix never exists whole in float32
ACTIVATE: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "tanh": torch.tanh,
}


@dataclass(frozen=True)
class DenseMatrix:
    weights: Tensor | QuantisedWeight
    shape: tuple[int, int]
    bias: Tensor | None
    activation: str
    gated: bool

    def floats(self, rows: slice | Tensor) -> Tensor:
        return self.weights.floats(rows) if isinstance(self.weights, QuantisedWeight) else self.weights[rows].float()


class ReferenceKernels(Kernels[DenseMatrix]):
    """PyTorch's order of summation depends on shapes, so these results vary in their last bits with the batch."""

    name = "portable"

    def __init__(self, threads: int) -> None:
        self.threads = threads

    def pack(
        self,
        weights: list[LazyTensor] | QuantisedWeight,
        bias: Tensor | None = None,
        activation: str = "identity",
        gated: bool = False,
    ) -> DenseMatrix:
        if isinstance(weights, QuantisedWeight):
            return DenseMatrix(weights, (len(weights.values), weights.inputs), bias, activation, gated)
        joined = torch.cat([part.read() for part in weights])
        return DenseMatrix(joined, (len(joined), joined.shape[1]), bias, activation, gated)

    def lookup(self, matrix: DenseMatrix, ids: list[int]) -> Tensor:
        return matrix.floats(torch.tensor(ids, dtype=torch.int64))

    def linear(
        self,
        x: Tensor,
        matrix: DenseMatrix,
        residual: Tensor | None = None,
        out: Tensor | None = None,
        added: Tensor | None = None,
    ) -> Tensor:
        step = max(1, WIDENED_AT_ONCE // x.shape[1])
        slabs = (matrix.floats(slice(start, start + step)) for start in range(0, matrix.shape[0], step))
        result = torch.cat([functional.linear(x, slab) for slab in slabs], dim=1)
        for term in (matrix.bias, added):
            if term is not None:
                result += term
        if matrix.gated:
            gate, up = result.chunk(2, dim=1)
            result = ACTIVATE[matrix.activation](gate) * up
        else:
            result = ACTIVATE[matrix.activation](result)
        if residual is not None:
            result += residual
        return result if out is None else out.copy_(result)

    def grouped_matmul(
        self, x: Tensor, matrices: Sequence[DenseMatrix | None], choices: Tensor, width: int, split: bool = False
    ) -> Tensor:
        choices = choices.view(len(x), -1)
        inputs = x.view(*choices.shape, -1) if split else x[:, None].expand(*choices.shape, -1)
        out = x.new_zeros(*choices.shape, width)
        for choice in choices.unique().tolist():
            if choice >= 0 and (matrix := matrices[choice]) is not None:
                product = self.linear(inputs[choices == choice][:, : matrix.shape[1]], matrix)
                out[choices == choice] = functional.pad(product, (0, width - product.shape[1]))
        return out.flatten(1)

    def route(self, logits: Tensor, top_k: int, normalise: bool) -> tuple[Tensor, Tensor]:
        choices = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        shares = logits.gather(1, choices).softmax(1) if normalise else logits.softmax(1).gather(1, choices)
        return choices.int(), shares

    def moe_combine(self, x: Tensor, shares: Tensor, residual: Tensor | None = None) -> Tensor:
        total = (x.view(*shares.shape, -1) * shares[:, :, None]).sum(1)
        return total if residual is None else total + residual

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, residual: Tensor | None = None
    ) -> Tensor:
        if bias is None:
            x = functional.rms_norm(x, weight.shape, weight, epsilon)
        else:
            x = functional.layer_norm(x, weight.shape, weight, bias, epsilon)
        return x if residual is None else x + residual

    def add_rows(self, x: Tensor, table: Tensor, indices: Tensor) -> Tensor:
        return x + table[indices]

    def rotary_angles(self, positions: Tensor, frequencies: Tensor, scale: float = 1) -> Tensor:
        angles = positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * scale

    def attention(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        heads: AttentionSpec,
        cache: Tensor,
        batch: Batch,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        queries, keys, values = qkv.unflatten(1, (-1, heads.dim)).split([heads.queries, heads.keys, heads.keys], 1)
        if norms is not None:
            queries = self.norm(queries, norms.weights[0], None, norms.epsilon)
            keys = self.norm(keys, norms.weights[1], None, norms.epsilon)
        if angles is not None:
            queries, keys = _rotate(queries, angles), _rotate(keys, angles)
        # Both as [page, slot, head, dim].
        key_cache = cache[:, :, 0].unflatten(2, (-1, PAGE)).permute(0, 3, 1, 2)[..., : heads.dim]
        value_cache = cache[:, :, 1].unflatten(2, (PAGE, -1)).permute(0, 2, 1, 3)[..., : heads.dim]
        slots = batch.pages[batch.tables + batch.indices // PAGE], batch.indices % PAGE
        limit = torch.finfo(cache.dtype).max
        key_cache[slots] = keys.clamp(-limit, limit).to(cache.dtype)
        value_cache[slots] = values.clamp(-limit, limit).to(cache.dtype)

        tables, counts = (column.tolist() for column in batch.tables.unique_consecutive(return_counts=True))
        outputs = []
        for table, query, reach in zip(tables, queries.split(counts), batch.visible.split(counts), strict=True):
            length = int(reach[-1])
            pages = batch.pages[table : table + math.ceil(length / PAGE)]
            seen = [part[pages].flatten(0, 1)[:length].float().transpose(0, 1) for part in (key_cache, value_cache)]
            behind = reach[:, None] - torch.arange(length, device=reach.device)
            visible = (behind > 0) & (behind <= (heads.window or length))
            # A mask hides no NaN, so it is taken out, and given to the rows that see its position.
            faulty = ~(seen[0] + seen[1] * 0).isfinite().all(2).all(0)
            mixed = _attend(query.transpose(0, 1), seen[0].nan_to_num(0), seen[1].nan_to_num(0), visible, heads)
            outputs.append(mixed.transpose(0, 1).flatten(1).masked_fill((visible & faulty).any(1, True), math.nan))
        return torch.cat(outputs)

    def sample(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        return [_draw_token(row, draw) for row, draw in zip(logits, draws, strict=True)]

    def score(self, logits: Tensor, ids: Tensor, top: int, normalise: bool) -> tuple[Tensor, Tensor, Tensor]:
        order = logits.argsort(dim=1, descending=True, stable=True)
        ids = torch.cat([ids, order[:, :top]], dim=1)
        if normalise:
            peak = logits.amax(1, keepdim=True)  # may be infinite
            logits = torch.where(logits == peak, 0, logits - peak).log_softmax(1)
        return ids, logits.gather(1, ids), order.argsort(dim=1).gather(1, ids) + 1


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, heads: AttentionSpec) -> Tensor:
    if not heads.softcap:
        return functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], visible, scale=heads.scale, enable_gqa=True
        )[0]
    keys, values = (part.repeat_interleave(heads.queries // heads.keys, 0) for part in (keys, values))
    scores = (queries @ keys.mT * heads.scale / heads.softcap).tanh() * heads.softcap
    return scores.masked_fill(~visible, -math.inf).softmax(2) @ values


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
