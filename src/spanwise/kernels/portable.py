"""Every kernel in plain PyTorch: the fallback, and the oracle that the others are tested against."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from spanwise.core.readout import Draw
from spanwise.kernels.interface import PAGE, Batch, Heads, Kernels, Stored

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
    weights: Tensor
    bias: Tensor | None
    activation: str
    gated: bool


class PortableKernels(Kernels[DenseMatrix]):
    """PyTorch's order of summation depends on shapes, so these results vary in their last bits with the batch."""

    name = "portable"

    def __init__(self, threads: int) -> None:
        self.threads = threads

    def pack(
        self, parts: list[Stored], bias: Tensor | None = None, activation: str = "identity", gated: bool = False
    ) -> DenseMatrix:
        return DenseMatrix(torch.cat([part.read() for part in parts]), bias, activation, gated)

    def lookup(self, matrix: DenseMatrix, ids: list[int]) -> Tensor:
        return matrix.weights[ids].float()

    def linear(
        self, x: Tensor, matrix: DenseMatrix, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        slabs = matrix.weights.split(max(1, WIDENED_AT_ONCE // x.shape[1]))
        result = torch.cat([functional.linear(x, slab.float()) for slab in slabs], dim=1)
        if matrix.bias is not None:
            result += matrix.bias
        if matrix.gated:
            gate, up = result.chunk(2, dim=1)
            result = ACTIVATE[matrix.activation](gate) * up
        else:
            result = ACTIVATE[matrix.activation](result)
        if residual is not None:
            result += residual
        return result if out is None else out.copy_(result)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        if bias is None:
            return functional.rms_norm(x, weight.shape, weight, epsilon)
        return functional.layer_norm(x, weight.shape, weight, bias, epsilon)

    def add_rows(self, x: Tensor, table: Tensor, indices: Tensor) -> Tensor:
        return x + table[indices]

    def rotary_angles(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        angles = positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def attention(self, qkv: Tensor, angles: Tensor | None, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
        queries, keys, values = qkv.unflatten(1, (-1, heads.dim)).split([heads.queries, heads.keys, heads.keys], 1)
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
            visible = torch.arange(length, device=reach.device) < reach[:, None]
            mixed = functional.scaled_dot_product_attention(
                query.transpose(0, 1)[None], seen[0][None], seen[1][None], visible, scale=heads.scale, enable_gqa=True
            )
            outputs.append(mixed[0].transpose(0, 1).flatten(1))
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


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=2)
    cosine, sine = angles[:, None].chunk(2, dim=2)
    return torch.cat([low * cosine - high * sine, high * cosine + low * sine], dim=2)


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
