"""The parts of a matmul that handle one tile: reading, summing and finishing it."""

import triton
import triton.language as tl
from triton.language import tensor as Value

from spanwise.kernels.formats import integer_layout
from spanwise.kernels.triton import packing
from spanwise.kernels.triton.arithmetic import activate, dot, narrow

GROUP, BLOCK_K, OUTPUT_UNIT = map(tl.constexpr, (integer_layout.GROUP, packing.BLOCK_K, packing.OUTPUT_UNIT))


@triton.jit
def read_inputs(starts: Value, live: Value, order: Value, places: Value, inputs: Value, TYPE: tl.constexpr) -> Value:
    """`[rows, places]`: the inputs that the weights meet at these places, from the rows that begin at `starts`."""
    if order is None:
        real = places < inputs
    else:
        places = tl.load(order + places)
        real = places >= 0
    return narrow(tl.load(starts[:, None] + places[None, :], live[:, None] & real[None, :], 0.0), TYPE)


@triton.jit
def widen_codes(codes: Value, BITS: tl.constexpr) -> Value:
    """Gives `float_codes(BITS)`. A code's fields go to those of a float16, whose subnormal numbers then match."""
    if BITS == 8:
        bits, factor = tl.where(codes & 127 == 127, 0x7E00, (codes & 128) << 8 | (codes & 127) << 7), 256.0
    else:
        bits, factor = (codes & 8) << 12 | (codes & 7) << 9, 32768.0
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * factor


@triton.jit
def _read_factors(factors: Value, outputs: Value, pitch: Value, group: Value, RUNS: tl.constexpr) -> Value:
    """A group's scales or offsets, in a shape that broadcasts to `[outputs, GROUP]`."""
    places = factors + group * RUNS * pitch + outputs
    found = tl.load(places, outputs < pitch, 0.0).to(tl.float32)[:, None]
    if RUNS == 2:
        second = tl.load(places + pitch, outputs < pitch, 0.0).to(tl.float32)[:, None]
        found = tl.where(tl.arange(0, GROUP)[None, :] < GROUP // 2, found, second)
    return found


@triton.jit
def read_group(
    values: Value, scales: Value, offsets: Value, outputs: Value, pitch: Value, pair: Value, HALF: tl.constexpr,
    CODING: tl.constexpr,
) -> Value:  # fmt: skip
    """`[outputs, GROUP]` in float32: one of a pair of groups of quantised weights."""
    group = 2 * pair + HALF
    lines = (pair if CODING.bits == 4 else group) * pitch + outputs
    codes = tl.load(values + lines[:, None] * GROUP + tl.arange(0, GROUP)[None, :], (outputs < pitch)[:, None], 0)
    codes = codes.to(tl.int32)
    if CODING.bits == 4:
        codes = codes >> 4 * HALF & 15
    if CODING.is_float:
        levels = widen_codes(codes, CODING.bits)
    else:  # through the float that is 2 ** 23 more, at several times a conversion's rate
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + CODING.centre)
    if offsets is not None and not CODING.has_minimums:
        levels -= _read_factors(offsets, outputs, pitch, group, CODING.runs)
    weights = levels * _read_factors(scales, outputs, pitch, group, CODING.runs)
    if CODING.has_minimums:
        weights -= _read_factors(offsets, outputs, pitch, group, CODING.runs)
    return weights


@triton.jit
def multiply(
    starts: Value, live: Value, values: Value, scales: Value, offsets: Value, order: Value, outputs: Value,
    pitch: Value, size_k: Value, inputs: Value, begin: Value, end: Value, CODING: tl.constexpr, TYPE: tl.constexpr,
    EXACT: tl.constexpr, STEP: tl.constexpr,
) -> Value:  # fmt: skip
    """`[outputs, rows]`, summed in order along K from `begin` to `end`. The weights are the left operand."""
    total = tl.full((outputs.shape[0], starts.shape[0]), 0, tl.float32)
    if CODING.bits == 0:
        for at in range(begin, end, STEP):
            places, real = at + tl.arange(0, STEP), (outputs < pitch)[:, None]
            if STEP > BLOCK_K:
                real &= (places < end)[None, :]
            weights = tl.load(values + outputs[:, None] * size_k + places[None, :], real, 0.0)
            x = read_inputs(starts, live, order, places, tl.minimum(inputs, end), TYPE)
            total = dot(weights.to(TYPE), tl.trans(x), total, EXACT)
    else:
        for at in range(begin, end, BLOCK_K):
            for half in tl.static_range(2):
                weights = read_group(values, scales, offsets, outputs, pitch, at // BLOCK_K, half, CODING)
                x = read_inputs(starts, live, order, tl.arange(0, GROUP) + at + half * GROUP, inputs, TYPE)
                total = dot(narrow(weights, TYPE), tl.trans(x), total, EXACT)
    return total


@triton.jit
def finish(
    sums: Value, bias: Value, added: Value, residual: Value, out: Value, rows: Value, live: Value, tile: Value,
    count: Value, width: Value, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    """Turns `[rows, outputs]` sums, of `count` outputs in all, into results in rows of `width`."""
    OUTPUTS: tl.constexpr = sums.shape[1]
    outputs = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    real = live[:, None] & (outputs < count)[None, :]
    if bias is not None:
        sums += tl.load(bias + outputs, outputs < count, 0.0)[None, :]
    if added is not None:
        columns = outputs // 2 + outputs % 2 * (count // 2) if GATED else outputs
        sums += tl.load(added + rows[:, None] * count + columns[None, :], real, 0.0)
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], OUTPUTS // 2, 2)))
        if ACTIVATION == "clamped_gate":
            up = activate(up, "clamped_up")
        results = activate(gate, ACTIVATION) * up
        outputs = tile * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
        real = live[:, None] & (outputs < count // 2)[None, :]
    else:
        results = activate(sums, ACTIVATION)
    places = rows[:, None] * width + outputs[None, :]
    if residual is not None:
        results += tl.load(residual + places, real, 0.0)
    tl.store(out + places, results, real)
