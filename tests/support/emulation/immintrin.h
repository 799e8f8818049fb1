// Stands in for the compiler's header: the few AVX-512 instructions that csrc/isa/avx512.h names,
// lane by lane as Intel's manual defines them. With it, the 16-lane kernels run on any CPU.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

using __m512 = float __attribute__((vector_size(64)));
using __m512bh = uint16_t __attribute__((vector_size(64)));
#ifdef __aarch64__
using __m256i = __fp16 __attribute__((vector_size(32)));
#else
using __m256i = _Float16 __attribute__((vector_size(32)));
#endif
constexpr int _MM_FROUND_TO_NEAREST_INT = 0, _MM_FROUND_TO_NEG_INF = 1, _MM_FROUND_NO_EXC = 8, _CMP_NLT_UQ = 21;

#define OUT_OF_LINE inline __attribute__((noinline))  // unrolled tiles of these take minutes to compile

OUT_OF_LINE __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int lane = 0; lane < 16; lane++) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}

OUT_OF_LINE __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  auto widen = [](uint16_t bits) { return __builtin_bit_cast(float, uint32_t(bits) << 16); };
  for (int lane = 0; lane < 16; lane++)
    for (int at : {2 * lane + 1, 2 * lane}) sum[lane] = std::fma(widen(a[at]), widen(b[at]), sum[lane]);
  return sum;
}

OUT_OF_LINE __m512 _mm512_cvtph_ps(__m256i halves) { return __builtin_convertvector(halves, __m512); }
OUT_OF_LINE __m256i _mm512_cvtps_ph(__m512 floats, int) { return __builtin_convertvector(floats, __m256i); }

inline __m256i _mm256_loadu_si256(const void* from) {
  __m256i value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void _mm256_storeu_si256(void* to, __m256i value) { std::memcpy(to, &value, sizeof value); }
inline void _mm_pause() {}
inline void _mm_sfence() {}
inline void _mm512_stream_ps(float* to, __m512 value) { __builtin_memcpy(to, &value, sizeof value); }

using __m512i = int32_t __attribute__((vector_size(64)));
constexpr int _MM_PERM_DBCA = 0xD8;

template <class Part>
struct Parts {
  Part at[64 / sizeof(Part)];
  explicit Parts(__m512i whole) { std::memcpy(at, &whole, 64); }
};

OUT_OF_LINE __m512i _mm512_shuffle_epi32(__m512i a, int order) {
  __m512i result;
  for (int lane = 0; lane < 16; lane++) result[lane] = a[lane / 4 * 4 + (order >> lane % 4 * 2 & 3)];
  return result;
}

using __m128i = int32_t __attribute__((vector_size(16)));

inline __m128i _mm_loadu_si128(const void* from) {
  __m128i value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

OUT_OF_LINE __m512i _mm512_cvtepi8_epi32(__m128i bytes) {
  return __builtin_convertvector((int8_t __attribute__((vector_size(16))))bytes, __m512i);
}

OUT_OF_LINE __m512i _mm512_broadcast_i32x4(__m128i part) {
  __m512i whole;
  for (int lane = 0; lane < 16; lane++) whole[lane] = part[lane % 4];
  return whole;
}

OUT_OF_LINE __m512i _mm512_shuffle_epi8(__m512i a, __m512i order) {
  const Parts<uint8_t> x(a), places(order);
  uint8_t bytes[64];
  for (int at = 0; at < 64; at++) bytes[at] = places.at[at] & 128 ? 0 : x.at[at / 16 * 16 + places.at[at] % 16];
  std::memcpy(&a, bytes, 64);
  return a;
}

OUT_OF_LINE __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  const Parts<uint8_t> x(a);
  const Parts<int8_t> y(b);
  for (int at = 0; at < 64; at++) sum[at / 4] += x.at[at] * y.at[at];
  return sum;
}

OUT_OF_LINE __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  const Parts<int16_t> x(a), y(b);
  __m512i sum{};
  for (int at = 0; at < 32; at++) sum[at / 2] += x.at[at] * y.at[at];
  return sum;
}

OUT_OF_LINE __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  const Parts<uint8_t> x(a);
  const Parts<int8_t> y(b);
  int16_t sums[32];
  for (int at = 0; at < 64; at += 2) sums[at / 2] = std::clamp(x.at[at] * y.at[at] + x.at[at + 1] * y.at[at + 1], -32768, 32767);
  std::memcpy(&a, sums, 64);
  return a;
}

inline __m512i _mm512_castsi256_si512(__m256i low) {
  __m512i whole{};
  std::memcpy(&whole, &low, sizeof low);
  return whole;
}

OUT_OF_LINE __m512i _mm512_permutex2var_epi16(__m512i a, __m512i order, __m512i b) {
  const Parts<uint16_t> x(a), y(b), places(order);
  __m512bh result;
  for (int at = 0; at < 32; at++) result[at] = (places.at[at] & 32 ? y : x).at[places.at[at] & 31];
  return (__m512i)result;
}

using __m256bh = uint16_t __attribute__((vector_size(32)));

OUT_OF_LINE __m256bh _mm512_cvtneps_pbh(__m512 floats) {
  __m256bh result;
  for (int lane = 0; lane < 16; lane++) {
    const float value = floats[lane];
    const uint32_t bits = __builtin_bit_cast(uint32_t, value);
    if (std::isnan(value)) result[lane] = bits >> 16 | 0x40;
    else if (std::fpclassify(value) == FP_SUBNORMAL) result[lane] = bits >> 16 & 0x8000;
    else result[lane] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return result;
}

OUT_OF_LINE __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  const __m256bh halves[] = {_mm512_cvtneps_pbh(low), _mm512_cvtneps_pbh(high)};
  return __builtin_bit_cast(__m512bh, halves);
}

OUT_OF_LINE __m512 _mm512_reduce_ps(__m512 a, int) {  // rounding down, whatever the mode
  for (int lane = 0; lane < 16; lane++) a[lane] = std::isinf(a[lane]) ? 0 : std::min(a[lane] - std::floor(a[lane]), 0x1.FFFFFEp-1f);
  return a;
}

OUT_OF_LINE uint16_t _mm512_cmp_ps_mask(__m512 a, __m512 b, int) {  // not less than, whatever the predicate
  uint16_t mask = 0;
  for (int lane = 0; lane < 16; lane++) mask |= !(a[lane] < b[lane]) << lane;
  return mask;
}

OUT_OF_LINE __m512 _mm512_maskz_scalef_ps(uint16_t mask, __m512 a, __m512 b) {
  for (int lane = 0; lane < 16; lane++) a[lane] = mask >> lane & 1 ? a[lane] * std::exp2(std::floor(b[lane])) : 0;
  return a;
}
