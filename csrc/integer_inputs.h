// How a row's inputs are prepared for integer weights, one group at a time.
#pragma once

#include "kernels.h"

constexpr int VECTORS = GROUP / LANES;

// A group's largest magnitude, or NaN if it has one.
INLINE float group_peak(const Vec* inputs, int vectors = VECTORS) {
  Ints peaks{};  // as bits, magnitudes keep their order, and NaN is the greatest
  _Pragma("GCC unroll 8") for (int at = 0; at < vectors; at++) {
    const Ints magnitudes = (Ints)inputs[at] & 0x7FFFFFFF;
    peaks = peaks > magnitudes ? peaks : magnitudes;
  }
  return __builtin_bit_cast(float, max_of(peaks));
}

// Rounds a group to [-127, 127], and gives its scale. NaN and infinity end up in the scale.
INLINE float round_group(const Vec* inputs, float peak, Ints* rounded, int vectors = VECTORS) {
  const float inverse = peak > 1e-28f ? 127 / peak : 0;
  const Vec rounder = broadcast(12582912.0f);  // 1.5 * 2^23 pushes the fraction out of a float
  _Pragma("GCC unroll 8") for (int at = 0; at < vectors; at++)
    rounded[at] = inverse ? (Ints)multiply_add(inputs[at], broadcast(inverse), rounder) - (Ints)rounder : Ints{};
  return peak * (1.0f / 127);
}

// The sum of the vectors of one subgroup.
template <class Codes, class Vector>
INLINE Vector subgroup_sum(const Vector* group, int subgroup) {
  constexpr int EACH = VECTORS / Codes::SUBGROUPS;
  Vector sum{};
  UNROLLED for (int at = 0; at < EACH; at++) sum += group[subgroup * EACH + at];
  return sum;
}

template <int MASK>
constexpr int partner_of(int lane) { return lane ^ MASK; }

// The Walsh-Hadamard transform of a vector, with no normalisation.
template <int STEP = 1>
INLINE Vec hadamard(Vec vector) {
  const Bits own = (Bits)vector;
  vector = (Vec)permute<partner_of<STEP>>(own, own) + (Vec)(own ^ ((lane_numbers() & STEP) << (31 - __builtin_ctz(STEP))));
  if constexpr (2 * STEP < LANES) return hadamard<2 * STEP>(vector);
  return vector;
}

// The same for a group.
INLINE void rotate(Vec* group) {
  UNROLLED for (int at = 0; at < VECTORS; at++) group[at] = hadamard(group[at]);
  UNROLLED for (int step = 1; step < VECTORS; step *= 2)
    UNROLLED for (int at = 0; at < VECTORS; at++) {
      if (at & step) continue;
      const Vec first = group[at], second = group[at + step];
      group[at] = first + second, group[at + step] = first - second;
    }
}

// A group of a row's inputs, in the weights' order, and scaled and rotated if they were.
struct InputGroup {
  Vec values[VECTORS];

  InputGroup() = default;

  INLINE InputGroup(const Matrix& matrix, const float* input, int64_t group) {
    UNROLLED for (int at = 0; at < VECTORS; at++) values[at] = gather(matrix, input, group * GROUP + at * LANES);
    if (!matrix.input_scales) return;
    UNROLLED for (int at = 0; at < VECTORS; at++) values[at] *= load(matrix.input_scales + group * GROUP + at * LANES);
    rotate(values);
  }

 private:
  static INLINE Vec gather(const Matrix& matrix, const float* input, int64_t first) {
    if (!matrix.order) return load_some(input + first, matrix.in_features - first);
    float lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = matrix.order[first + lane] < 0 ? 0 : input[matrix.order[first + lane]];
    return load(lanes);
  }
};
