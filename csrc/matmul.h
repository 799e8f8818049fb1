// How a matmul takes its tiles of rows over its panels of weights.
// Each output is one chain of operations in input order, whatever the tile's shape, so a row's result
// does not depend on the rows beside it.
#pragma once

#include "rows.h"

// One tile's pass over a panel, or over two that lie `apart`.
struct Pass {
  int64_t panel, apart;
  // It prefetches from `ahead`, `pace` bytes for each line of weights that it reads.
  const char* ahead;
  int64_t pace;
  // Where a block's first tile may leave the panel in a form that is quicker for the others to read, or null.
  char* expanded;
  bool is_first;
};

// A stream is a run of weights that is read just once. Its prefetches run STREAM_LEAD bytes ahead.
// A Xeon reads faster from four pages at once than from two, so there each stream is fetched from two pages in turn.
#ifdef SPANWISE_AMX
constexpr int64_t STREAM_LEAD = 6 << 10, STREAM_CACHE = INTO_L2;
INLINE uintptr_t in_fetching_order(uintptr_t at) { return (at & -8192) | (at & LINE) << 6 | (at & (8192 - 2 * LINE)) >> 1; }
#else
constexpr int64_t STREAM_LEAD = 2 << 10, STREAM_CACHE = INTO_L1;
INLINE uintptr_t in_fetching_order(uintptr_t at) { return at; }
#endif

INLINE void prefetch_stream(const char* ahead) {
  __builtin_prefetch(reinterpret_cast<const char*>(in_fetching_order(reinterpret_cast<uintptr_t>(ahead))), 0, STREAM_CACHE);
}

// Fetches a line of each of two streams, or of the one panel that many rows will read next.
template <int PANELS>
INLINE void prefetch_weights(const char* ahead, int64_t apart) {
  const char* line = reinterpret_cast<const char*>(in_fetching_order(reinterpret_cast<uintptr_t>(ahead)));
  UNROLLED for (int p = 0; p < PANELS; p++) __builtin_prefetch(line + p * apart, 0, PANELS == 2 ? STREAM_CACHE : INTO_L2);
}

// Fetches a Pass's lines, each once.
template <int PANELS>
class Prefetcher {
 public:
  Prefetcher(const Pass& pass, int64_t panel_bytes) : next_(pass.ahead), end_(pass.ahead), pace_(pass.pace), apart_(pass.apart * panel_bytes) {}

  // As some lines of weights are read.
  INLINE void advance(int lines) {
    for (end_ += lines * pace_; next_ < end_; next_ += LINE)
      prefetch_weights<PANELS>(next_, apart_);
  }

 private:
  const char *next_, *end_;
  const int64_t pace_, apart_;
};

// A Tile knows a format. It has row_bytes, panel_bytes and expanded_bytes; stage(), which lays out a part of some rows
// as one stream; and multiply(), which makes a Pass. It derives from one of these two.
template <int ROWS>
struct TileInRegisters {
  static constexpr int TILE_ROWS = ROWS, FEW_ROWS = ROWS / 2, ROW_UNIT = 1, MIN_BLOCK_TILES = 8;
  static constexpr int64_t ROW_BLOCK_BYTES = 256 << 10;  // of staged input, to stay in L2 while weights stream past
  static void prepare_thread() {}
};

struct TileOnAmx {
  static constexpr int TILE_ROWS = 32, FEW_ROWS = 16, ROW_UNIT = 16, MIN_BLOCK_TILES = 2;
  static constexpr int64_t ROW_BLOCK_BYTES = 1 << 20;
};

template <class Tile>
class Matmul : TiledRows<Tile> {
  using Base = TiledRows<Tile>;
  using Base::matrix_, Base::tile_, Base::rows_, Base::tiles_, Base::first_row, Base::weights, Base::staged;
  static constexpr int TILE_ROWS = Tile::TILE_ROWS;
  static constexpr int64_t FIRST_FETCH = 2048;  // bytes of a stream that arrive while its rows are staged

 public:
  explicit Matmul(const Rows& rows) : Base(rows) {}

