// The inner loop of attention: some queries or weights against rows of cached keys or values.
#pragma once

#include "vector.h"
#ifdef SPANWISE_AMX
#include "amx/tiles.h"
#endif

namespace {

// A method says how queries and weights, its operands, meet STEP rows of keys or values at a time.
struct InRegisters {
  static void prepare_thread() {}
};

template <class Cached>
struct Widened : InRegisters {
  using Stored = Cached;
  using Operand = float;
  static constexpr int STEP = 1;
  static INLINE Vec rows(const Stored* first, int64_t) { return load(first); }
  static INLINE Vec add(Vec operand, Vec rows, Vec sums) { return multiply_add(operand, rows, sums); }
};

#if defined(SPANWISE_AMX)
struct OnAmx {
  using Stored = BFloat;
  using Operand = BFloat;
  static constexpr int STEP = amx::DEPTH;
  static void prepare_thread() { amx::configure(); }
};
#elif defined(SPANWISE_BF16_DOT)
struct Paired : InRegisters {
  using Stored = BFloat;
  using Operand = BFloat;
  static constexpr int STEP = 2;
  static INLINE Vec rows(const Stored* first, int64_t apart) { return load_pairs(first, first + apart); }
  static INLINE Vec add(Vec operands, Vec rows, Vec sums) { return dot_pairs(operands, rows, sums); }
};
#endif

// Prefetches scattered pages, each from end to end, which lets the CPU's own prefetcher join in.
template <class Stored>
class Fetcher {
 public:
  Fetcher(const Stored* const* pages, int64_t count, int64_t page_size) : pages_(pages), left_(count), size_(page_size) {}

  bool busy() const { return at_ < end_ || left_ > 0; }

  INLINE void advance(int64_t count) {
    if (at_ >= end_) {
      if (left_ <= 0) return;
      at_ = *pages_++, end_ = at_ + size_, left_--;
    }
    UNROLLED for (int64_t at = 0; at < count; at += 64 / sizeof(Stored)) __builtin_prefetch(at_ + at, 0, INTO_L2);
    at_ += count;
  }

 private:
  const Stored* const* pages_;
  const Stored *at_ = nullptr, *end_ = nullptr;
  int64_t left_, size_;
};

// Adds the products of some operands with `count` rows, `apart` from each other. An odd last row is paired with
// itself and an operand of zero, since what follows it may be NaN.
template <class Method, int ROWS, int COLUMNS, class Operands, class Rows>
INLINE void multiply(Vec (&sums)[ROWS][COLUMNS], Operands operands, Rows rows, int64_t count, int64_t apart,
                     Fetcher<typename Method::Stored>& fetcher, bool hurry) {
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
    for (int64_t at = 0; at < whole; at += STEP) {
      for (int pace = 0; pace <= hurry; pace++) fetcher.advance(STEP * COLUMNS * LANES);
      step(at, apart);
    }
  } else {
    _Pragma("GCC unroll 4") for (int64_t at = 0; at < whole; at += STEP) step(at, apart);
  }
  if (count % STEP) step(count - 1, 0);
}

}  // namespace
