// Matrix products. Each output is one chain of multiply-adds in depth order, whatever the tile's
// shape, so a row's result does not depend on the rows beside it.
#include "activations.h"

namespace {

constexpr int TILE_ROWS = ACCUMULATORS / 2;
constexpr int64_t ROW_BLOCK_BYTES = 256 << 10;  // of staged input, to stay in L2 while weights stream past
constexpr int64_t LINE = 64;
constexpr int64_t STREAM_LEAD = 1024;  // bytes that a prefetch runs ahead of a stream

// A format says how weights are stored, how inputs are staged, and how they meet over depths k and k + 1.
template <class Stored>
struct Widened {
  using Weight = Stored;
  using Input = float;

  // bfloat16 pairs two depths in each lane, where a shift or a mask widens one of them.
  static INLINE Vec widen(const Weight* pair, int second, int half) {
    if constexpr (std::is_same_v<Weight, BFloat>) {
      Bits both;
      std::memcpy(&both, pair + half * PANEL, sizeof both);
      return (Vec)(second ? both & 0xFFFF0000 : both << 16);
    } else {
      return load(pair + second * PANEL + half * LANES);
    }
  }

  template <int ROWS, int COLUMNS>
  static INLINE void accumulate(Vec (&sums)[ROWS][COLUMNS], const Input* input, const Weight* pair, int64_t stride) {
    UNROLLED for (int second = 0; second < 2; second++) {
      Vec weights[COLUMNS];
      UNROLLED for (int c = 0; c < COLUMNS; c++) weights[c] = widen(pair + c / 2 * stride, second, c % 2);
      UNROLLED for (int r = 0; r < ROWS; r++) {
        const Vec value = broadcast(input[r * CHUNK + second]);
        UNROLLED for (int c = 0; c < COLUMNS; c++) sums[r][c] = multiply_add(value, weights[c], sums[r][c]);
      }
      asm volatile("" ::: "memory");  // reload the pair: holding it would spill a sum
    }
  }
};

#ifdef SPANWISE_BF16_DOT
struct Rounded {
  using Weight = BFloat;
  using Input = BFloat;

  template <int ROWS, int COLUMNS>
  static INLINE void accumulate(Vec (&sums)[ROWS][COLUMNS], const Input* input, const Weight* pair, int64_t stride) {
    Vec weights[COLUMNS];
    UNROLLED for (int c = 0; c < COLUMNS; c++)
      std::memcpy(&weights[c], pair + c / 2 * stride + c % 2 * PANEL, sizeof(Vec));
    UNROLLED for (int r = 0; r < ROWS; r++) {
      uint32_t both;
      std::memcpy(&both, input + r * CHUNK, sizeof both);
      const Vec values = (Vec)(Bits{} + both);
      UNROLLED for (int c = 0; c < COLUMNS; c++) sums[r][c] = dot_pairs(values, weights[c], sums[r][c]);
    }
  }
};
#endif

template <class Format>
class Product {
  using Weight = typename Format::Weight;
  using Input = typename Format::Input;
  static constexpr int LINES_A_CHUNK = CHUNK * PANEL * sizeof(Weight) / LINE;

 public:
  explicit Product(const Linear& call)
      : call_(call), chunks_(ceil_div(call.depth, CHUNK)), stride_(chunks_ * CHUNK * PANEL),
        tiles_(ceil_div(call.rows, TILE_ROWS)) {}

  void run(Worker& worker) const {
    worker.for_each(tiles_, [&](int64_t tile) { stage(tile); });
    if (call_.rows <= TILE_ROWS / 2) return run_few_rows(worker);

    const int64_t tile_bytes = TILE_ROWS * chunks_ * CHUNK * sizeof(Input);
    const int64_t blocks = ceil_div(tiles_, std::max<int64_t>(8, ROW_BLOCK_BYTES / tile_bytes));
    worker.for_each(blocks * call_.panels, [&](int64_t task) {
      const int64_t block = task / call_.panels, panel = task % call_.panels;
      const int64_t first = tiles_ * block / blocks, count = tiles_ * (block + 1) / blocks - first;
      // Between them, the tiles fetch the next panel from memory at an even pace.
      const char* next = reinterpret_cast<const char*>(weights((panel + 1) % call_.panels));
      const int64_t pace = ceil_div(LINE, count);
      for (int64_t index = 0; index < count; index++) {
        const int64_t row = first_row(first + index);
        with_constant<TILE_ROWS>(first_row(first + index + 1) - row, [&](auto rows) {
          multiply<rows, 1>(row, panel, next + index * pace * LINES_A_CHUNK * chunks_, pace);
        });
      }
    });
  }

 private:
  // So few rows leave registers for two panels, and need them to hide the multiply-add's latency.
  // The two lie half the matrix apart, so each is an unbroken stream from one task to the next.
  void run_few_rows(Worker& worker) const {
    worker.for_each(call_.panels / 2, [&](int64_t task) {
      const char* ahead = reinterpret_cast<const char*>(weights(task)) + STREAM_LEAD;
      with_constant<TILE_ROWS / 2>(call_.rows, [&](auto rows) { multiply<rows, 2>(0, task, ahead, LINE); });
    });
  }

