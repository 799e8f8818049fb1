// AVX-512: 32 registers of 16 floats, and on newer CPUs a bfloat16 dot product.
#pragma once

#include <immintrin.h>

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

inline void spin_hint() { _mm_pause(); }

#ifdef SPANWISE_BF16_DOT
// Each lane of a and b holds two bfloat16 values; both products are added to the lane of c.
inline Vec dot_pairs(Vec a, Vec b, Vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
#endif
