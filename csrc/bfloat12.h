// bfloat16 in 12 bits, with nothing lost. A weight keeps its low byte. Its high byte, the sign and most of the exponent,
// takes few values, so it becomes a 4-bit index into a table for its panel. The few that the table lacks are exceptions.
//
// A panel is a Header and then its chunks. Four vectors of a 16-bit chunk become two of low bytes and one of indices.
#pragma once

#include "kernels.h"

namespace bfloat12 {

constexpr int CHUNK_WEIGHTS = CHUNK * PANEL, CHUNK_BYTES = CHUNK_WEIGHTS * 3 / 2, VECTOR = sizeof(Vec);

// An exception is its weight's place in the 16-bit panel, above its high byte. A panel's are in order, and end with this.
constexpr uint32_t END = ~0u;

struct alignas(LINE) Header {
  uint8_t table[16];
  int64_t first_exception;
};

inline int64_t panel_bytes(const Matrix& matrix) { return sizeof(Header) + padded_features(matrix) / CHUNK * CHUNK_BYTES; }

inline char* panel_at(const Matrix& matrix, int64_t panel) { return static_cast<char*>(matrix.weights) + panel * panel_bytes(matrix); }

// Bytes are joined within each 16, as one instruction does on every CPU. SECOND picks the upper eight.
template <int SECOND>
constexpr int joined(int at) { return at % 2 * VECTOR + at / 16 * 16 + SECOND * 8 + at % 16 / 2; }

// The inverse: the low or the HIGH bytes of two vectors of weights.
template <int HIGH>
constexpr int split(int at) { return at % 16 / 8 * VECTOR + at / 16 * 16 + at % 8 * 2 + HIGH; }

// One chunk, but for its exceptions. It calls `prefetch` with each line that it reads.
template <class Prefetch>
INLINE void expand_chunk(const uint8_t* table, const char* start, BFloat* chunk, Prefetch prefetch) {
  const char* from = start;
  char* to = reinterpret_cast<char*>(chunk);
  UNROLLED for (int done = 0; done < CHUNK_BYTES; done += 3 * VECTOR, from += 3 * VECTOR) {
    UNROLLED for (int line = done / LINE; line < (done + 3 * VECTOR) / LINE; line++) prefetch(start + line * LINE);
    const Bits indices = (Bits)settled((Ints)load_bits(from + 2 * VECTOR));
    UNROLLED for (int nibble = 0; nibble < 2; nibble++, to += 2 * VECTOR) {
      const Bytes low = (Bytes)settled((Ints)load_bits(from + nibble * VECTOR));
      const Bytes high = (Bytes)look_up_bytes(table, (Ints)(indices >> 4 * nibble & 0x0F0F0F0F));
      store_bits(to, (Bits)permute<joined<0>>(low, high));
      store_bits(to + VECTOR, (Bits)permute<joined<1>>(low, high));
    }
  }
}

// Gives a panel's chunks in order.
class Reader {
 public:
  Reader() = default;

  INLINE Reader(const Matrix& matrix, int64_t panel) : next_(panel_at(matrix, panel) + sizeof(Header)) {
    const Header* header = reinterpret_cast<const Header*>(next_) - 1;
    table_ = header->table, exception_ = matrix.exceptions + header->first_exception;
    __builtin_prefetch(exception_ + 2 * LINE / sizeof(uint32_t), 0, INTO_L2);  // the next panels' lie near
  }

  INLINE void expand(BFloat* chunk) { expand(chunk, [](const char*) {}); }

  template <class Prefetch>
  INLINE void expand(BFloat* chunk, Prefetch prefetch) {
    expand_chunk(table_, next_, chunk, prefetch);
    next_ += CHUNK_BYTES, end_ += CHUNK_WEIGHTS << 8;
    for (; __builtin_expect(*exception_ < end_, 0); exception_++)
      reinterpret_cast<uint8_t*>(chunk + (*exception_ >> 8) % CHUNK_WEIGHTS)[1] = *exception_;
  }

 private:
  const char* next_;
  const uint8_t* table_;
  const uint32_t* exception_;
  uint32_t end_ = 0;
};

}  // namespace bfloat12
