// How keys and values are prepared, and how they lie in the cache.
//
// For each page and KV head there are keys, [padded head_dim][PAGE], and then values, [PAGE][padded head_dim].
// If they are bytes, each of the two is followed by a float32 scale for each slot.
#pragma once

#include "integer_inputs.h"

template <class Body>
INLINE void with_cache_dtype(Dtype dtype, Body body) {
  if (dtype == INT8) body(int8_t{});
  else with_dtype(dtype, body);
}

// A step's heads, and where they lie in the cache.
template <class Stored>
class PagedHeads {
 public:
  static constexpr bool SCALED = std::is_same_v<Stored, int8_t>;

  explicit PagedHeads(const AttentionInputs& inputs)
      : in_(inputs), dim_(in_.head_dim), padded_(ceil_div(dim_, PAGE) * PAGE), half_(PAGE * (padded_ + SCALED * sizeof(float))) {}

  const float* head_of(int64_t row, int64_t head) const { return in_.qkv + row * in_.row_width + head * dim_; }

  // One over a head's root mean square.
  float shrinking(const float* head) const {
    Vec squares{};
    for (int64_t d = 0; d < dim_; d += LANES) squares += load_some(head + d, dim_ - d) * load_some(head + d, dim_ - d);
    return 1 / std::sqrt(sum_of(squares) / dim_ + float(in_.epsilon));
  }

  Stored* page_of(int64_t row, int64_t index, int64_t kv_head) const {
    const int64_t page = in_.page_table[in_.page_offsets[row] + index / PAGE];
    return static_cast<Stored*>(in_.cache) + page * in_.page_stride + kv_head * 2 * half_;
  }

  // Normalises a query or key head, and turns dimension d against d + rotary_dim / 2.
  void rotate(int64_t row, int64_t head, float scale, float* to) const {
    const float* from = head_of(row, head);
    if (in_.norms) {
      const float* weights = in_.norms + (head >= in_.num_heads) * dim_;
      const float shrink = shrinking(from);
      for (int64_t d = 0; d < dim_; d += LANES)
        store_some(to + d, load_some(from + d, dim_ - d) * shrink * load_some(weights + d, dim_ - d), dim_ - d);
      from = to;
    }
    for (int64_t d = in_.rotary_dim; d < dim_; d += LANES) store_some(to + d, load_some(from + d, dim_ - d) * scale, dim_ - d);
    const int64_t half = in_.rotary_dim / 2;
    const float* angles = in_.angles + row * in_.rotary_dim;
    for (int64_t d = 0; d < half; d += LANES) {
      const Vec low = load_some(from + d, half - d), high = load_some(from + half + d, half - d);
      const Vec cosine = load_some(angles + d, half - d), sine = load_some(angles + half + d, half - d);
      store_some(to + d, (low * cosine - high * sine) * scale, half - d);
      store_some(to + half + d, (high * cosine + low * sine) * scale, half - d);
    }
  }

  // For a cache of bytes, queries and keys alike go through a Walsh-Hadamard transform. It keeps their products, up to
  // the factor `spread_over()`, and spreads the few large dimensions that would set a key's scale. `head` is padded.
  void spread_outliers(float* head) const {
    std::fill(head + dim_, head + padded_, 0.0f);
    for (int64_t d = 0; d < padded_; d += LANES) store(head + d, hadamard(load(head + d)));
    for (int64_t step = LANES; step < spread_over(); step *= 2)
      for (int64_t d = 0; d < padded_; d += LANES) {
        if (d & step) continue;
        const Vec first = load(head + d), second = load(head + d + step);
        store(head + d, first + second), store(head + d + step, first - second);
      }
  }

  int64_t spread_over() const { return padded_ & -padded_; }

  // Fetches what `write` will read, and the lines that it will write unless the row above has just done so.
  INLINE void prefetch(int64_t row, int64_t kv_head) const {
    const int64_t position = in_.cache_positions[row], slot = position % PAGE;
    const Stored* page = page_of(row, position, kv_head);
    if (!slot || in_.page_offsets[row] != in_.page_offsets[row - 1])
      for (int64_t at = 0; at < half_; at += LINE / sizeof(Stored)) __builtin_prefetch(page + at, 1);
    for (int64_t d = 0; d < dim_; d += PAGE) {
      __builtin_prefetch(page + half_ + slot * padded_ + d, 1);
      for (int64_t head : {kv_head, in_.num_kv_heads + kv_head}) __builtin_prefetch(head_of(row, in_.num_heads + head) + d);
    }
  }

  void write(int64_t row, int64_t kv_head) const {
    const int64_t slot = in_.cache_positions[row] % PAGE;
    Stored* page = page_of(row, in_.cache_positions[row], kv_head);
    float key[MAX_HEAD_DIM], value[MAX_HEAD_DIM];
    rotate(row, in_.num_heads + kv_head, 1, key);
    if (SCALED) spread_outliers(key);
    // Earlier queries give this value a weight of zero, which hides no NaN. So the key, whose score they
    // drop, carries the fault instead.
    Ints faults{};
    const float* given = head_of(row, in_.num_heads + in_.num_kv_heads + kv_head);
    const float shrink = in_.norms_values ? shrinking(given) : 1;
    for (int64_t d = 0; d < padded_; d += LANES) {
      const Vec values = load_some(given + d, dim_ - d) * shrink;
      const Ints is_finite = max(values, -values) <= MAX_BFLOAT;
      store(value + d, is_finite ? values : Vec{});
      faults |= ~is_finite;
    }
    if (sum_of(faults)) key[0] = NAN;
    Stored rounded[MAX_HEAD_DIM];
    narrow(key, key_dims(), rounded, page, slot);
    for (int64_t d = 0; d < key_dims(); d++) page[d * PAGE + slot] = rounded[d];
    narrow(value, padded_, page + half_ + slot * padded_, page + half_, slot);
  }

  int64_t key_dims() const { return SCALED ? padded_ : dim_; }
  const float* scales_of(const Stored* half) const { return reinterpret_cast<const float*>(half + PAGE * padded_); }

 private:
  static constexpr float MAX_BFLOAT = 0x1.FEp127f;

  // Rounds a key or a value. The scale of its bytes goes in its `half` of the page.
  INLINE void narrow(const float* from, int64_t count, Stored* to, Stored* half, int64_t slot) const {
    if constexpr (SCALED) {
      Vec vectors[MAX_HEAD_DIM / LANES];
      Ints rounded[MAX_HEAD_DIM / LANES];
      std::memcpy(vectors, from, count * sizeof(float));
      const float scale = round_group(vectors, group_peak(vectors, count / LANES), rounded, count / LANES);
      std::memcpy(half + PAGE * padded_ + slot * sizeof scale, &scale, sizeof scale);
      for (int64_t d = 0; d < count; d += LANES) store_narrow(to + d, rounded[d / LANES]);
    } else {
      for (int64_t d = 0; d < count; d += LANES) store(to + d, load_some(from + d, count - d));
    }
  }

 protected:
  const AttentionInputs in_;
  const int64_t dim_, padded_, half_;  // the last is the elements of a page's keys, or of its values
};
