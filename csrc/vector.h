// The vector type that every kernel is written over. isa/ holds the little that differs by CPU.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(SPANWISE_AVX512)
#include "isa/avx512.h"
#elif defined(SPANWISE_AVX2)
#include "isa/avx2.h"
#else
#include "isa/neon.h"
#endif

// Register tiles stay in registers only if their loops are unrolled and their helpers inlined.
#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));
using Bytes = uint8_t __attribute__((vector_size(sizeof(Vec))));
using Shorts = uint16_t __attribute__((vector_size(sizeof(Vec) / 2)));

struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };

// Calls body with a count in [1, MOST] as a compile-time constant.
template <int MOST, class Body>
INLINE void with_constant(int64_t count, Body body) {
  if (count >= MOST) body(std::integral_constant<int, MOST>{});
  else if constexpr (MOST > 1) with_constant<MOST - 1>(count, body);
}

constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

INLINE Vec broadcast(float value) { return value - Vec{}; }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

INLINE Vec load(const float* from) {
  Vec value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Vec load(const Half* from) { return load_half(from); }

INLINE Vec load(const int8_t* from) { return __builtin_convertvector(load_narrow(from), Vec); }

INLINE Vec load(const BFloat* from) {
  Shorts bits;
  std::memcpy(&bits, from, sizeof bits);
  return (Vec)(__builtin_convertvector(bits, Bits) << 16);
}

INLINE Bits load_bits(const void* from) {
  Bits value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE void store_bits(void* to, Bits value) { std::memcpy(to, &value, sizeof value); }

INLINE void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }

// Saturates, since one infinite key would turn a whole softmax into NaN.
INLINE void store(Half* to, Vec value) {
  const Vec limit = broadcast(65504.0f);
  store_half(to, value > limit ? limit : (value < -limit ? -limit : value));
}

// Rounds to nearest, ties to even.
INLINE void store(BFloat* to, Vec value) {
#ifdef SPANWISE_BF16_DOT
  store_bfloat(to, value);
#else
  Bits bits = (Bits)value;
  bits = value == value ? (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 : Bits{} + 0x7FC0;
  Shorts narrow = __builtin_convertvector(bits, Shorts);
  std::memcpy(to, &narrow, sizeof narrow);
#endif
}

INLINE Bits lane_numbers() {
  constexpr uint32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_bits(NUMBERS);
}

// The 32 bits at an address, in every lane.
INLINE Ints spread(const void* lane) {
  int32_t bits;
  std::memcpy(&bits, lane, sizeof bits);
  return Ints{} + bits;
}

// Loads up to `count` values, so that a row's tail takes the same arithmetic as its body.
INLINE Vec load_some(const float* from, int64_t count, float fill = 0) {
  if (__builtin_expect(count >= LANES, 1)) return load(from);
  float lanes[LANES];
  for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane < count ? from[lane] : fill;
  return load(lanes);
}

INLINE void store_some(float* to, Vec value, int64_t count) {
  if (__builtin_expect(count >= LANES, 1)) return store(to, value);
  float lanes[LANES];
  store(lanes, value);
  for (int lane = 0; lane < count; lane++) to[lane] = lanes[lane];
}

template <class Lane, int COUNT>
struct Lanes {
  typedef Lane Type __attribute__((vector_size(COUNT * sizeof(Lane))));
};

// Stores the low bits of each lane.
template <class Element>
INLINE void store_low(void* to, Bits value) {
  const auto narrow = __builtin_convertvector(value, typename Lanes<Element, LANES>::Type);
  std::memcpy(to, &narrow, sizeof narrow);
}

// Element i of the result is element PLACE(i) of a and b, end to end. The compiler picks the instructions.
template <int (*PLACE)(int), class Vector, int... AT>
INLINE Vector permute(Vector a, Vector b, std::integer_sequence<int, AT...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, PLACE(AT)...);
#else
  return __builtin_shuffle(a, b, Vector{PLACE(AT)...});
#endif
}

template <int (*PLACE)(int), class Vector>
INLINE Vector permute(Vector a, Vector b) {
  return permute<PLACE>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

// Folds the upper half of the lanes onto the lower, until one is left.
template <class Vector, class Combine>
INLINE auto reduce(Vector value, Combine combine) {
  using Lane = std::decay_t<decltype(value[0])>;
  constexpr int COUNT = sizeof value / sizeof(Lane);
  if constexpr (COUNT == 4) {
    const Vector pairs = combine(value, Vector{value[2], value[3], value[0], value[1]});
    return Lane(combine(pairs, Vector{pairs[1], pairs[0], pairs[3], pairs[2]})[0]);
  } else {
    typename Lanes<Lane, COUNT / 2>::Type halves[2];
    std::memcpy(halves, &value, sizeof value);
    return reduce(combine(halves[0], halves[1]), combine);
  }
}

template <class Vector>
INLINE auto sum_of(Vector value) { return reduce(value, [](auto a, auto b) { return a + b; }); }
template <class Vector>
INLINE auto max_of(Vector value) { return reduce(value, [](auto a, auto b) { return a > b ? a : b; }); }

// exp(x) for x up to 88, as 2^n * exp(r) with |r| <= ln(2) / 2. Exactly 0 below -87 and 1 at 0.
INLINE Vec exp(Vec x) {
  const Vec rounder = broadcast(12582912.0f);  // 1.5 * 2^23 pushes the fraction out of a float
  Vec shifted = multiply_add(x, broadcast(1.44269504f), rounder);
  Vec n = shifted - rounder;
  Vec r = multiply_add(n, broadcast(-0.693359375f), x);  // ln(2) in two parts keeps r exact
  r = multiply_add(n, broadcast(2.12194440e-4f), r);
  Vec series = broadcast(1.0f / 720);
  UNROLLED for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = multiply_add(series, r, broadcast(term));
  Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < broadcast(-87.0f) ? Vec{} : series * power;
}
