// AVX-512: 32 registers of 16 floats, and on newer CPUs a bfloat16 dot product.
#pragma once

#include <immintrin.h>

#include <cstdint>

constexpr int LANES = 16;
constexpr int ACCUMULATORS = 24;
using Vec = float __attribute__((vector_size(64)));

inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

inline Vec load_half(const void* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
}

inline void store_half(void* to, Vec value) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

// Stores an aligned vector past the caches. Other threads see it only after `finish_streaming`.
inline void stream(float* to, Vec value) { _mm512_stream_ps(to, value); }
inline void finish_streaming() { _mm_sfence(); }

inline void spin_hint() { _mm_pause(); }

#ifdef SPANWISE_BF16_DOT
// Each lane of a and b holds two bfloat16 values; both products are added to the lane of c.
inline Vec dot_pairs(Vec a, Vec b, Vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }

// Two runs of bfloat16 values, as one pair in each lane.
inline Vec load_pairs(const void* first, const void* second) {
  using Places = int16_t __attribute__((vector_size(64)));
  constexpr Places ORDER = {0, 32, 1, 33, 2,  34, 3,  35, 4,  36, 5,  37, 6,  38, 7,  39,
                            8, 40, 9, 41, 10, 42, 11, 43, 12, 44, 13, 45, 14, 46, 15, 47};
  auto run = [](const void* from) { return _mm512_castsi256_si512(_mm256_loadu_si256(static_cast<const __m256i*>(from))); };
  return (Vec)_mm512_permutex2var_epi16(run(first), (__m512i)ORDER, run(second));
}

inline void store_bfloat(void* to, Vec value) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), (__m256i)_mm512_cvtneps_pbh(value));
}

inline void store_bfloats(void* to, Vec first, Vec second) {
  const auto both = _mm512_cvtne2ps_pbh(second, first);
  __builtin_memcpy(to, &both, sizeof both);
}

// 2 ^ x for x up to 0, to the 1e-4 that a bfloat16 needs. Exactly 1 at 0, and 0 below -125.
inline Vec rough_exp2(Vec x) {
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC), one = Vec{} + 1;
  const Vec series = multiply_add(multiply_add(0.0770654f * one, fraction, 0.2276472f * one), fraction, 0.6951162f * one);
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, -125 * one, _CMP_NLT_UQ), multiply_add(series, fraction, one), x);
}
#endif

using Ints = int32_t __attribute__((vector_size(64)));

// Keeps the compiler from regrouping a chain of integer sums, which would spill them.
inline Ints settled(Ints value) {
#ifdef __AVX512F__
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// Each byte of `indices`, which are below 16, picks one of the table's.
inline Ints look_up_bytes(const uint8_t* table, Ints indices) {
  return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table)), (__m512i)indices);
}

inline Ints load_narrow(const int8_t* from) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)from)); }

inline void store_narrow(int8_t* to, Ints values) {
  const auto narrow = __builtin_convertvector(values, int8_t __attribute__((vector_size(16))));
  __builtin_memcpy(to, &narrow, sizeof narrow);
}

#ifdef SPANWISE_BYTE_DOT
#define BYTE_DOT
constexpr bool SIGNED_DOT = false;  // the weights are unsigned
inline Ints dot_bytes(Ints sums, Ints weights, Ints values) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)values);
}
#else
// Both add the products of adjacent pairs: of unsigned and signed bytes, and of 16-bit values.
inline Ints pair_bytes(Ints weights, Ints values) { return (Ints)_mm512_maddubs_epi16((__m512i)weights, (__m512i)values); }
inline Ints pair_shorts(Ints a, Ints b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

// Each four lie as 0, 2, 1, 3, to meet a lane's even bytes and then its odd ones.
inline void store_narrow(int16_t* to, Ints values) {
  const Ints paired = (Ints)_mm512_shuffle_epi32((__m512i)values, _MM_PERM_DBCA);
  const auto narrow = __builtin_convertvector(paired, int16_t __attribute__((vector_size(32))));
  __builtin_memcpy(to, &narrow, sizeof narrow);
}
#endif
