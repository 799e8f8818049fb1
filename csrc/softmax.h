// Attention's softmax, taken one segment of a sequence at a time.
#pragma once

#include "activations.h"

constexpr int SEGMENT = 256;

using Scores = float[SEGMENT + LANES];  // the padding keeps rows out of each other's sets in the cache

struct alignas(LINE) Query {
  float rotated[MAX_HEAD_DIM];
  float mixed[MAX_HEAD_DIM];  // values weighted by exp(score - peak)
  float peak, total;
  float kept, added;           // the factors for the values so far, and for those of the segment last merged
  int64_t first, context_len;  // it attends to the slots between these
  const float* bias;           // for each slot's score, or null

  INLINE void begin(int64_t width) {
    for (int64_t d = 0; d < width; d += LANES) store(mixed + d, Vec{});
    peak = -INFINITY, total = 0;
  }

  // Takes in a further segment's peak and total, and then with `mix` its weighted values.
  template <class Method>
  INLINE void merge(float own_peak, float own_total) {
    const Vec lesser = own_peak == -INFINITY ? Vec{} : Method::weight(broadcast(-std::abs(own_peak - peak))), one = broadcast(1);
    const Ints rises = broadcast(own_peak) > broadcast(peak);  // as a mask, since no branch could predict it
    const Vec of_kept = rises ? lesser : one, of_added = rises ? one : lesser;
    kept = of_kept[0], added = of_added[0];
    peak = std::max(peak, own_peak), total = total * kept + own_total * added;
  }

  INLINE void mix(int64_t d, Vec values) { store(mixed + d, load(mixed + d) * kept + values * added); }
};

template <class Method>
class Softmax {
  using Operand = typename Method::Operand;
  static constexpr bool SCALED = std::is_same_v<typename Method::Stored, int8_t>;

 public:
  Softmax(int64_t start, float cap) : start_(start), cap_(cap) {
    if (SCALED) std::fill_n(key_scales_, SEGMENT, 0.0f), std::fill_n(value_scales_, SEGMENT, 0.0f);
  }

  int64_t slots_of(const Query& query) const { return std::min<int64_t>(SEGMENT, query.context_len - start_); }

  // Those of a page of bytes. Only `count` are known: the rest may be anything.
  INLINE void set_scales(int64_t first, const float* keys, const float* values, int64_t count) {
    for (int at = 0; at < PAGE; at += LANES) {
      store(key_scales_ + first + at, load_some(keys + at, count - at));
      store(value_scales_ + first + at, load_some(values + at, count - at));
    }
  }

  // Turns up to ROWS queries' scores into weights, which take their place, and merges the segment into the queries.
  // Each stage ends in a long chain of dependent instructions, so all the rows take one before any takes the next.
  template <int ROWS>
  __attribute__((noinline)) void apply(Query* queries, int64_t rows, Scores* scores, int64_t slots) const {
    float peaks[ROWS], totals[ROWS];
    for (int r = 0; r < rows; r++) adjust(queries[r], scores[r], slots);
    for (int r = 0; r < rows; r++) peaks[r] = peak_of(scores[r], slots);
    for (int r = 0; r < rows; r++) totals[r] = weigh(scores[r], slots, peaks[r] == -INFINITY ? 0 : peaks[r]);
    for (int r = 0; r < rows; r++) queries[r].template merge<Method>(peaks[r], totals[r]);
  }

 private:
  // Leaves an even number of vectors. Slots past the query may hold stale data, even NaN, so their scores are replaced.
  INLINE void adjust(const Query& query, float* scores, int64_t slots) const {
    for (int64_t at = 0; SCALED && at < slots; at += LANES) store(scores + at, load(scores + at) * load(key_scales_ + at));
    for (int64_t at = 0; cap_ && at < slots; at += LANES) store(scores + at, tanh(load(scores + at) / cap_) * cap_);
    const int64_t seen = slots_of(query);
    for (int64_t at = 0; query.bias && at < seen; at += LANES)
      store(scores + at, load(scores + at) + load_some(query.bias + start_ + at, seen - at) * float(Method::SCORE_UNIT));
    std::fill_n(scores, std::clamp<int64_t>(query.first - start_, 0, slots), -INFINITY);
    for (int64_t at = seen & -LANES; at < ((slots + 2 * LANES - 1) & -2 * LANES); at += LANES)
      store(scores + at, (Ints)lane_numbers() < int32_t(seen - at) ? load(scores + at) : broadcast(-INFINITY));
  }

  static INLINE float peak_of(const float* scores, int64_t slots) {
    Vec even = broadcast(-INFINITY), odd = even;
    for (int64_t at = 0; at < slots; at += 2 * LANES) even = max(load(scores + at), even), odd = max(load(scores + at + LANES), odd);
    return max_of(max(even, odd));
  }

  INLINE float weigh(float* scores, int64_t slots, float peak) const {
    Vec totals{};
    for (int64_t at = 0; at < slots; at += 2 * LANES) {
      Vec even = Method::weight(load(scores + at) - peak), odd = Method::weight(load(scores + at + LANES) - peak);
      totals += even + odd;
      if (SCALED) even *= load(value_scales_ + at), odd *= load(value_scales_ + at + LANES);
      if constexpr (std::is_same_v<Operand, float>) store(scores + at, even), store(scores + at + LANES, odd);
      else store_bfloats(reinterpret_cast<Operand*>(scores) + at, even, odd);
    }
    return sum_of(totals);
  }

  const int64_t start_;
  const float cap_;
  alignas(LINE) float key_scales_[SCALED ? SEGMENT : 1], value_scales_[SCALED ? SEGMENT : 1];
};
