"""Draws and scores tokens on the device. A row is one program's, and nothing is sorted to filter it."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

from spanwise.core.readout import Draw
from spanwise.kernels.torch_backend import to_device
from spanwise.kernels.triton.launching import launch, power_of_two

MAX_AT_ONCE = 8192
DRAW_FIELDS = tl.constexpr(len(Draw._fields))
WHOLE = tl.constexpr(2.0**40)  # the likeliest token's mass as an integer, whose sums are exact
INFINITY = tl.constexpr(float("inf"))


def sample(logits: Tensor, draws: list[Draw]) -> list[int]:
    tokens, weights = logits.new_empty(len(logits), dtype=torch.int32), torch.empty_like(logits)
    settings = to_device(np.array(draws, np.float64), logits.device)
    launch(_sample, (len(logits),), logits, settings, weights, tokens, **_sizes(logits))
    drawn: list[int] = tokens.tolist()
    return drawn


def score(logits: Tensor, ids: Tensor, top: int, normalise: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The results are on the host, where they go in one copy."""
    (rows, given), sizes = ids.shape, _sizes(logits)
    keys, ranks = torch.empty_like(logits, dtype=torch.int64), torch.empty_like(ids, dtype=torch.int64)
    summary = logits.new_empty(rows, 2)
    launch(_summarise, (rows,), logits, keys, summary, **sizes)
    if given:
        launch(_rank, (rows * given,), keys, ids, ranks, given, **sizes)
    ids = torch.cat([ids, keys.topk(top).indices], dim=1)
    values, (peak, log_mass) = logits.gather(1, ids), summary.split(1, dim=1)
    if normalise:
        values = torch.where(values == peak, 0, values - peak) - log_mass
    found = torch.cat([ids, values.view(torch.int32), ranks], dim=1).cpu()
    ids, bits, ranks = found.split([given + top, given + top, given], dim=1)
    return ids, bits.int().view(torch.float32), torch.cat([ranks, torch.arange(1, top + 1).expand(rows, top)], dim=1)


def _sizes(logits: Tensor) -> dict[str, int]:
    at_once = min(MAX_AT_ONCE, power_of_two(logits.shape[1]))
    return {"count": logits.shape[1], "AT_ONCE": at_once, "num_warps": max(1, at_once // 512)}


@triton.jit
def _peak(row: Value, count: Value, AT_ONCE: tl.constexpr) -> tuple[Value, Value, Value]:
    """The greatest logit, the first token that has it, and whether any is NaN."""
    peaks, tokens = tl.full((AT_ONCE,), -INFINITY, tl.float32), tl.arange(0, AT_ONCE)
    faults = tl.full((AT_ONCE,), 0, tl.int32)
    for start in range(0, count, AT_ONCE):
        ids = start + tl.arange(0, AT_ONCE)
        values = tl.load(row + ids, ids < count, -INFINITY)
        faults |= (values != values).to(tl.int32)
        tokens, peaks = tl.where(values > peaks, ids, tokens), tl.where(values > peaks, values, peaks)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, tokens, count)), tl.max(faults) > 0


@triton.jit
def _amount(weights: Value, count: Value, cutoff: Value, COUNTING: tl.constexpr, AT_ONCE: tl.constexpr) -> Value:
    """The number or the mass of the weights that reach `cutoff`."""
    total = tl.full((AT_ONCE,), 0, tl.float32)
    for start in range(0, count, AT_ONCE):
        ids = start + tl.arange(0, AT_ONCE)
        values = tl.load(weights + ids, ids < count, -1.0)
        total += tl.where(values >= cutoff, 1.0 if COUNTING else values, 0.0)
    return tl.sum(total)


@triton.jit
def _highest_cutoff(
    weights: Value, count: Value, needed: Value, COUNTING: tl.constexpr, AT_ONCE: tl.constexpr
) -> Value:
    """The highest that keeps the amount needed, found bit by bit: floats up to 1 rank as their low 30 bits do."""
    bits = tl.full((), 0, tl.int32)
    for place in range(30):
        tried = bits | 0x20000000 >> place
        enough = _amount(weights, count, tried.to(tl.float32, bitcast=True), COUNTING, AT_ONCE) >= needed
        bits = tl.where(enough, tried, bits)
    return tl.minimum(bits.to(tl.float32, bitcast=True), 1.0)


