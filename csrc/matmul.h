// What every matmul shares: which rows take part, how they are tiled, and how results are written.
// Each output is one chain of operations in input order, whatever the tile's shape, so a row's result
// does not depend on the rows beside it.
#pragma once

#include <vector>

#include "activations.h"

// The rows of a call that meet its matrix.
class Rows {
 public:
  const Linear call;
  int64_t count;

  explicit Rows(const Linear& call) : call(call), count(call.rows) {
    if (!call.choices) return;
    for (int64_t slot = 0; slot < call.rows * call.top_k; slot++)
      if (call.choices[slot] == call.choice) slots_.push_back(slot);
    count = slots_.size();
  }

  const float* input(int64_t row) const {
    return call.input + (call.choices && !call.split ? slot(row) / call.top_k : slot(row)) * call.input_stride;
  }

  __attribute__((noinline)) void finish(Vec (*sums)[2], int64_t first, int rows, int64_t panel) const {
    const bool gated = call.matrix.gated;
    const int64_t width = call.matrix.out_features, column = panel * (gated ? LANES : PANEL);
    for (int r = 0; call.added && r < rows; r++) {
      const float* added = call.added + (first + r) * call.added_stride + call.matrix.first_row + column;
      sums[r][0] += load_some(added, width - column);
      sums[r][1] += gated ? load_some(added + width, width - column) : load_some(added + LANES, width - column - LANES);
    }
    const bool times_output = call.matrix.times_output;
    const float* const residual = call.residual;
    float* const output = call.output;
    auto emit = [=](int64_t at, Vec value, int64_t count) __attribute__((always_inline)) {
      if (times_output) value *= load_some(output + at, count);
      if (residual) value += load_some(residual + at, count);
      store_some(output + at, value, count);
    };
    with_activation(call.matrix.activation, [&](auto activate) __attribute__((always_inline)) {
      for (int r = 0; r < rows; r++) {
        const int64_t at = output_at(slot(first + r)) + column;
        const Vec left = activate(sums[r][0]);
        emit(at, gated ? left * sums[r][1] : left, width - column);
        if (!gated) emit(at + LANES, activate(sums[r][1]), width - column - LANES);
      }
    });
  }

 private:
  int64_t slot(int64_t row) const { return call.choices ? slots_[row] : row; }
  int64_t output_at(int64_t slot) const { return slot * call.output_stride + call.matrix.first_output; }

  std::vector<int32_t> slots_;
};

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
class Matmul {
  static constexpr int TILE_ROWS = Tile::TILE_ROWS;
  static constexpr int64_t OWN_ROWS = 96;       // enough to repay a thread for reading every weight
  static constexpr int64_t FIRST_FETCH = 2048;  // bytes of a stream that arrive while its rows are staged

 public:
  explicit Matmul(const Rows& rows)
      : matrix_(rows.call.matrix), tile_(matrix_), rows_(rows), tiles_(ceil_div(rows_.count, TILE_ROWS)),
        units_(ceil_div(rows_.count, Tile::ROW_UNIT)) {}

  void run(Team& team) const {
    if (!tiles_) return;
    if constexpr (Tile::FEW_ROWS > 0)
      if (rows_.count <= Tile::FEW_ROWS) return run_few_rows(team);
    const int64_t parts = tiles_ < 4 * team.threads ? std::min(team.threads, 8) : 1;  // so that all have a share
    team.for_each(tiles_ * parts, [&](int64_t task) {
      stage(task % tiles_, staged(first_row(task % tiles_)), task / tiles_, parts);
    });

    int64_t blocks = ceil_div(tiles_, std::max<int64_t>(Tile::MIN_BLOCK_TILES, Tile::ROW_BLOCK_BYTES / (TILE_ROWS * tile_.row_bytes)));
    // With enough rows, each thread keeps to its own from one kernel to the next, and so to its own cache.
    if (rows_.count >= OWN_ROWS * team.threads) blocks = ceil_div(blocks, team.threads) * team.threads;
    auto setup = [&](int64_t) {
      Tile::prepare_thread();
      return tiles_ > 1 || !Tile::FEW_ROWS ? scratch(tile_.expanded_bytes) : nullptr;
    };
    team.for_each(blocks * matrix_.panels, setup, [&](char* expanded, int64_t task) {
      const int64_t block = task / matrix_.panels, panel = task % matrix_.panels;
      const int64_t first = tiles_ * block / blocks, count = tiles_ * (block + 1) / blocks - first;
      // Between them, the tiles fetch the next panel from memory at an even pace.
      const char* next = weights((panel + 1) % matrix_.panels);
      const int64_t pace = ceil_div(LINE, count);
      for (int64_t index = 0; index < count; index++) {
        const int64_t row = first_row(first + index);
        const Pass pass{panel, 0, next + index * pace * tile_.panel_bytes / LINE, pace, expanded, index == 0};
        multiply<1>(staged(row), row, first_row(first + index + 1) - row, pass);
      }
    });
  }

 private:
  // So few rows leave registers for two panels, and need them to hide the multiply-add's latency.
  // The two lie half the matrix apart, so each is an unbroken stream from one task to the next.
  // Each thread stages them for itself, which takes less time than waiting for another to.
  void run_few_rows(Team& team) const {
    const int64_t pairs = matrix_.panels / 2;
    auto setup = [this, pairs](int64_t first) {
      for (int64_t panel : {first, first + pairs})
        for (int64_t at = 0; at < FIRST_FETCH; at += LINE) __builtin_prefetch(weights(panel) + at, 0, STREAM_CACHE);
      Tile::prepare_thread();
      char* own = scratch(units_ * Tile::ROW_UNIT * tile_.row_bytes);
      stage(0, own, 0, 1);
      return own;
    };
    team.for_each(pairs, setup, [this, pairs](const char* own, int64_t task) {
      const Pass pass{task, pairs, weights(task) + STREAM_LEAD, LINE, nullptr, true};
      multiply<2>(own, 0, rows_.count, pass);
    });
  }

  __attribute__((noinline)) void stage(int64_t tile, char* to, int64_t part, int64_t parts) const {
    const int64_t first = first_row(tile), count = first_row(tile + 1) - first;
    const float* inputs[TILE_ROWS];
    for (int r = 0; r < count; r++) inputs[r] = rows_.input(first + r);
    tile_.stage(inputs, count, to, part, parts);
  }

  // Tiles are as even as they can be: a last tile of one row would be bound by latency.
  int64_t first_row(int64_t tile) const { return std::min(rows_.count, units_ * tile / tiles_ * Tile::ROW_UNIT); }
  const char* weights(int64_t panel) const { return static_cast<const char*>(matrix_.weights) + panel * tile_.panel_bytes; }
  char* staged(int64_t row) const { return reinterpret_cast<char*>(rows_.call.staging) + row * tile_.row_bytes; }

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

  const Matrix& matrix_;
  const Tile tile_;
  const Rows& rows_;
  const int64_t tiles_, units_;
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
