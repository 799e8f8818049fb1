// Rounds floating-point weights to integers while a model loads. Each lane works on a row of its own.
#include <vector>

#include "codes.h"
#include "source.h"

namespace {

// Weight `at` of the rows whose words these are.
template <class Stored>
INLINE Vec weight_at(const Bits* words, int64_t at) {
  if constexpr (std::is_same_v<Stored, float>) return (Vec)words[2 * at];
  const Bits pair = words[at / 2 * 2];
  if constexpr (std::is_same_v<Stored, BFloat>) return (Vec)(at % 2 ? pair & 0xFFFF0000 : pair << 16);
  Half halves[LANES];
  store_low<uint16_t>(halves, pair >> at % 2 * 16);
  return load(halves);
}

// Undoes what staging does to the inputs, so that the products stay as they were.
INLINE void counter_rotate(Vec* weights, const float* factors) {
  for (int at = 0; at < GROUP; at++) weights[at] *= factors[at];
  UNROLLED for (int step = 1; step < GROUP; step *= 2)
    UNROLLED for (int at = 0; at < GROUP; at++) {
      if (at & step) continue;
      const Vec first = weights[at], second = weights[at + step];
      weights[at] = first + second, weights[at + step] = first - second;
    }
}

template <class Codes>
struct Rounder {
  static constexpr int COUNT = GROUP / Codes::SUBGROUPS;

  // The nearest integer that fits, with ties to even.
  static INLINE Vec level(Vec weight, Vec inverse) {
    const Vec rounder = broadcast(12582912.0f);  // 1.5 * 2^23 pushes the fraction out of a float
    const Vec high = broadcast(Codes::MIDDLE - 1), scaled = max(weight * inverse, broadcast(-Codes::MIDDLE));
    return ((scaled < high ? scaled : high) + rounder) - rounder;
  }

  static INLINE Vec inverse_of(Vec scale) { return scale == 0 ? Vec{} : 1 / scale; }

  // The scale of least squared error among a few. Its sign gives the odd level, -MIDDLE, to the larger side.
  static INLINE Vec best_scale(const Vec* weights, Vec extreme) {
    if (Codes::BITS == 8) return max(extreme, -extreme) / 127;
    const Vec inverse = inverse_of(extreme);
    Vec best = extreme / -Codes::MIDDLE, best_gain{};
    for (float beyond : {-1.0f, -0.6f, -0.3f, 0.0f, 0.3f, 0.6f, 1.0f}) {
      const Vec stretch = inverse * -(Codes::MIDDLE + beyond);
      Vec overlap{}, squares{};
      UNROLLED for (int at = 0; at < COUNT; at++) {
        const Vec own = level(weights[at], stretch);
        overlap = multiply_add(own, weights[at], overlap), squares = multiply_add(own, own, squares);
      }
      const Vec scale = overlap / max(squares, broadcast(1)), gain = scale * overlap;
      best = gain > best_gain ? scale : best, best_gain = max(gain, best_gain);
    }
    return best;
  }

  // Gives the scales of a subgroup, as float16. `faults` turns NaN where a weight or its scale is not finite.
  static INLINE Bits round(const Vec* weights, Bits* quads, Vec& faults) {
    Vec high = weights[0], negated_low = -high;
    UNROLLED for (int at = 0; at < COUNT; at++) {
      high = max(high, weights[at]), negated_low = max(negated_low, -weights[at]);
      faults += weights[at] * 0.0f;
    }
    Shorts scales;
    store_half(&scales, best_scale(weights, high > negated_low ? high : -negated_low));
    const Vec scale = load_half(&scales), inverse = inverse_of(scale);
    faults += scale * 0.0f;
    for (int quad = 0; quad < COUNT / 4; quad++) {
      quads[quad] = Bits{};
      UNROLLED for (int at = 0; at < 4; at++)
        quads[quad] |= (Bits)(__builtin_convertvector(level(weights[4 * quad + at], inverse), Ints) + Codes::MIDDLE) << 8 * at;
    }
    return __builtin_convertvector(scales, Bits);
  }
};

template <class Codes>
void round_group(const Matrix& matrix, int64_t panel, int64_t group, int half, const Vec* weights, Vec& faults) {
  const ScaleLayout<Codes> layout(matrix);
  Bits quads[QUADS];
  for (int at = 0; at < Codes::SUBGROUPS; at++) {
    const Bits scales = Rounder<Codes>::round(weights + at * Rounder<Codes>::COUNT, quads + at * QUADS / Codes::SUBGROUPS, faults);
    layout.write(matrix, panel, group * Codes::SUBGROUPS + at, 0, half, scales);
  }
  Codes::write(matrix, panel, group, half, quads);
}

template <class Stored>
void quantise_panel(const Quantise& call, int64_t panel, const float* factors) {
  const Matrix& matrix = call.matrix;
  constexpr int GROUP_WORDS = GROUP * sizeof(Stored) / 4;
  const Bits* words = read_panel(call.source, panel, matrix.groups * GROUP_WORDS);
  Vec faults[2] = {};
  for (int64_t group = 0; group < matrix.groups; group++)
    for (int half = 0; half < 2; half++) {
      Vec weights[GROUP];
      UNROLLED for (int at = 0; at < GROUP; at++) weights[at] = weight_at<Stored>(words + 2 * group * GROUP_WORDS + half, at);
      if (matrix.input_scales) counter_rotate(weights, factors + group * GROUP);
      with_codes(matrix.dtype, [&](auto codes) {
        if constexpr (!decltype(codes)::TABLE) round_group<decltype(codes)>(matrix, panel, group, half, weights, faults[half]);
      });
    }
  for (int half = 0; half < 2; half++) store_bits(call.faults + panel * PANEL + half * LANES, (Bits)(faults[half] != 0));
}

}  // namespace

void run(const Quantise& call, Team& team) {
  std::vector<float> factors(call.matrix.input_scales ? call.matrix.groups * GROUP : 0);
  for (size_t at = 0; at < factors.size(); at++) factors[at] = 1 / (GROUP * call.matrix.input_scales[at]);
  with_dtype(call.dtype, [&](auto stored) {
    team.for_each(call.rows, [&](int64_t panel) { quantise_panel<decltype(stored)>(call, panel, factors.data()); });
  });
}

void run(const SumSquares& call, Team& team) {
  constexpr int64_t ROWS = 32;
  with_dtype(call.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    team.for_each(ceil_div(call.rows, ROWS), [&](int64_t task) {
      for (int64_t row = task * ROWS; row < std::min(call.rows, (task + 1) * ROWS); row++) {
        const Stored* from = static_cast<const Stored*>(call.input) + row * call.width;
        Vec sums[2] = {};
        auto add = [&](const Stored* run) {
          UNROLLED for (int at = 0; at < 2; at++) sums[at] = multiply_add(load(run + at * LANES), load(run + at * LANES), sums[at]);
        };
        int64_t done = 0;
        for (; done + PANEL <= call.width; done += PANEL) __builtin_prefetch(from + done + 512), add(from + done);
        Stored rest[PANEL] = {};
        std::memcpy(rest, from + done, (call.width - done) * sizeof(Stored));
        add(rest);
        call.output[row] = sum_of(sums[0] + sums[1]);
      }
    });
  });
}