  // Tiles are as even as they can be: a last tile of one row would be bound by latency.
  int64_t first_row(int64_t tile) const { return call_.rows * tile / tiles_; }
  const Weight* weights(int64_t panel) const { return static_cast<const Weight*>(call_.weights) + panel * stride_; }
  Input* staged(int64_t row) const { return reinterpret_cast<Input*>(call_.staging) + row * chunks_ * CHUNK; }

  // Interleaves a tile's rows as [chunk][row][CHUNK], so that the product reads one stream.
  void stage(int64_t tile) const {
    const int64_t first = first_row(tile), rows = first_row(tile + 1) - first;
    Input* to = staged(first);
    for (int64_t start = 0; start < call_.depth; start += CHUNK)
      for (int64_t row = first; row < first + rows; row++)
        for (int64_t k = start; k < start + CHUNK; k += LANES, to += LANES)
          store(to, load_some(call_.input + row * call_.depth + k, call_.depth - k));
  }

  template <int ROWS, int PANELS>
  __attribute__((noinline)) void multiply(int64_t row, int64_t panel, const char* ahead, int64_t pace) const {
    const int64_t apart = call_.panels / PANELS;
    Vec sums[ROWS][2 * PANELS];
    UNROLLED for (int c = 0; c < 2 * PANELS; c++) {
      const Vec bias = call_.bias ? load(call_.bias + (panel + c / 2 * apart) * PANEL + c % 2 * LANES) : Vec{};
      UNROLLED for (int r = 0; r < ROWS; r++) sums[r][c] = bias;
    }
    const int64_t stride = apart * stride_;
    const Input* input = staged(row);
    const Weight* chunk = weights(panel);
    for (const Weight* end = chunk + stride_; chunk < end; chunk += CHUNK * PANEL, input += ROWS * CHUNK) {
      UNROLLED for (int k = 0; k < CHUNK; k += 2) {
        UNROLLED for (int line = k * LINES_A_CHUNK / CHUNK; line < (k + 2) * LINES_A_CHUNK / CHUNK; line++) {
          UNROLLED for (int p = 0; p < PANELS; p++) __builtin_prefetch(ahead + p * stride * sizeof(Weight), 0, 2);
          ahead += pace;
        }
        Format::accumulate(sums, input + k, chunk + k * PANEL, stride);
      }
    }
    Vec finished[PANELS][ROWS][2];
    UNROLLED for (int r = 0; r < ROWS; r++)
      UNROLLED for (int c = 0; c < 2 * PANELS; c++) finished[c / 2][r][c % 2] = sums[r][c];
    for (int p = 0; p < PANELS; p++) finish(finished[p], row, ROWS, panel + p * apart);
  }

  __attribute__((noinline)) void finish(const Vec (*sums)[2], int64_t first, int rows, int64_t panel) const {
    const int64_t width = call_.width;
    auto emit = [&](int64_t row, int64_t column, Vec value) {
      const int64_t at = row * width + column;
      if (call_.residual) value += load_some(call_.residual + at, width - column);
      store_some(call_.output + at, value, width - column);
    };
    with_activation(call_.activation, [&](auto activate) {
      for (int r = 0; r < rows; r++) {
        if (call_.gated) {
          emit(first + r, panel * LANES, activate(sums[r][0]) * sums[r][1]);
        } else {
          emit(first + r, panel * PANEL, activate(sums[r][0]));
          emit(first + r, panel * PANEL + LANES, activate(sums[r][1]));
        }
      }
    });
  }

  const Linear call_;
  const int64_t chunks_, stride_, tiles_;
};

}  // namespace

void run(const Linear& call, Worker& worker) {
#ifdef SPANWISE_BF16_DOT
  if (call.may_round && call.dtype == BFLOAT16) return Product<Rounded>(call).run(worker);
#endif
  with_dtype(call.dtype, [&](auto stored) { Product<Widened<decltype(stored)>>(call).run(worker); });
}

void run(const Lookup& call, Worker& worker) {
  with_dtype(call.dtype, [&](auto stored) {
    using Weight = decltype(stored);
    constexpr int PAIR = std::is_same_v<Weight, BFloat> ? 2 : 1;
    const int64_t stride = ceil_div(call.depth, CHUNK) * CHUNK * PANEL;
    worker.for_each(call.rows, [&](int64_t row) {
      const int64_t id = call.ids[row];
      const Weight* column = static_cast<const Weight*>(call.weights) + id / PANEL * stride + id % PANEL * PAIR;
      for (int64_t start = 0; start < call.depth; start += LANES) {
        Weight gathered[LANES];
        for (int k = 0; k < LANES; k++) gathered[k] = column[(start + k) / PAIR * PAIR * PANEL + k % PAIR];
        store_some(call.output + row * call.depth + start, load(gathered), call.depth - start);
      }
    });
  });
}
