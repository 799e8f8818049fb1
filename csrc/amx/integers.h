// Matmuls with integer weights and many rows, on AMX. Its sums are exact, and the scales are applied just as in
// integers.cpp, so a row's result is the same from either.
#pragma once

#include "../codes.h"
#include "../integer_inputs.h"
#include "../matmul.h"
#include "tiles.h"

namespace amx {

template <class Codes>
struct IntegerTile : TileOnAmx {
  static constexpr int TILE_ROWS = ROWS, FEW_ROWS = 0;
  static constexpr int MIN_ROWS = 49;  // fewer are faster in vector registers
  static constexpr int COUNT = GROUP / Codes::SUBGROUPS;

  // One subgroup of a tile's rows.
  struct Staged {
    int8_t values[ROWS][COUNT];
    float scales[ROWS], totals[ROWS];
  };

  // One subgroup of half a panel, as signed bytes.
  struct Expanded {
    Ints quads[COUNT / 4];
    Vec scale, middle;
  };

  const Matrix matrix;
  const int64_t subgroups, row_bytes, panel_bytes, expanded_bytes;

  explicit IntegerTile(const Matrix& matrix)
      : matrix(matrix), subgroups(matrix.groups * Codes::SUBGROUPS), row_bytes(subgroups * sizeof(Staged) / ROWS),
        panel_bytes(matrix.groups * Codes::GROUP_BYTES), expanded_bytes(2 * subgroups * sizeof(Expanded)) {}

  static void prepare_thread() { configure(ROWS, ROWS, COUNT); }

  void stage(const float* const* inputs, int rows, char* staged, int64_t part, int64_t parts) const {
    for (int64_t group = matrix.groups * part / parts; group < matrix.groups * (part + 1) / parts; group++)
      for (int r = 0; r < ROWS; r++) {
        Ints rounded[VECTORS];
        const InputGroup own = r < rows ? InputGroup(matrix, inputs[r], group) : InputGroup{};
        const float scale = round_group(own.values, group_peak(own.values), rounded);
        Staged* to = reinterpret_cast<Staged*>(staged) + group * Codes::SUBGROUPS;
        UNROLLED for (int at = 0; at < VECTORS; at++) store_narrow(to[at * LANES / COUNT].values[r] + at * LANES % COUNT, rounded[at]);
        UNROLLED for (int at = 0; at < Codes::SUBGROUPS; at++) {
          to[at].scales[r] = scale;
          if (matrix.offset != SYMMETRIC) to[at].totals[r] = sum_of(subgroup_sum<Codes>(rounded, at)) * scale;
        }
      }
  }

  template <int PANELS>
  INLINE void multiply(Vec (*sums)[TILE_ROWS][2], int, const char* staged, const Pass& pass) const {
    Expanded* weights = reinterpret_cast<Expanded*>(pass.expanded);
    if (pass.is_first) expand(pass.panel, weights);
    Prefetcher<1> prefetcher(pass, panel_bytes);
    for (int half = 0; half < 2; half++) {
      const Vec bias = matrix.bias ? load(matrix.bias + pass.panel * PANEL + half * LANES) : Vec{};
      const Staged* inputs = reinterpret_cast<const Staged*>(staged);
      if (matrix.offset == SYMMETRIC) multiply_half<false>(&sums[0][0][half], bias, inputs, weights + half * subgroups, prefetcher);
      else multiply_half<true>(&sums[0][0][half], bias, inputs, weights + half * subgroups, prefetcher);
    }
  }

 private:
  void expand(int64_t panel, Expanded* to) const {
    const char* codes = static_cast<const char*>(matrix.weights) + panel * panel_bytes;
    ScaleReader<Codes> scales(matrix, panel, 0);
    for (const char* end = codes + panel_bytes; codes < end; codes += Codes::GROUP_BYTES)
      UNROLLED for (int subgroup = 0; subgroup < Codes::SUBGROUPS; subgroup++, scales.advance(), to++) {
        scales.prefetch(0);
        UNROLLED for (int half = 0; half < 2; half++) {
          Expanded& own = to[half * subgroups];
          UNROLLED for (int quad = 0; quad < COUNT / 4; quad++)
            own.quads[quad] = (Ints)((Bytes)Codes::values(matrix, codes, subgroup * COUNT / 4 + quad, half) - uint8_t(Codes::MIDDLE));
          own.scale = scales.scale(half);
          if (matrix.offset != SYMMETRIC) own.middle = scales.weight(half, own.scale, Codes::MIDDLE);
        }
      }
  }

  // Three stages overlap: a subgroup is multiplied, the one before it is stored, and an earlier one is scaled.
  template <bool OFFSETS>
  void multiply_half(Vec* result, Vec bias, const Staged* inputs, const Expanded* weights, Prefetcher<1>& prefetcher) const {
    constexpr int LAG = 3;
    Vec sums[ROWS];
    Ints dots[4][ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) sums[r] = bias;
    const int64_t count = subgroups;
    for (int64_t first = 0; first < count + LAG; first += 4) {
      prefetcher.advance(2 * Codes::GROUP_BYTES / Codes::SUBGROUPS / LINE);
      for_each<4>([&](auto tile) __attribute__((always_inline)) {
        const int64_t next = first + tile, done = next - LAG;
        if (next < count) {
          zero_tile<tile>();
          load_tile<4 + tile % 2>(inputs[next].values, COUNT);
          load_tile<6 + tile % 2>(weights[next].quads, LINE);
          multiply_byte_tiles<tile, 4 + tile % 2, 6 + tile % 2>();
        }
        store_tile<(tile + 3) % 4>(dots[(tile + 3) % 4], LINE);
        if (done < 0 || done >= count) return;
        const Vec scale = weights[done].scale, middle = weights[done].middle;
        UNROLLED for (int r = 0; r < ROWS; r++) {
          const Vec dot = __builtin_convertvector(dots[(tile + 4 - LAG) % 4][r], Vec);
          sums[r] = multiply_add(dot, scale * inputs[done].scales[r], sums[r]);
          if (OFFSETS) sums[r] = multiply_add(middle, broadcast(inputs[done].totals[r]), sums[r]);
        }
      });
    }
    UNROLLED for (int r = 0; r < ROWS; r++) result[2 * r] = sums[r];
  }
};

}  // namespace amx
