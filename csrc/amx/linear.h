// Matmuls with bfloat16 weights, in 16 bits or 12, on AMX. A panel's layout is already that of two tiles.
#pragma once

#include "../bfloat12.h"
#include "../matmul.h"
#include "tiles.h"

namespace amx {

template <bool COMPRESSED>
struct BfloatTile : TileOnAmx {
  static constexpr int STEP_WEIGHTS = DEPTH * PANEL, STEP_LINES = STEP_WEIGHTS * (COMPRESSED ? 12 : 16) / 8 / LINE;

  const Matrix matrix;
  const int64_t steps, row_bytes, panel_bytes, expanded_bytes;

  explicit BfloatTile(const Matrix& matrix)
      : matrix(matrix), steps(ceil_div(matrix.in_features, DEPTH)), row_bytes(steps * LINE),
        panel_bytes(COMPRESSED ? bfloat12::panel_bytes(matrix) : PANEL * row_bytes), expanded_bytes(COMPRESSED * PANEL * row_bytes) {}

  static void prepare_thread() { configure(); }

  // As [step][row][DEPTH].
  void stage(const float* const* inputs, int rows, char* staged, int64_t part, int64_t parts) const {
    for (int r = 0; r < rows; r++)
      for (int64_t step = steps * part / parts; step < steps * (part + 1) / parts; step++)
        UNROLLED for (int k = 0; k < DEPTH; k += LANES) {
          const int64_t at = step * DEPTH + k;
          store(reinterpret_cast<BFloat*>(staged) + (step * rows + r) * DEPTH + k, load_some(inputs[r] + at, matrix.in_features - at));
        }
  }

  template <int PANELS>
  INLINE void multiply(Vec (*sums)[TILE_ROWS][2], int rows, const char* staged, const Pass& pass) const {
    if constexpr (PANELS == 2) multiply<1, 2>(sums, rows, staged, pass);
    else rows > ROWS ? multiply<2, 1>(sums, rows, staged, pass) : multiply<1, 1>(sums, rows, staged, pass);
  }

 private:
  // The sums are HEIGHT tiles of rows by two for each panel.
  template <int HEIGHT, int PANELS>
  void multiply(Vec (*sums)[TILE_ROWS][2], int rows, const char* staged, const Pass pass) const {
    for_each<2 * HEIGHT * PANELS>([&](auto tile) {
      const int64_t panel = pass.panel + tile / 2 / HEIGHT * pass.apart;
      matrix.bias ? load_tile<tile>(matrix.bias + panel * PANEL + tile % 2 * LANES, 0) : zero_tile<tile>();
    });

    // A tile cannot be loaded from stores that are still in flight, so weights are expanded some steps before their use.
    constexpr int LEAD = 2, RING = 4;
    alignas(LINE) BFloat ring[RING][PANELS][STEP_WEIGHTS];
    auto weights = [&](int64_t step, int p) {
      if (COMPRESSED && !pass.expanded) return ring[step % RING][p];
      char* panel = COMPRESSED ? pass.expanded : static_cast<char*>(matrix.weights) + (pass.panel + p * pass.apart) * panel_bytes;
      return reinterpret_cast<BFloat*>(panel) + step * STEP_WEIGHTS;
    };
    const bool expands = COMPRESSED && pass.is_first;
    bfloat12::Reader readers[PANELS];
    if (expands) UNROLLED for (int p = 0; p < PANELS; p++) readers[p] = bfloat12::Reader(matrix, pass.panel + p * pass.apart);

    Prefetcher<PANELS> prefetcher(pass, panel_bytes);
    for (int64_t next = 0, step = expands ? -LEAD : 0; step < steps; next++, step++) {
      for (int at = 0; next < steps && at < STEP_WEIGHTS; at += bfloat12::CHUNK_WEIGHTS) {
        prefetcher.advance(STEP_LINES * CHUNK / DEPTH);
        if (expands) UNROLLED for (int p = 0; p < PANELS; p++) readers[p].expand(weights(next, p) + at);
      }
      if (step < 0) continue;
      const char* inputs = staged + step * rows * LINE;
      const BFloat* own[] = {weights(step, 0), weights(step, PANELS - 1)};
      load_tile<4>(inputs, LINE);
      for_each<2 * PANELS>([&](auto column) {
        load_tile<6 + column % 2>(own[column / 2] + column % 2 * PANEL, 2 * LINE);
        multiply_bfloat_tiles<column, 4, 6 + column % 2>();
      });
      if constexpr (HEIGHT == 2) {
        load_tile<5>(inputs + ROWS * LINE, LINE);
        multiply_bfloat_tiles<2, 5, 6>(), multiply_bfloat_tiles<3, 5, 7>();
        // A tile register is not renamed, so its load cannot start early. The next step's rows wait in L1 instead.
        UNROLLED for (int line = 0; line < 2 * ROWS; line++) __builtin_prefetch(inputs + (rows + line) * LINE);
      }
    }
    for_each<2 * HEIGHT * PANELS>([&](auto tile) { store_tile<tile>(&sums[tile / 2 / HEIGHT][tile / 2 % HEIGHT * ROWS][tile % 2], 2 * LINE); });
  }
};

}  // namespace amx
