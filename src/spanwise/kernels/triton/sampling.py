"""Samples and scores tokens on the device, with one program for each row. Top-k and top-p need no sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

from spanwise.core.readout import Draw
from spanwise.kernels.triton.launching import await_inputs, launch, power_of_two

MAX_AT_ONCE = 4096
FLOOR_BITS = tl.constexpr(10)  # the exponent, and enough more to be within an eighth
DRAW_FIELDS = tl.constexpr(len(Draw._fields))
WHOLE = tl.constexpr(2.0**40)  # the likeliest token's mass as an integer, whose sums are exact
INFINITY = tl.constexpr(float("inf"))


def sample(logits: Tensor, draws: Tensor) -> list[int]:
    """`draws` is float64 `[rows, the fields of a Draw]`."""
    tokens, weights = logits.new_empty(len(logits), dtype=torch.int32), torch.empty_like(logits)
    launch(_sample, (len(logits),), logits, draws, weights, tokens.new_empty(logits.shape), tokens, **row_sizes(logits))
    drawn: list[int] = tokens.tolist()
    return drawn


def score(logits: Tensor, ids: Tensor, top: int, normalise: bool) -> tuple[Tensor, Tensor, Tensor]:
    """As `Kernels.score`. The results go to the host in one copy."""
    (rows, given), sizes = ids.shape, row_sizes(logits)
    keys, ranks = torch.empty_like(logits, dtype=torch.int64), torch.empty_like(ids, dtype=torch.int64)
    summary = logits.new_empty(rows, 2)
    launch(_summarise, (rows,), logits, keys, summary, **sizes, maxnreg=128)  # all that 16 warps can have
    if given:
        launch(_rank, (rows * given,), keys, ids, ranks, given, **sizes)
    ids = torch.cat([ids, keys.topk(top).indices], dim=1)
    values, (peak, log_mass) = logits.gather(1, ids), summary.split(1, dim=1)
    if normalise:
        values = torch.where(values == peak, 0, values - peak) - log_mass
    found = torch.cat([ids, values.view(torch.int32), ranks], dim=1).cpu()
    ids, bits, ranks = found.split([given + top, given + top, given], dim=1)
    return ids, bits.int().view(torch.float32), torch.cat([ranks, torch.arange(1, top + 1).expand(rows, top)], dim=1)


def row_sizes(logits: Tensor) -> dict[str, int]:
    """The launch settings for a program that walks one row of logits.

    No two threads hold the same element, so one may be read and written with no barrier between.
    """
    at_once = min(MAX_AT_ONCE, max(32, power_of_two(logits.shape[1])))
    return {"count": logits.shape[1], "AT_ONCE": at_once, "num_warps": max(1, at_once // 256)}


@triton.jit
def column_peaks(row: Value, count: Value, AT_ONCE: tl.constexpr) -> tuple[Value, Value, Value]:
    """The greatest logit in each of `AT_ONCE` columns, the first token with the greatest of all, and if any is NaN."""
    peaks, tokens = tl.full((AT_ONCE,), -INFINITY, tl.float32), tl.arange(0, AT_ONCE)
    faults = tl.full((AT_ONCE,), 0, tl.int32)
    for start in range(0, count, AT_ONCE):
        ids = start + tl.arange(0, AT_ONCE)
        values = tl.load(row + ids, ids < count, -INFINITY)
        faults |= (values != values).to(tl.int32)
        tokens, peaks = tl.where(values > peaks, ids, tokens), tl.where(values > peaks, values, peaks)
    return peaks, tl.min(tl.where(peaks == tl.max(peaks), tokens, count)), tl.max(faults) > 0


@triton.jit
def _weights(logits: Value, peak: Value, temperature: Value) -> Value:
    return tl.exp((logits - peak) / temperature)


@triton.jit
def _amounts(weights: Value, cutoff: Value, COUNTING: tl.constexpr) -> Value:
    return tl.where(weights >= cutoff, 1.0 if COUNTING else weights, 0.0)


@triton.jit
def _amount(
    held: Value, more: Value, count: Value, cutoff: Value, COUNTING: tl.constexpr, AT_ONCE: tl.constexpr
) -> Value:
    """The number or the mass of the weights that reach `cutoff`, of `count` of which the first are `held`."""
    total = _amounts(held, cutoff, COUNTING)
    for start in range(AT_ONCE, count, AT_ONCE):
        places = start + tl.arange(0, AT_ONCE)
        total += _amounts(tl.load(more + places, places < count, -1.0), cutoff, COUNTING)
    return tl.sum(total)


@triton.jit
def _highest_cutoff(
    held: Value, more: Value, count: Value, needed: Value, COUNTING: tl.constexpr, BITS: tl.constexpr
) -> Value:
    """The highest that keeps the amount needed, to `BITS` bits: floats up to 1 rank as their low 30 bits do."""
    bits = tl.full((), 0, tl.int32)
    for place in range(BITS):
        tried = bits | 0x20000000 >> place
        enough = _amount(held, more, count, tried.to(tl.float32, bitcast=True), COUNTING, held.shape[0]) >= needed
        bits = tl.where(enough, tried, bits)
    return tl.minimum(bits.to(tl.float32, bitcast=True), 1.0)


@triton.jit
def _masses(weights: Value, places: Value, count: Value, cutoff: Value) -> Value:
    values = tl.load(weights + places, places < count, 0.0)
    return tl.where(values >= cutoff, tl.ceil(values * WHOLE), 0.0).to(tl.int64)


@triton.jit
def _draw(weights: Value, count: Value, cutoff: Value, uniform: Value, AT_ONCE: tl.constexpr) -> Value:
    """The place of the weight that `uniform` falls on, among those that reach `cutoff`."""
    totals = tl.full((AT_ONCE,), 0, tl.int64)
    for start in range(0, count, AT_ONCE):
        totals += _masses(weights, start + tl.arange(0, AT_ONCE), count, cutoff)
    total = tl.sum(totals)
    left, place = tl.minimum((uniform * total.to(tl.float64)).to(tl.int64), total - 1), 0
    for start in range(0, count, AT_ONCE):
        if left >= 0:
            masses = _masses(weights, start + tl.arange(0, AT_ONCE), count, cutoff)
            mass = tl.sum(masses)
            if left < mass:
                place = start + tl.sum((tl.cumsum(masses, 0) <= left).to(tl.int32))
            left -= mass
    return place


@triton.jit
def _sample(
    logits: Value, draws: Value, weights: Value, listed: Value, tokens: Value, count: Value, AT_ONCE: tl.constexpr
) -> None:
    """The columns' peaks give a floor for the cutoff. The few tokens above it are listed, and searched alone."""
    await_inputs()
    index, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, AT_ONCE)
    row, draw = logits + index * count, draws + index * DRAW_FIELDS
    weights, listed = weights + index * count, listed + index * count
    temperature, top_k = tl.load(draw).to(tl.float32), tl.load(draw + 1).to(tl.float32)
    top_p, cutoff = tl.load(draw + 2), tl.load(draw + 3).to(tl.float32)
    peaks, token, has_nan = column_peaks(row, count, AT_ONCE)
    peak, has_top_k = tl.max(peaks), (top_k > 0) & (top_k < count)
    if has_nan | (peak == -INFINITY):
        token = -1
    elif (temperature != 0) & (peak != INFINITY):
        floor, mass, highest = cutoff, 0.0, _weights(peaks, peak, temperature)
        if has_top_k:
            floor = tl.maximum(floor, _highest_cutoff(highest, weights, 0, top_k, True, FLOOR_BITS))
        elif top_p < 1:
            masses = tl.full((AT_ONCE,), 0, tl.float32)
            for start in range(0, count, AT_ONCE):
                values = tl.load(row + start + lanes, start + lanes < count, -INFINITY)
                masses += _amounts(_weights(values, peak, temperature), cutoff, False)
            mass = tl.sum(masses)
            spare = (1 - top_p).to(tl.float32) * mass / 2  # half, to leave room for rounding
            enough = _highest_cutoff(highest, weights, 0, mass - spare, False, FLOOR_BITS)
            floor = tl.maximum(floor, tl.maximum(enough, spare / count))  # all the lighter ones add up to less

        found = 0
        for start in range(0, count, AT_ONCE):
            values = _weights(tl.load(row + start + lanes, start + lanes < count, -INFINITY), peak, temperature)
            is_listed = (values >= floor) & (values > 0)
            places = found + tl.cumsum(is_listed.to(tl.int32), 0) - 1
            tl.store(weights + places, values, is_listed)
            tl.store(listed + places, start + lanes, is_listed)
            found = tl.max(places) + 1
        tl.debug_barrier()

        held = tl.load(weights + lanes, lanes < found, -1.0)
        if has_top_k:
            cutoff = tl.maximum(cutoff, _highest_cutoff(held, weights, found, top_k, True, 30))
            mass = _amount(held, weights, found, cutoff, False, AT_ONCE)
        if top_p < 1:
            needed = top_p.to(tl.float32) * mass
            cutoff = tl.maximum(tl.maximum(cutoff, floor), _highest_cutoff(held, weights, found, needed, False, 30))
        token = tl.load(listed + _draw(weights, found, cutoff, tl.load(draw + 4), AT_ONCE))
        for start in range(0, count, AT_ONCE):
            values = tl.load(row + start + lanes, start + lanes < count)
            left = tl.where(_weights(values, peak, temperature) < cutoff, -INFINITY, values / temperature)
            tl.store(row + start + lanes, left, start + lanes < count)
    tl.store(tokens + index, token)


@triton.jit
def _summarise(logits: Value, keys: Value, summary: Value, count: Value, AT_ONCE: tl.constexpr) -> None:
    """A row's peak, the logarithm of its mass, and distinct keys that rank as its tokens do."""
    await_inputs()
    index = tl.program_id(0).to(tl.int64)
    peak = tl.max(column_peaks(logits + index * count, count, AT_ONCE)[0])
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
    await_inputs()
    index = tl.program_id(0).to(tl.int64)
    row = keys + index // given * count
    own, above = tl.load(row + tl.load(asked + index)), tl.full((AT_ONCE,), 0, tl.int32)
    for start in range(0, count, AT_ONCE):
        ids = start + tl.arange(0, AT_ONCE)
        above += ((ids < count) & (tl.load(row + ids, ids < count, 0) > own)).to(tl.int32)
    tl.store(ranks + index, tl.sum(above) + 1)