@triton.jit
def _masses(weights: Value, ids: Value, count: Value, cutoff: Value) -> Value:
    values = tl.load(weights + ids, ids < count, 0.0)
    return tl.where(values >= cutoff, tl.ceil(values * WHOLE), 0.0).to(tl.int64)


@triton.jit
def _sample(logits: Value, draws: Value, weights: Value, tokens: Value, count: Value, AT_ONCE: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, draw, weights = logits + index * count, draws + index * DRAW_FIELDS, weights + index * count
    temperature, top_k, top_p = tl.load(draw).to(tl.float32), tl.load(draw + 1), tl.load(draw + 2)
    peak, token, has_nan = _peak(row, count, AT_ONCE)
    if has_nan | (peak == -INFINITY):
        token = -1
    elif (temperature != 0) & (peak != INFINITY):
        for start in range(0, count, AT_ONCE):
            ids = start + tl.arange(0, AT_ONCE)
            tl.store(weights + ids, tl.exp((tl.load(row + ids, ids < count) - peak) / temperature), ids < count)
        tl.debug_barrier()
        cutoff = tl.load(draw + 3).to(tl.float32)
        if (top_k > 0) & (top_k < count):
            cutoff = tl.maximum(cutoff, _highest_cutoff(weights, count, top_k.to(tl.float32), True, AT_ONCE))
        if top_p < 1:
            needed = top_p.to(tl.float32) * _amount(weights, count, cutoff, False, AT_ONCE)
            cutoff = tl.maximum(cutoff, _highest_cutoff(weights, count, needed, False, AT_ONCE))

        totals = tl.full((AT_ONCE,), 0, tl.int64)
        for start in range(0, count, AT_ONCE):
            ids = start + tl.arange(0, AT_ONCE)
            totals += _masses(weights, ids, count, cutoff)
            dropped = tl.load(weights + ids, ids < count) < cutoff
            scaled = tl.load(row + ids, ids < count) / temperature
            tl.debug_barrier()  # threads that hold the same logit all read it before one of them writes it
            tl.store(row + ids, tl.where(dropped, -INFINITY, scaled), ids < count)
        total = tl.sum(totals)
        left, token = tl.minimum((tl.load(draw + 4) * total.to(tl.float64)).to(tl.int64), total - 1), 0
        for start in range(0, count, AT_ONCE):
            masses = _masses(weights, start + tl.arange(0, AT_ONCE), count, cutoff)
            mass = tl.sum(masses)
            if (left >= 0) & (left < mass):
                token = start + tl.sum((tl.cumsum(masses, 0) <= left).to(tl.int32))
            left -= mass
    tl.store(tokens + index, token)


@triton.jit
def _summarise(logits: Value, keys: Value, summary: Value, count: Value, AT_ONCE: tl.constexpr) -> None:
    """A row's peak, the logarithm of its mass, and distinct keys that rank as its tokens do."""
    index = tl.program_id(0).to(tl.int64)
    peak, _, _ = _peak(logits + index * count, count, AT_ONCE)
    masses = tl.full((AT_ONCE,), 0, tl.float32)
    for start in range(0, count, AT_ONCE):
        ids = start + tl.arange(0, AT_ONCE)
        values = tl.load(logits + index * count + ids, ids < count, 0.0)
        masses += tl.where(ids < count, tl.exp(tl.where(values == peak, 0.0, values - peak)), 0.0)
        bits = values.to(tl.int32, bitcast=True)
        ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)
        tl.store(keys + index * count + ids, (ordered << 32) - ids, ids < count)
    tl.store(summary + 2 * index, peak)
    tl.store(summary + 2 * index + 1, tl.log(tl.sum(masses)))


@triton.jit(do_not_specialize=["given"])
def _rank(keys: Value, asked: Value, ranks: Value, given: Value, count: Value, AT_ONCE: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = keys + index // given * count
    own, above = tl.load(row + tl.load(asked + index)), tl.full((AT_ONCE,), 0, tl.int32)
    for start in range(0, count, AT_ONCE):
        ids = start + tl.arange(0, AT_ONCE)
        above += ((ids < count) & (tl.load(row + ids, ids < count, 0) > own)).to(tl.int32)
    tl.store(ranks + index, tl.sum(above) + 1)
