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

inline void stream(float* to, Vec value) { vst1q_f32(to, value); }
inline void finish_streaming() {}

inline void spin_hint() { asm volatile("yield"); }

using Ints = int32_t __attribute__((vector_size(16)));

// Keeps the compiler from regrouping a chain of integer sums, which would spill them.
inline Ints settled(Ints value) {
  asm volatile("" : "+w"(value));
  return value;
}

// Each byte of `indices`, which are below 16, picks one of the table's.
inline Ints look_up_bytes(const uint8_t* table, Ints indices) { return (Ints)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices); }

inline Ints load_narrow(const int8_t* from) {
  int32_t four;
  __builtin_memcpy(&four, from, sizeof four);
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four)))));
}

inline void store_narrow(int8_t* to, Ints values) {
  const int16x4_t shorts = vmovn_s32((int32x4_t)values);
  const int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
  __builtin_memcpy(to, &bytes, 4);
}

#define BYTE_DOT
constexpr bool SIGNED_DOT = true;  // the weights are signed
inline Ints dot_bytes(Ints sums, Ints weights, Ints values) {
  const int8x16_t a = (int8x16_t)weights, b = (int8x16_t)values;
#ifdef SPANWISE_BYTE_DOT
  return (Ints)vdotq_s32((int32x4_t)sums, a, b);
#else
  // Two products fit 16 bits, since no value is -128.
  return (Ints)vpadalq_s16((int32x4_t)sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}
