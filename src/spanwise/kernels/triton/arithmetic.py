"""Rounding, matmuls of tiles and activations, for use inside kernels."""

import torch
import triton
import triton.language as tl
from triton.language import tensor as Value

TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}

# The interpreter holds bfloat16 as integers: it truncates to them, and multiplies their bits.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def narrow(x: Value, TYPE: tl.constexpr, SATURATES: tl.constexpr = True) -> Value:
    """Rounds to the nearest. Float16 saturates, unless the caller knows that it need not."""
    if x.dtype != TYPE:
        x = x.to(tl.float32)
        if SATURATES and tl.float16 == TYPE:
            x = tl.clamp(x, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL)
        if INTERPRETED and tl.bfloat16 == TYPE:
            bits = x.to(tl.uint32, bitcast=True)
            x = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16).to(TYPE, bitcast=True)
    return x.to(TYPE)


@triton.jit
def _as_tf32(x: Value) -> Value:
    """What a tensor core reads of a float32."""
    return (x.to(tl.uint32, bitcast=True) >> 13 << 13).to(tl.float32, bitcast=True)


@triton.jit
def dot(left: Value, right: Value, total: Value, EXACT: tl.constexpr) -> Value:
    """`total + left @ right`. Float32 operands go through tensor cores as TF32 unless it is `EXACT`."""
    if INTERPRETED:  # in float64, as the order of NumPy's sums depends on the shapes
        if left.dtype == tl.float32 and not EXACT:
            left, right = _as_tf32(left), _as_tf32(right)
        total += tl.dot(left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64)).to(tl.float32)
    else:
        total = tl.dot(left, right, total, input_precision="ieee" if EXACT else "tf32")
    return total


@triton.jit
def tanh(x: Value) -> Value:
    return 1 - 2 / (tl.exp(2 * x) + 1)


@triton.jit
def activate(x: Value, NAME: tl.constexpr) -> Value:
    if NAME == "silu":
        x = x / (1 + tl.exp(-x))
    elif NAME == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif NAME == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif NAME == "tanh":
        x = tanh(x)
    elif NAME == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif NAME == "clamped_gate":
        x = tl.where(x > 7, 7.0, x)
        x = x / (1 + tl.exp(-1.702 * x))
    elif NAME == "clamped_up":
        x = tl.clamp(x, -7.0, 7.0, propagate_nan=tl.PropagateNan.ALL) + 1
    else:
        tl.static_assert(NAME == "identity")
    return x
