// The inner loop of attention: some queries or weights against rows of cached keys or values.
#pragma once

#include "kernels.h"
#ifdef SPANWISE_AMX
#include "amx/tiles.h"
#endif

namespace {

// A method says how queries and weights, its operands, meet STEP rows of keys or values at a time.
struct InRegisters {
  static constexpr int FETCH_WAYS = 1, SPARE_ROWS = 0;
};

template <class Cached>
struct Widened : InRegisters {
  using Stored = Cached;
  using Operand = float;
  static constexpr int STEP = 1;
  static INLINE Vec rows(const Stored* first, int64_t) { return load(first); }
  static INLINE Vec add(Vec operand, Vec rows, Vec sums) { return multiply_add(operand, rows, sums); }
  static constexpr double SCORE_UNIT = 1;
  static INLINE Vec weight(Vec score) { return exp(score); }
};

#ifdef SPANWISE_BF16_DOT
template <class Cached>
struct InBfloats {
  using Stored = Cached;
  using Operand = BFloat;
  static constexpr double SCORE_UNIT = 1.4426950408889634;  // scores are in powers of two
  static INLINE Vec weight(Vec score) { return rough_exp2(score); }

  // Two rows, as a pair in each lane. A byte is exact in bfloat16.
  static INLINE Vec rows(const Stored* first, int64_t apart) {
    if constexpr (std::is_same_v<Stored, BFloat>) return load_pairs(first, first + apart);
    else return (Vec)((Bits)load(first) >> 16 | (Bits)load(first + apart));
  }
};

#ifdef SPANWISE_AMX
struct InTiles {
  static constexpr int STEP = amx::DEPTH;
  static constexpr int FETCH_WAYS = 4;          // a Xeon reads fastest from four pages at once
  static constexpr int SPARE_ROWS = amx::ROWS;  // a tile may read past the last query
};

template <class Cached>
struct Paired : InBfloats<Cached>, InTiles {};
#else
template <class Cached>
struct Paired : InBfloats<Cached>, InRegisters {
  static constexpr int STEP = 2;
  static INLINE Vec add(Vec operands, Vec rows, Vec sums) { return dot_pairs(operands, rows, sums); }
};
#endif
#endif

// Prefetches scattered pages, WAYS at a time and each from end to end, which lets the CPU's own prefetcher join in.
template <int WAYS, int MAX_PAGES>
class Fetcher {
 public:
  template <class Stored>
  INLINE void start(const Stored* const* pages, int64_t count, int64_t page_bytes) {
    for (int64_t page = 0; page < ceil_div(count, WAYS) * WAYS; page++) pages_[page] = (const char*)pages[std::min(page, count - 1)];
    page_ = at_ = owed_ = 0, count_ = count, page_bytes_ = page_bytes;
  }

  bool has_started(const void* first_page) const { return count_ && pages_[0] == first_page; }
  bool busy() const { return page_ < count_; }

  INLINE void advance(int64_t bytes) {
    for (owed_ += bytes; owed_ >= WAYS * LINE && busy(); owed_ -= WAYS * LINE) {
      UNROLLED for (int way = 0; way < WAYS; way++) __builtin_prefetch(pages_[page_ + way] + at_, 0, INTO_L2);
      if ((at_ += LINE) >= page_bytes_) at_ = 0, page_ += WAYS;
    }
  }

  INLINE void finish() { advance(MAX_PAGES * page_bytes_); }

 private:
  const char* pages_[MAX_PAGES];
  int64_t page_ = 0, count_ = 0, at_ = 0, owed_ = 0, page_bytes_ = 0;
};

// Adds the products of some operands with `count` rows, `apart` from each other. An odd last row is paired with
// itself and an operand of zero, since what follows it may be NaN.
template <class Method, int ROWS, int COLUMNS, class Operands, class Rows, class Fetch>
INLINE void multiply(Vec (&sums)[ROWS][COLUMNS], Operands operands, Rows rows, int64_t count, int64_t apart, Fetch& fetcher) {
  constexpr int STEP = Method::STEP;
  auto step = [&](int64_t at, int64_t next) __attribute__((always_inline)) {
    Vec column[COLUMNS];
    UNROLLED for (int c = 0; c < COLUMNS; c++) column[c] = Method::rows(rows(c) + at * apart, next);
    UNROLLED for (int r = 0; r < ROWS; r++) {
      const Vec operand = (Vec)spread(operands(r) + at);
      UNROLLED for (int c = 0; c < COLUMNS; c++) sums[r][c] = Method::add(operand, column[c], sums[r][c]);
    }
  };
  const int64_t whole = count / STEP * STEP;
  if (fetcher.busy()) {
    for (int64_t at = 0; at < whole; at += STEP) fetcher.advance(STEP * COLUMNS * LANES * sizeof(typename Method::Stored)), step(at, apart);
  } else {
    _Pragma("GCC unroll 4") for (int64_t at = 0; at < whole; at += STEP) step(at, apart);
  }
  if (count % STEP) step(count - 1, 0);
}

}  // namespace
