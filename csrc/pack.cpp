// Prepares weights while a model loads.
#include "kernels.h"

namespace {

template <class Element>
void transpose_rows(const Pack& call, int64_t first, int64_t end) {
  constexpr int64_t STRIP = 64 / sizeof(Element);  // a line of each row at a time, so that the panel's stay cached
  for (int64_t start = 0; start < call.length; start += STRIP) {
    const int64_t count = std::min(STRIP, call.length - start);
    for (int64_t row = first; row < end; row++) {
      const char* from = static_cast<const char*>(call.input) + row * call.input_stride + start * sizeof(Element);
      const int64_t column = call.columns[row];
      Element* to = static_cast<Element*>(call.panels) + (column / PANEL * call.padded_length + start) * PANEL + column % PANEL;
      __builtin_prefetch(from + 256);
      with_constant<2>(count == STRIP ? 2 : 1, [&](auto kind) {
        UNROLLED for (int64_t at = 0; at < (kind == 2 ? STRIP : count); at++)
          std::memcpy(to + at * PANEL, from + at * sizeof(Element), sizeof(Element));
      });
    }
  }
}

constexpr int VECTORS = GROUP / LANES;

// The nearest multiples of `scale` that fit in `bits`, with ties to even.
INLINE void round_group(const Vec* weights, float scale, int64_t bits, Vec* levels) {
  const Vec rounder = broadcast(12582912.0f);  // 1.5 * 2^23 pushes the fraction out of a float
  const Vec low = broadcast(-(1 << (bits - 1))), high = -low - 1.0f;
  const float inverse = scale == 0 ? 0 : 1 / scale;
  UNROLLED for (int at = 0; at < VECTORS; at++) {
    const Vec scaled = max(weights[at] * inverse, low);
    levels[at] = ((scaled < high ? scaled : high) + rounder) - rounder;
  }
}

// The scale of least squared error among a few. Its sign gives the odd level, -8, to the larger side.
INLINE float int4_scale(const Vec* weights, float extreme) {
  float best = extreme / -8, best_gain = 0;
  UNROLLED for (float reach : {7.0f, 7.6f, 8.0f, 8.4f, 9.0f}) {
    Vec levels[VECTORS], overlaps{}, squares{};
    round_group(weights, extreme / -reach, 4, levels);
    UNROLLED for (int at = 0; at < VECTORS; at++) overlaps += levels[at] * weights[at], squares += levels[at] * levels[at];
    const float overlap = sum_of(overlaps), scale = overlap / std::max(sum_of(squares), 1.0f);
    best = scale * overlap > best_gain ? scale : best;
    best_gain = std::max(best_gain, scale * overlap);
  }
  return best;
}

template <class Stored>
void quantise_row(const Quantise& call, int64_t row) {
  const int64_t groups = ceil_div(call.in_features, GROUP);
  for (int64_t group = 0; group < groups; group++) {
    Stored padded[GROUP] = {};
    const char* from = static_cast<const char*>(call.input) + (row * call.in_features + group * GROUP) * sizeof(Stored);
    if (const int64_t left = call.in_features - group * GROUP; left >= GROUP) std::memcpy(padded, from, sizeof padded);
    else std::memcpy(padded, from, left * sizeof(Stored));

    Vec weights[VECTORS], levels[VECTORS], highs = load(padded), negated_lows = -highs, faults{};
    UNROLLED for (int at = 0; at < VECTORS; at++) {
      weights[at] = load(padded + at * LANES);
      highs = max(highs, weights[at]), negated_lows = max(negated_lows, -weights[at]), faults += weights[at] * 0.0f;
    }
    const float high = max_of(highs), low = -max_of(negated_lows), extreme = high > -low ? high : low;
    const float scale = call.bits == 8 ? std::abs(extreme) / 127 : int4_scale(weights, extreme);

    Half rounded[LANES];
    store_half(rounded, broadcast(sum_of(faults) == 0 ? scale : NAN));
    call.scales[row * groups + group] = rounded[0];
    round_group(weights, load(rounded)[0], call.bits, levels);
    int8_t* to = reinterpret_cast<int8_t*>(call.values) + (row * groups + group) * GROUP;
    UNROLLED for (int at = 0; at < VECTORS; at++) store_narrow(to + at * LANES, __builtin_convertvector(levels[at], Ints));
    for (int at = 0; at < GROUP; at++) to[at] += 1 << (call.bits - 1);
  }
}

}  // namespace

void run(const Pack& call, Team& team) {
  team.for_each(ceil_div(call.rows, PANEL), [&](int64_t task) {
    const int64_t first = task * PANEL, end = std::min(call.rows, first + PANEL);
    call.element_bytes == 2 ? transpose_rows<uint16_t>(call, first, end) : transpose_rows<uint32_t>(call, first, end);
  });
}

void run(const Quantise& call, Team& team) {
  with_dtype(call.dtype, [&](auto stored) {
    team.for_each(call.rows, [&](int64_t row) { quantise_row<decltype(stored)>(call, row); });
  });
}
