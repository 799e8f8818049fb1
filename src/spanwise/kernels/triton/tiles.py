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
def read_group(
    values: Value, scales: Value, zeros: Value, outputs: Value, pitch: Value, pair: Value, HALF: tl.constexpr,
    BITS: tl.constexpr,
) -> Value:  # fmt: skip
    """`[outputs, GROUP]` in float32: one of a pair of groups of quantised weights."""
    real, places = outputs < pitch, (2 * pair + HALF) * pitch + outputs
    lines = pair * pitch + outputs if BITS == 4 else places
    levels = tl.load(values + lines[:, None] * GROUP + tl.arange(0, GROUP)[None, :], real[:, None], 0).to(tl.int32)
    if BITS == 4:
        levels = levels >> 4 * HALF & 15
    raised = (levels | 0x4B000000).to(tl.float32, bitcast=True)  # 2 ** 23 more, at several times a conversion's rate
    if values.dtype.element_ty == tl.int8:
        centred = widen_codes(levels, BITS)
    elif zeros is None:
        centred = raised - (8388608.0 + (1 << BITS - 1))
    else:
        centred = raised - 8388608.0 - tl.load(zeros + places, real, 0.0).to(tl.float32)[:, None]
    return centred * tl.load(scales + places, real, 0.0).to(tl.float32)[:, None]


@triton.jit
def multiply(
    starts: Value, live: Value, values: Value, scales: Value, zeros: Value, order: Value, outputs: Value, pitch: Value,
    size_k: Value, inputs: Value, begin: Value, end: Value, BITS: tl.constexpr, TYPE: tl.constexpr, EXACT: tl.constexpr,
) -> Value:  # fmt: skip
    """`[outputs, rows]`, summed in order along K from `begin` to `end`.

    The weights are the left operand. Its height decides which instruction multiplies, and the rows' count does not.
    """
    STEP: tl.constexpr = BLOCK_K if BITS != 0 or tl.float32 != TYPE else GROUP
    total = tl.full((outputs.shape[0], starts.shape[0]), 0, tl.float32)
    for at in range(begin, end, STEP):
        if BITS == 0:
            places = at + tl.arange(0, STEP)
            weights = tl.load(values + outputs[:, None] * size_k + places[None, :], (outputs < pitch)[:, None], 0.0)
            x = read_inputs(starts, live, order, places, inputs, TYPE)
            total = dot(weights.to(TYPE), tl.trans(x), total, EXACT)
        else:
            for half in tl.static_range(2):
                weights = read_group(values, scales, zeros, outputs, pitch, at // STEP, half, BITS)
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
