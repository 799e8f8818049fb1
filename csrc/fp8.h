// FP8 weights: an e4m3 byte for each, and a float32 scale for each output and group of inputs.
//
// The bytes lie as the weights of a bfloat16 panel do, and `scales` is [panel][group][PANEL]. Each byte is widened to
// the bfloat16 of the same value, and a group's scale multiplies its partial sums, so no weight is ever rounded.
#pragma once

#include "bfloat12.h"

namespace fp8 {

using bfloat12::joined, bfloat12::VECTOR;

constexpr int MAX_GROUP_FEATURES = 128;

// Bytes are joined within each 16, so they are first dealt out in eights: the vector's first half to the start of each
// 16, and its second half to the end.
constexpr int dealt(int at) { return at % 2 * VECTOR / 16 + at / 2; }

// A normal number only moves its bits and adds to its exponent. Two tables do the addition, and mend the others.
// Their places are NaN, zero, the seven subnormal numbers, and then all the rest.
inline constexpr uint8_t ADDED_TO_HIGH[16] = {0x78, 0, 0x3B, 0x3B, 0x3B, 0x3C, 0x3C, 0x3C, 0x3C, 0x3C};
inline constexpr uint8_t FLIPPED_IN_LOW[16] = {0, 0, 0x10, 0xA0, 0xF0, 0x40, 0x70, 0x20, 0x10, 0};

// One vector of bytes, which is two inputs of a panel.
INLINE void widen_pair(const uint8_t* from, BFloat* to) {
  const auto eights = (Lanes<uint64_t, VECTOR / 8>::Type)load_bits(from);
  const Bits bytes = (Bits)permute<dealt>(eights, eights);
  const Bytes next = ((Bytes)bytes + 1) & 0x7F, last = Bytes{} + 9;
  const Ints places = (Ints)(next < last ? next : last);
  const Bytes low = (Bytes)(bytes << 4 & 0xF0F0F0F0) ^ (Bytes)look_up_bytes(FLIPPED_IN_LOW, places);
  const Bytes magnitude = (Bytes)(bytes >> 4 & 0x07070707) + (Bytes)look_up_bytes(ADDED_TO_HIGH, places);
  const Bytes high = magnitude | (Bytes)(bytes & 0x80808080);
  store_bits(to, (Bits)permute<joined<0>>(low, high));
  store_bits(to + PANEL, (Bits)permute<joined<1>>(low, high));
}

__attribute__((noinline)) inline void widen(const uint8_t* from, BFloat* to, int64_t inputs) {
  for (int64_t at = 0; at < inputs * PANEL; at += VECTOR) widen_pair(from + at, to + at);
}

inline const uint8_t* weights_of(const Matrix& matrix, int64_t panel) {
  return static_cast<const uint8_t*>(matrix.weights) + panel * padded_features(matrix) * PANEL;
}

inline const float* scales_of(const Matrix& matrix, int64_t panel) {
  return static_cast<const float*>(matrix.scales) + panel * matrix.groups * PANEL;
}

INLINE void prefetch_scales(const float* scales) {
  for (int at = 0; at < PANEL; at += LINE / sizeof(float)) __builtin_prefetch(scales + 4 * PANEL + at);
}

}  // namespace fp8