  void run(Team& whole) const {
    Team team = this->sized(whole);
    if constexpr (Tile::FEW_ROWS > 0)
      if (rows_.count <= Tile::FEW_ROWS) return run_few_rows(team);
    this->stage_all(team);
    const int64_t blocks = this->count_blocks(team.threads), panels = rows_.panels;
    auto setup = [&](int64_t) {
      Tile::prepare_thread();
      return tiles_ > 1 || !Tile::FEW_ROWS ? scratch(tile_.expanded_bytes) : nullptr;
    };
    team.for_each(blocks * panels, setup, [&](char* expanded, int64_t task) {
      const int64_t block = task / panels, panel = rows_.first_panel + task % panels;
      const int64_t first = tiles_ * block / blocks, count = tiles_ * (block + 1) / blocks - first;
      // Between them, the tiles fetch the next panel from memory at an even pace.
      const char* next = weights(rows_.first_panel + (task + 1) % panels);
      const int64_t pace = ceil_div(LINE, count);
      for (int64_t index = 0; index < count; index++) {
        const int64_t row = first_row(first + index), rows = first_row(first + index + 1) - row;
        const Pass pass{panel, 0, next + index * pace * tile_.panel_bytes / LINE, pace, expanded, index == 0};
        rows_.prefetch(row, rows, panel);
        multiply<1>(staged(row), row, rows, pass);
      }
    });
  }

 private:
  // So few rows leave registers for two panels, and need them to hide the multiply-add's latency.
  // The two lie half the matrix apart, so each is an unbroken stream from one task to the next.
  // If that would leave threads without a task, each takes one panel.
  void run_few_rows(Team& team) const {
    const int64_t pairs = rows_.panels / 2, apart = pairs < team.threads ? 0 : pairs;
    auto setup = [this, apart](int64_t task) {
      for (int64_t panel : {task, task + apart})
        for (int64_t at = 0; at < FIRST_FETCH; at += LINE) __builtin_prefetch(weights(rows_.first_panel + panel) + at, 0, STREAM_CACHE);
      Tile::prepare_thread();
      return this->stage_own();
    };
    team.for_each(rows_.panels - apart, setup, [this, apart](const char* own, int64_t task) {
      const int64_t panel = rows_.first_panel + task;
      const Pass pass{panel, apart, weights(panel) + STREAM_LEAD, LINE, nullptr, true};
      apart ? multiply<2>(own, 0, rows_.count, pass) : multiply<1>(own, 0, rows_.count, pass);
    });
  }

  template <int PANELS>
  INLINE void multiply(const char* inputs, int64_t row, int rows, const Pass& pass) const {
    Vec sums[PANELS][TILE_ROWS][2];
    if constexpr (std::is_base_of_v<TileOnAmx, Tile>) tile_.template multiply<PANELS>(sums, rows, inputs, pass);
    else with_constant<TILE_ROWS / PANELS>(rows, [&](auto own) { multiply_in_registers<own, PANELS>(sums, inputs, pass); });
    for (int p = 0; p < PANELS; p++) rows_.finish(sums[p], row, rows, pass.panel + p * pass.apart);
  }

  template <int ROWS, int PANELS>
  __attribute__((noinline)) void multiply_in_registers(Vec (*result)[TILE_ROWS][2], const char* inputs, const Pass& pass) const {
    Vec sums[ROWS][2 * PANELS];
    UNROLLED for (int c = 0; c < 2 * PANELS; c++) {
      const Vec bias = matrix_.bias ? load(matrix_.bias + (pass.panel + c / 2 * pass.apart) * PANEL + c % 2 * LANES) : Vec{};
      UNROLLED for (int r = 0; r < ROWS; r++) sums[r][c] = bias;
    }
    tile_.multiply(sums, inputs, pass);
    UNROLLED for (int r = 0; r < ROWS; r++)
      UNROLLED for (int c = 0; c < 2 * PANELS; c++) result[c / 2][r][c % 2] = sums[r][c];
  }
};

// Does nothing but `add`, which makes `each` multiply-adds a lane, so that benchmarks know the hardware's limit.
template <class Sum, class Add>
void only_multiply(const MultiplyAdds& call, Team& team, int each, Add add) {
  team.for_each(call.rows, [&](int64_t row) {
    Sum sums[ACCUMULATORS], total{};
    UNROLLED for (int at = 0; at < ACCUMULATORS; at++) sums[at] = (Sum)broadcast(row + at);
    Ints factor = (Ints)broadcast(1.0f / (row + 2));
    for (int64_t done = 0; done < call.count; done += ACCUMULATORS * LANES * each)
      UNROLLED for (int at = 0; at < ACCUMULATORS; at++) sums[at] = add(sums[at], (Sum)(factor = settled(factor)));
    UNROLLED for (int at = 0; at < ACCUMULATORS; at++) total += sums[at];
    call.output[row] = sum_of((Vec)total);
  });
}
