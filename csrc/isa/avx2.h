// AVX2 with FMA and F16C: 16 registers of 8 floats.
#pragma once

#include <immintrin.h>

#include <cstdint>

constexpr int LANES = 8;
constexpr int ACCUMULATORS = 12;
using Vec = float __attribute__((vector_size(32)));

inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

inline Vec load_half(const void* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}

inline void store_half(void* to, Vec value) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

inline void stream(float* to, Vec value) { _mm256_stream_ps(to, value); }
inline void finish_streaming() { _mm_sfence(); }

inline void spin_hint() { _mm_pause(); }

using Ints = int32_t __attribute__((vector_size(32)));

// Keeps the compiler from regrouping a chain of integer sums, which would spill them.
inline Ints settled(Ints value) {
  asm volatile("" : "+x"(value));
  return value;
}

// Each byte of `indices`, which are below 16, picks one of the table's.
inline Ints look_up_bytes(const uint8_t* table, Ints indices) {
  return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table)), (__m256i)indices);
}

inline Ints load_narrow(const int8_t* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)); }

inline void store_narrow(int8_t* to, Ints values) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(shorts, shorts));
}

#ifdef SPANWISE_BYTE_DOT
#define BYTE_DOT
constexpr bool SIGNED_DOT = false;  // the weights are unsigned
inline Ints dot_bytes(Ints sums, Ints weights, Ints values) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)values);
}
#else
// Both add the products of adjacent pairs: of unsigned and signed bytes, and of 16-bit values.
inline Ints pair_bytes(Ints weights, Ints values) { return (Ints)_mm256_maddubs_epi16((__m256i)weights, (__m256i)values); }
inline Ints pair_shorts(Ints a, Ints b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

// Each four lie as 0, 2, 1, 3, to meet a lane's even bytes and then its odd ones.
inline void store_narrow(int16_t* to, Ints values) {
  const __m256i paired = _mm256_shuffle_epi32((__m256i)values, 0xD8);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm_packs_epi32(_mm256_castsi256_si128(paired), _mm256_extracti128_si256(paired, 1)));
}
#endif
