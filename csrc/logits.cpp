// Kernels over rows of logits: edits, sampling and scoring. One thread takes a whole row.
#include "kernels.h"

namespace {

struct Draw {
  double temperature, top_k, top_p, min_p, uniform;
};

// Adds term(values) over a row, in short float runs gathered in a double so that small terms count.
template <class Term>
INLINE double sum_over(const float* row, int64_t count, float fill, Term term) {
  constexpr int64_t RUN = 64 * LANES;
  double total = 0;
  for (int64_t start = 0; start < count; start += RUN) {
    Vec sums{};
    for (int64_t at = start, end = std::min(count, start + RUN); at < end; at += LANES)
      sums += term(load_some(row + at, count - at, fill));
    total += sum_of(sums);
  }
  return total;
}

INLINE double count_from(const float* row, int64_t count, float least) {
  return sum_over(row, count, NAN, [&](Vec values) { return values >= least ? broadcast(1) : Vec{}; });
}

INLINE double mass_from(const float* row, int64_t count, float least) {
  return sum_over(row, count, 0, [&](Vec values) { return values >= least ? values : Vec{}; });
}

// The largest value of a row, or NaN if it holds one.
float peak_of(const float* row, int64_t count) {
  Vec peaks = broadcast(-INFINITY);
  Bits invalid{};
  for (int64_t at = 0; at < count; at += LANES) {
    const Vec values = load_some(row + at, count - at, -INFINITY);
    peaks = max(peaks, values);
    invalid |= (Bits)(values != values);
  }
  return sum_of((Vec)invalid) == 0 ? max_of(peaks) : NAN;
}

// The largest cut-off in [least, 1] that keeps enough. Bisecting a float's bits spares a sort.
template <class KeepsEnough>
float highest_cutoff(float least, KeepsEnough keeps_enough) {
  uint32_t low = __builtin_bit_cast(uint32_t, least), high = __builtin_bit_cast(uint32_t, 1.0f);
  while (low < high) {
    const uint32_t middle = low + (high - low + 1) / 2;
    if (keeps_enough(__builtin_bit_cast(float, middle))) low = middle;
    else high = middle - 1;
  }
  return __builtin_bit_cast(float, low);
}

int64_t draw_token(float* logits, int64_t count, const Draw& draw, float* weights) {
  const float peak = peak_of(logits, count), temperature = draw.temperature;
  if (!(peak > -INFINITY)) return -1;
  if (temperature == 0 || peak == INFINITY) return std::find(logits, logits + count, peak) - logits;

  for (int64_t at = 0; at < count; at += LANES)
    store_some(weights + at, exp((load_some(logits + at, count - at, peak) - peak) / temperature), count - at);
  float cutoff = draw.min_p;
  if (draw.top_k > 0 && draw.top_k < count)
    cutoff = highest_cutoff(cutoff, [&](float least) { return count_from(weights, count, least) >= draw.top_k; });
  if (draw.top_p < 1) {
    const double needed = draw.top_p * mass_from(weights, count, cutoff);
    cutoff = highest_cutoff(cutoff, [&](float least) { return mass_from(weights, count, least) >= needed; });
  }
  for (int64_t at = 0; at < count; at += LANES) {
    const Vec scaled = load_some(logits + at, count - at) / temperature;
    store_some(logits + at, load_some(weights + at, count - at) >= cutoff ? scaled : broadcast(-INFINITY), count - at);
  }

  double remaining = draw.uniform * mass_from(weights, count, cutoff);
  int64_t token = -1;
  for (int64_t at = 0; at < count && remaining >= 0; at++)
    if (weights[at] >= cutoff && weights[at] > 0) token = at, remaining -= weights[at];
  return token;
}

// Fills ids with the `top` likeliest tokens, best first. Ties go to the lower id.
void find_top(const float* logits, int64_t count, int64_t* ids, int64_t top) {
  auto better = [&](int64_t a, int64_t b) { return logits[a] > logits[b] || (logits[a] == logits[b] && a < b); };
  for (int64_t id = 0; id < top; id++) ids[id] = id;
  std::make_heap(ids, ids + top, better);
  float worst = logits[ids[0]];
  constexpr int64_t RUN = 8 * LANES;  // most runs hold no candidate, which vectors tell quickly
  for (int64_t first = top; first < count; first += RUN) {
    Vec peaks = broadcast(-INFINITY);
    UNROLLED for (int64_t at = 0; at < RUN; at += LANES) peaks = max(load_some(logits + first + at, count - first - at, -INFINITY), peaks);
    for (int64_t id = first, end = max_of(peaks) > worst ? std::min(first + RUN, count) : 0; id < end; id++) {
      if (!(logits[id] > worst)) continue;
      std::pop_heap(ids, ids + top, better);
      ids[top - 1] = id;
      std::push_heap(ids, ids + top, better);
      worst = logits[ids[0]];
    }
  }
  std::sort_heap(ids, ids + top, better);
}

int64_t rank_of(const float* logits, int64_t count, int64_t id) {
  const float value = logits[id];
  auto above = [&](Vec values) { return values > value ? broadcast(1) : Vec{}; };
  return 1 + count_from(logits, id, value) + sum_over(logits + id, count - id, NAN, above);
}

// Sets to minus infinity each logit whose bit is clear.
void apply_mask(float* logits, int64_t count, const uint8_t* mask) {
  Bits lane_bits;
  UNROLLED for (int lane = 0; lane < LANES; lane++) lane_bits[lane] = 1 << lane;
  for (int64_t at = 0; at < count; at += LANES) {
    uint32_t bits = mask[at / 8] >> at % 8;
    if (LANES > 8 && at + 8 < count) bits |= mask[at / 8 + 1] << 8;
    store_some(logits + at, (lane_bits & bits) != 0 ? load_some(logits + at, count - at) : broadcast(-INFINITY), count - at);
  }
}

// The log of the sum of exp(value - peak) over a row.
float log_total_of(const float* row, int64_t count, float peak) {
  return std::log(sum_over(row, count, -INFINITY, [&](Vec values) { return exp(values == peak ? Vec{} : values - peak); }));
}

}  // namespace

