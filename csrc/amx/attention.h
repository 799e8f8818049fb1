// The two products of attention over one segment of a bfloat16 cache, on AMX.
#pragma once

#include "tiles.h"

namespace amx {

// A copy of a segment's keys and values in the thread's scratch memory, with adjacent rows paired as tiles need them.
template <int SLOTS>
class Segment {
 public:
  explicit Segment(int64_t head_dim)
      : dim_(head_dim), padded_(ceil_div(dim_, PAGE) * PAGE), depth_(ceil_div(dim_, DEPTH) * DEPTH),
        keys_(reinterpret_cast<Vec*>(scratch(2 * SLOTS * depth_ * sizeof(BFloat)))), values_(keys_ + SLOTS / PAGE * depth_ / 2) {}

  // What lies past `slots` or the head's last dimension may be NaN, so it becomes zero. `fetcher` keeps ahead of it.
  template <class Fetcher>
  void load(const BFloat* const* pages, int64_t slots, Fetcher fetcher, bool hurry) const {
    static constexpr BFloat ZEROS[MAX_HEAD_DIM] = {};
    for (int64_t first = 0; first < ceil_div(slots, DEPTH) * DEPTH; first += PAGE) {
      const BFloat* page = first < slots ? pages[first / PAGE] : nullptr;
      auto key = [&](int64_t d) { return d < dim_ ? page + d * PAGE : ZEROS; };
      auto value = [&](int64_t slot) { return first + slot < slots ? page + (PAGE + slot) * padded_ : ZEROS; };
      for (int64_t d = 0; page && d < depth_; d += 2) {
        for (int pace = 0; pace <= hurry; pace++) fetcher.advance(2 * PAGE);
        keys_[(first / PAGE * depth_ + d) / 2] = load_pairs(key(d), key(d + 1));
      }
      for (int64_t slot = 0; slot < PAGE; slot += 2) {
        const BFloat *even = value(slot), *odd = value(slot + 1);
        for (int64_t d = 0; d < padded_; d += LANES) {
          for (int pace = 0; pace <= hurry; pace++) fetcher.advance(2 * PAGE);
          values_[(d / LANES * SLOTS + first + slot) / 2] = load_pairs(even + d, odd + d);
        }
      }
    }
  }

  // The scores of a tile of queries, which lie `stride` bytes apart. `slots` is a multiple of DEPTH.
  void match_keys(const BFloat* queries, int64_t stride, int64_t slots, float (*scores)[SLOTS + LANES]) const {
    for (int64_t page = 0; page < slots / PAGE; page += 4) {
      const Vec* keys = keys_ + page * depth_ / 2;
      multiply(queries, stride, depth_, keys, depth_ / 2, slots / PAGE - page, scores[0] + page * PAGE, sizeof scores[0]);
    }
  }

  // The values, weighted by a tile of bfloat16 rows that have taken the scores' place.
  void mix_values(const float (*weights)[SLOTS + LANES], int64_t slots, float (*mixed)[MAX_HEAD_DIM + LANES]) const {
    for (int64_t vector = 0; vector < padded_ / LANES; vector += 4) {
      const Vec* values = values_ + vector * SLOTS / 2;
      multiply(weights, sizeof weights[0], slots, values, SLOTS / 2, padded_ / LANES - vector, mixed[0] + vector * LANES, sizeof mixed[0]);
    }
  }

 private:
  // A tile of rows by up to four of the `count` strips, which lie `apart`.
  static INLINE void multiply(const void* rows, int64_t stride, int64_t depth, const Vec* strips, int64_t apart, int64_t count,
                              float* result, int64_t result_stride) {
    for_each<4>([&](auto tile) { zero_tile<tile>(); });
    for (int64_t k = 0; k < depth; k += DEPTH) {
      load_tile<4>(static_cast<const BFloat*>(rows) + k, stride);
      for_each<4>([&](auto tile) {
        if (tile >= count) return;
        load_tile<6 + tile % 2>(strips + tile * apart + k / 2, LINE);
        multiply_bfloat_tiles<tile, 4, 6 + tile % 2>();
      });
    }
    for_each<4>([&](auto tile) {
      if (tile < count) store_tile<tile>(result + tile * LANES, result_stride);
    });
  }

  const int64_t dim_, padded_, depth_;
  Vec *const keys_, *const values_;  // [page][depth / 2] and [vector of dimensions][SLOTS / 2]
};

}  // namespace amx
