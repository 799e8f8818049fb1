// NEON on 64-bit Arm: 32 registers of 4 floats.
#pragma once

#include <arm_neon.h>

constexpr int LANES = 4;
constexpr int ACCUMULATORS = 24;
using Vec = float __attribute__((vector_size(16)));

inline Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

inline Vec load_half(const void* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(static_cast<const uint16_t*>(from))));
}

inline void store_half(void* to, Vec value) {
  vst1_u16(static_cast<uint16_t*>(to), vreinterpret_u16_f16(vcvt_f16_f32(value)));
}

inline void spin_hint() { asm volatile("yield"); }