void run(const GuideLogits& call, Team& team) {
  const int64_t count = call.vocab_size;
  team.for_each(call.rows, [&](int64_t row) {
    auto logprobs_of = [&](const float* logits) {
      const float peak = peak_of(logits, count), log_total = log_total_of(logits, count, peak);
      return [=](int64_t at) { return load_some(logits + at, count - at) - peak - log_total; };
    };
    float* logits = call.logits + row * count;
    const auto positive = logprobs_of(logits), negative = logprobs_of(call.negative + row * count);
    for (int64_t at = 0; at < count; at += LANES)
      store_some(logits + at, (positive(at) - negative(at)) * call.scales[row] + negative(at), count - at);
  });
}

void run(const AdjustLogits& call, Team& team) {
  enum { ROW, MASK, BIASES_END, SEEN_END, FIELDS };
  team.for_each(call.rows, [&](int64_t task) {
    const int64_t* index = call.index + task * FIELDS;
    auto start = [&](int end) { return task ? index[end - FIELDS] : 0; };
    float* logits = call.logits + index[ROW] * call.vocab_size;
    if (index[MASK] >= 0) apply_mask(logits, call.vocab_size, call.masks + index[MASK] * call.mask_bytes);
    for (int64_t at = start(BIASES_END); at < index[BIASES_END]; at++) {
      float& logit = logits[call.bias_ids[at]];
      logit = call.biases[at] == -INFINITY ? -INFINITY : logit + call.biases[at];
    }
    const float repetition = call.penalties[3 * task], frequency = call.penalties[3 * task + 1], presence = call.penalties[3 * task + 2];
    for (int64_t at = start(SEEN_END); at < index[SEEN_END]; at++) {
      float& logit = logits[call.seen_ids[at]];
      logit = logit > 0 ? logit / repetition : logit * repetition;
      if (call.seen_counts[at] > 0) logit -= call.seen_counts[at] * frequency + presence;
    }
  });
}

void run(const Sample& call, Team& team) {
  const int64_t count = call.vocab_size;
  team.for_each(call.rows, [&](int64_t row) {
    float* weights = reinterpret_cast<float*>(scratch(count * sizeof(float)));
    Draw draw;
    std::memcpy(&draw, call.draws + row * sizeof draw / sizeof(double), sizeof draw);
    call.tokens[row] = draw_token(call.logits + row * count, count, draw, weights);
  });
}

void run(const Score& call, Team& team) {
  const int64_t count = call.vocab_size, width = call.given + call.top;
  team.for_each(call.rows, [&](int64_t row) {
    const float* logits = call.logits + row * count;
    int64_t* ids = call.ids + row * width;
    if (call.top) find_top(logits, count, ids + call.given, call.top);
    float peak = 0, log_total = 0;
    if (call.normalise) peak = peak_of(logits, count), log_total = log_total_of(logits, count, peak);
    for (int64_t at = 0; at < width; at++) {
      const float logit = logits[ids[at]];
      call.values[row * width + at] = (logit == peak ? 0 : logit - peak) - log_total;  // the peak may be +inf
      call.ranks[row * width + at] = at < call.given ? rank_of(logits, count, ids[at]) : at - call.given + 1;
    }
  });
}
