// Stands in for AVX-VNNI's dot product of bytes, which qemu lacks, as Intel's manual defines it.
#pragma once

#include <immintrin.h>

inline __attribute__((noinline)) __m256i plain_dpbusd(__m256i sums, __m256i a, __m256i b) {
  __v8si lanes = (__v8si)sums;
  for (int at = 0; at < 32; at++) lanes[at / 4] += ((__v32qu)a)[at] * ((__v32qs)b)[at];
  return (__m256i)lanes;
}

#define _mm256_dpbusd_avx_epi32 plain_dpbusd
