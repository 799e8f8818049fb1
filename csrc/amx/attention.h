// The two products of attention over one segment of the cache, on AMX.
#pragma once

#include "tiles.h"

namespace amx {

// A copy of a segment's keys and values in the thread's scratch memory, as bfloat16 with adjacent rows paired, which is
// how tiles need them. Between them, the methods call `fetch` with as many elements as they read.
template <class Method, int SLOTS>
class Segment {
  using Stored = typename Method::Stored;

 public:
  explicit Segment(int64_t key_dims)
      : dim_(key_dims), padded_(ceil_div(dim_, PAGE) * PAGE), depth_(ceil_div(dim_, DEPTH) * DEPTH),
        keys_(reinterpret_cast<Vec*>(scratch(2 * SLOTS * depth_ * sizeof(BFloat)))), values_(keys_ + SLOTS / PAGE * depth_ / 2) {}

  // What lies past the head's last dimension may be NaN, so it becomes zero.
  template <class Fetch>
  void load_keys(const Stored* const* pages, int64_t slots, Fetch fetch) const {
    const int64_t dim = dim_, depth = depth_;
    for (int64_t page = 0; page * PAGE < slots; page++) {
      const Stored* from = pages[page];
      Vec* to = keys_ + page * depth / 2;
      int64_t d = 0;
      for (; d + PAGE <= dim; d += PAGE) {
        fetch(PAGE * PAGE / 2);
        UNROLLED for (int at = 0; at < PAGE; at += 2) *to++ = Method::rows(from + (d + at) * PAGE, PAGE);
      }
      for (; d < depth; d += 2) *to++ = d + 1 < dim ? Method::rows(from + d * PAGE, PAGE) : d < dim ? first_only(from + d * PAGE) : Vec{};
    }
  }

  // So does what lies past `slots`. A page's values start at `offset`.
  template <class Fetch>
  void load_values(const Stored* const* pages, int64_t offset, int64_t slots, Fetch fetch) const {
    const int64_t padded = padded_;
    for (int64_t first = 0; first < ceil_div(slots, DEPTH) * DEPTH; first += PAGE)
      for (int64_t d = 0, left = slots - first; d < padded; d += LANES) {
        const Stored* from = left > 0 ? pages[first / PAGE] + offset + d : nullptr;
        Vec* to = values_ + (d / LANES * SLOTS + first) / 2;
        fetch(PAGE * LANES / 2);
        if (left >= PAGE) {
          UNROLLED for (int slot = 0; slot < PAGE; slot += 2) *to++ = Method::rows(from + slot * padded, padded);
        } else {
          for (int slot = 0; slot < PAGE; slot += 2)
            *to++ = slot + 1 < left ? Method::rows(from + slot * padded, padded) : slot < left ? first_only(from + slot * padded) : Vec{};
        }
      }
  }

  // The scores of a tile of queries, which lie `stride` bytes apart. `slots` is a multiple of DEPTH.
  // A tile register is not renamed, so four take turns with the pages, and each is stored two pages after it is full.
  template <class Fetch>
  void match_keys(const BFloat* queries, int64_t stride, int64_t slots, float (*scores)[SLOTS + LANES], Fetch fetch) const {
    const int64_t depth = depth_, pages = slots / PAGE;
    const Vec* keys = keys_;
    auto load_queries = [&](int64_t k) {
      load_tile<4>(queries + k, stride);
      if (k + DEPTH < depth) load_tile<5>(queries + k + DEPTH, stride);
    };
    for (int64_t first = 0; first < pages + 2; first += 4)
      for_each<4>([&](auto tile) __attribute__((always_inline)) {
        const int64_t page = first + tile;
        if (page < pages) zero_tile<tile>();
        for (int64_t k = 0; page < pages && k < depth; k += 2 * DEPTH) {
          if (!page || depth > 2 * DEPTH) load_queries(k);
          stream_tile<6>(keys, LINE), keys += DEPTH / 2;
          if (k + DEPTH < depth) stream_tile<7>(keys, LINE), keys += DEPTH / 2;
          multiply_bfloat_tiles<tile, 4, 6>();
          if (k + DEPTH < depth) multiply_bfloat_tiles<tile, 5, 7>();
          fetch(DEPTH * PAGE);
        }
        if (page >= 2 && page - 2 < pages) store_tile<(tile + 2) % 4>(scores[0] + (page - 2) * PAGE, sizeof scores[0]);
      });
  }

  // The values, weighted by a tile of bfloat16 rows that have taken the scores' place.
  template <class Fetch>
  void mix_values(const float (*weights)[SLOTS + LANES], int64_t slots, float (*mixed)[MAX_HEAD_DIM + LANES], Fetch fetch) const {
    for (int64_t first = 0, vectors = padded_ / LANES; first < vectors; first += 4) {
      const Vec* values = values_ + first * SLOTS / 2;
      for_each<4>([](auto tile) { zero_tile<tile>(); });
      for (int64_t k = 0; k < slots; k += DEPTH) {
        load_tile<4>(reinterpret_cast<const BFloat*>(weights) + k, sizeof weights[0]);
        for_each<4>([&](auto tile) __attribute__((always_inline)) {
          if (first + tile >= vectors) return;
          stream_tile<6 + tile % 2>(values + (tile * SLOTS + k) / 2, LINE);
          multiply_bfloat_tiles<tile, 4, 6 + tile % 2>();
          fetch(DEPTH * LANES / 2);
        });
      }
      for_each<4>([&](auto tile) {
        if (first + tile < vectors) store_tile<tile>(mixed[0] + (first + tile) * LANES, sizeof mixed[0]);
      });
    }
  }

 private:
  static INLINE Vec first_only(const Stored* row) { return (Vec)((Bits)Method::rows(row, 0) & 0xFFFF); }

  const int64_t dim_, padded_, depth_;
  Vec *const keys_, *const values_;  // [page][depth / 2] and [vector of dimensions][SLOTS / 2]
};

}  // namespace amx
