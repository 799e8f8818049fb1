// Reads a checkpoint's rows with one in each lane, so that packing is vector code from there on.
#pragma once

#include "kernels.h"

template <int UPPER>
constexpr int zipped(int at) { return at % 2 * LANES + UPPER * LANES / 2 + at / 2; }

INLINE void transpose(Bits (&rows)[LANES]) {
  UNROLLED for (int round = 1; round < LANES; round *= 2) {
    Bits next[LANES];
    UNROLLED for (int at = 0; at < LANES / 2; at++) {
      next[2 * at] = permute<zipped<0>>(rows[at], rows[at + LANES / 2]);
      next[2 * at + 1] = permute<zipped<1>>(rows[at], rows[at + LANES / 2]);
    }
    UNROLLED for (int at = 0; at < LANES; at++) rows[at] = next[at];
  }
}

// Fills `to`, which is [words][PANEL], with the 32-bit words of a panel's rows. Where there are none, it puts zeros.
inline void read_panel(const Source& source, int64_t panel, int64_t words, Bits* to) {
  for (int half = 0; half < 2; half++) {
    const char* rows[LANES] = {};
    bool is_full = true;
    for (int lane = 0; lane < LANES; lane++) {
      int64_t row = source.rows[panel * PANEL + half * LANES + lane];
      const Part* part = source.parts;
      for (; row >= part->rows; part++) row -= part->rows;
      if (row >= 0) rows[lane] = static_cast<const char*>(part->data) + row * part->stride;
      is_full &= row >= 0;
    }
    for (int64_t first = 0; first < words; first += LANES) {
      const int64_t at = 4 * first, left = std::clamp<int64_t>(source.row_bytes - at, 0, sizeof(Bits));
      Bits block[LANES];
      if (is_full && left == sizeof(Bits)) {
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
          __builtin_prefetch(rows[lane] + at + 4 * LINE);
          block[lane] = load_bits(rows[lane] + at);
        }
      } else {
        Bits edge[LANES] = {};
        for (int lane = 0; lane < LANES; lane++)
          if (rows[lane] && left) std::memcpy(edge + lane, rows[lane] + at, left);
        UNROLLED for (int lane = 0; lane < LANES; lane++) block[lane] = edge[lane];
      }
      transpose(block);
      UNROLLED for (int word = 0; word < LANES; word++)
        if (first + word < words) store_bits(to + 2 * (first + word) + half, block[word]);
    }
  }
}

// The same, into the thread's scratch memory.
inline const Bits* read_panel(const Source& source, int64_t panel, int64_t words) {
  Bits* own = reinterpret_cast<Bits*>(scratch(2 * words * sizeof(Bits)));
  read_panel(source, panel, words, own);
  return own;
}
