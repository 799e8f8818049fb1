// The rows of a matmul: where their inputs lie, how they are cut into tiles, and how their results are written.
#pragma once

#include "activations.h"

// The part of a Linear call that is to be computed.
class Rows {
 public:
  const Linear call;
  const int64_t count, first_panel, panels;

  explicit Rows(const Linear& call) : call(call), count(call.rows), first_panel(0), panels(call.matrix.panels) {}

  // For an even number of an expert's panels. Row r writes output row slots[r], and adjacent slots may share an input.
  Rows(const Linear& call, const int32_t* slots, int64_t slots_an_input, int64_t first_panel, int64_t panels)
      : call(call), count(call.rows), first_panel(first_panel), panels(panels), slots_(slots), slots_an_input_(slots_an_input) {}

  const float* input(int64_t row) const { return call.input + (slots_ ? slots_[row] / slots_an_input_ : row) * call.input_stride; }

  // Fetches what `finish` will touch, which lies a whole row apart.
  INLINE void prefetch(int64_t first, int rows, int64_t panel) const {
    const int width = call.matrix.gated ? LANES : PANEL;
    for (int64_t row = first; row < first + rows; row++)
      for (int64_t at = output_at(row) + panel * width, end = at + width; at < end; at += LINE / sizeof(float)) {
        __builtin_prefetch(call.output + at, 1);
        if (call.residual) __builtin_prefetch(call.residual + at);
      }
  }

  __attribute__((noinline)) void finish(Vec (*sums)[2], int64_t first, int rows, int64_t panel) const {
    const bool gated = call.matrix.gated;
    const int64_t width = call.matrix.out_features, column = panel * (gated ? LANES : PANEL);
    for (int r = 0; call.added && r < rows; r++) {
      const float* added = call.added + (first + r) * call.added_stride + call.matrix.first_row + column;
      sums[r][0] += load_some(added, width - column);
      sums[r][1] += gated ? load_some(added + width, width - column) : load_some(added + LANES, width - column - LANES);
    }
    for (int r = 0; gated && call.matrix.activation == CLAMPED_GATE && r < rows; r++) sums[r][1] = clamped_up(sums[r][1]);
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
        const int64_t at = output_at(first + r) + column;
        const Vec left = activate(sums[r][0]);
        emit(at, gated ? left * sums[r][1] : left, width - column);
        if (!gated) emit(at + LANES, activate(sums[r][1]), width - column - LANES);
      }
    });
  }

 private:
  int64_t output_at(int64_t row) const { return (slots_ ? slots_[row] : row) * call.output_stride + call.matrix.first_output; }

  const int32_t* const slots_ = nullptr;
  const int64_t slots_an_input_ = 1;
};

// Cuts the rows into tiles, and stages each as one stream, by Tile::stage.
template <class Tile>
class TiledRows {
  static constexpr int64_t OWN_ROWS = 96;  // enough to repay a thread for reading every weight

 protected:
  explicit TiledRows(const Rows& rows)
      : matrix_(rows.call.matrix), tile_(matrix_), rows_(rows), tiles_(ceil_div(rows.count, Tile::TILE_ROWS)),
        units_(ceil_div(rows.count, Tile::ROW_UNIT)) {}

  Team sized(const Team& team) const { return team.sized_for(rows_.panels * tile_.panel_bytes * tiles_); }

  void stage_all(Team& whole) const {
    Team team = whole.sized_for(rows_.count * (matrix_.in_features * sizeof(float) + tile_.row_bytes));
    const int64_t parts = tiles_ < 4 * team.threads ? std::min(team.threads, 8) : 1;  // so that all have a share
    team.for_each(tiles_ * parts, [&](int64_t task) {
      stage(task % tiles_, staged(first_row(task % tiles_)), task / tiles_, parts);
    });
  }

  // Each thread stages a single tile for itself, which takes less time than waiting for another to.
  const char* stage_own() const {
    char* own = scratch(units_ * Tile::ROW_UNIT * tile_.row_bytes);
    stage(0, own, 0, 1);
    return own;
  }

  // A task is a panel and a block of tiles, which stays in L2 while the weights stream past.
  int64_t count_blocks(int threads) const {
    const int64_t fitting = Tile::ROW_BLOCK_BYTES / (Tile::TILE_ROWS * tile_.row_bytes);
    const int64_t blocks = ceil_div(tiles_, std::max<int64_t>(Tile::MIN_BLOCK_TILES, fitting));
    // With enough rows, each thread keeps to its own from one kernel to the next, and so to its own cache.
    if (rows_.count >= OWN_ROWS * threads) return ceil_div(blocks, threads) * threads;
    // A narrow matrix has too few panels for a large team.
    return std::max(blocks, std::min(tiles_, ceil_div(2 * threads, rows_.panels)));
  }

  // Tiles are as even as they can be: a last tile of one row would be bound by latency.
  int64_t first_row(int64_t tile) const { return std::min(rows_.count, units_ * tile / tiles_ * Tile::ROW_UNIT); }
  const char* weights(int64_t panel) const { return static_cast<const char*>(matrix_.weights) + panel * tile_.panel_bytes; }
  char* staged(int64_t row) const { return reinterpret_cast<char*>(rows_.call.staging) + row * tile_.row_bytes; }

  const Matrix& matrix_;
  const Tile tile_;
  const Rows& rows_;
  const int64_t tiles_, units_;

 private:
  __attribute__((noinline)) void stage(int64_t tile, char* to, int64_t part, int64_t parts) const {
    const int64_t first = first_row(tile), count = first_row(tile + 1) - first;
    const float* inputs[Tile::TILE_ROWS];
    for (int r = 0; r < count; r++) inputs[r] = rows_.input(first + r);
    tile_.stage(inputs, count, to, part, parts);
  }
};
