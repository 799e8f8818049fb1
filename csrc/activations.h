// The functions that a matmul may end with.
#pragma once

#include "kernels.h"

// x * sigmoid(gate).
INLINE Vec gated_by(Vec x, Vec gate) {
  const Vec limit = broadcast(88.0f);
  return x / (1.0f + exp(-gate > limit ? limit : -gate));
}

INLINE Vec tanh(Vec x) { return gated_by(broadcast(2), x + x) - 1.0f; }

// x times the normal distribution below x. Its tail is Abramowitz and Stegun's 7.1.26, good to 1e-7.
INLINE Vec gelu(Vec x) {
  const Vec t = 1.0f / multiply_add(max(x, -x), broadcast(0.3275911f * 0.70710678f), broadcast(1));
  Vec series = broadcast(1.061405429f / 2);
  UNROLLED for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = multiply_add(series, t, broadcast(term / 2));
  const Vec tail = series * t * exp(x * x * -0.5f);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// gpt-oss's SwiGLU is clamped_gate(gate) * clamped_up(up). Both keep a NaN.
INLINE Vec at_most(Vec x, float limit) { return x > limit ? broadcast(limit) : x; }
INLINE Vec clamped_gate(Vec x) { return gated_by(at_most(x, 7), 1.702f * at_most(x, 7)); }
INLINE Vec clamped_up(Vec x) { return 1.0f - at_most(-at_most(x, 7), 7); }

// Calls body with the function, so that a loop over a tile chooses it once.
template <class Body>
INLINE void with_activation(Activation activation, Body body) {
  switch (activation) {
    case IDENTITY: return body([](Vec x) { return x; });
    case SILU: return body([](Vec x) { return gated_by(x, x); });
    case GELU: return body([](Vec x) { return gelu(x); });
    case GELU_TANH: return body([](Vec x) { return gated_by(x, x * (1.59576912f + 0.07135481627f * x * x)); });
    case RELU: return body([](Vec x) { return x < 0.0f ? Vec{} : x; });
    case TANH: return body([](Vec x) { return tanh(x); });
    case SIGMOID: return body([](Vec x) { return gated_by(broadcast(1), x); });
    case CLAMPED_GATE: return body([](Vec x) { return clamped_gate(x); });
    case CLAMPED_UP: return body([](Vec x) { return clamped_up(x); });
  }
}
