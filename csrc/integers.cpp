// Matmuls with int8 and int4 weights. Each group of a row's inputs is rounded to bytes under a
// scale of its own, and meets a group of weights in exact integer arithmetic, so every instruction set
// gets the same sums by its own means.
#include "matmul.h"

namespace {

constexpr int QUADS = GROUP / 4;  // a lane holds four inputs

// One quad of a group's weights, for one of a panel's two vectors, as unsigned bytes.
template <int BITS>
INLINE Ints quad_of(const char* group, int quad, int half) {
  Bits bytes;
  std::memcpy(&bytes, group + (quad % BITS * 2 + half) * sizeof bytes, sizeof bytes);
  return (Ints)(BITS == 8 ? bytes : (quad < BITS ? bytes : bytes >> 4) & 0x0F0F0F0F);
}

// Rounds a group to [-127, 127], and gives its scale. NaN and infinity end up in the scale.
INLINE float round_group(const Vec* inputs, Ints* rounded, int32_t& total) {
  Ints peaks{};  // as bits, magnitudes keep their order, and NaN is the greatest
  UNROLLED for (int at = 0; at < GROUP / LANES; at++) {
    const Ints magnitudes = (Ints)inputs[at] & 0x7FFFFFFF;
    peaks = peaks > magnitudes ? peaks : magnitudes;
  }
  const float peak = __builtin_bit_cast(float, max_of(peaks)), inverse = peak > 1e-28f ? 127 / peak : 0;
  const Vec rounder = broadcast(12582912.0f);  // 1.5 * 2^23 pushes the fraction out of a float
  Ints totals{};
  UNROLLED for (int at = 0; at < GROUP / LANES; at++) {
    rounded[at] = inverse ? (Ints)multiply_add(inputs[at], broadcast(inverse), rounder) - (Ints)rounder : Ints{};
    totals += rounded[at];
  }
  total = sum_of(totals);
  return peak * (1.0f / 127);
}

// A method says how a group of inputs is staged, and how it meets the weights, less their middle value.
template <int BITS>
struct Rounding {
  static constexpr int TILE_ROWS = std::min(ACCUMULATORS / 2, 8);
#ifdef BYTE_DOT
  static constexpr bool WIDE = false;
  static constexpr int MIDDLE = BITS == 8 && SIGNED_DOT ? 0 : 1 << (BITS - 1);
#else
  static constexpr bool WIDE = BITS == 8;  // pairs of full bytes would saturate, so they meet as 16-bit values
  static constexpr int MIDDLE = 1 << (BITS - 1);
#endif

  struct Staged {
    std::conditional_t<WIDE, int16_t, int8_t> values[GROUP];  // if wide, a quad lies as 0, 2, 1, 3
    int32_t start;                                            // takes the weights' middle value out of the sum
    float scale, total;
  };

  static INLINE void stage(const Vec* inputs, Staged& to) {
    Ints rounded[GROUP / LANES];
    int32_t total;
    to.scale = round_group(inputs, rounded, total);
    to.total = total * to.scale;
    to.start = -MIDDLE * total;
    UNROLLED for (int at = 0; at < GROUP / LANES; at++) store_narrow(to.values + at * LANES, rounded[at]);
#ifndef BYTE_DOT
    if (!WIDE) to.start &= 0xFFFF;
#endif
  }

  template <int ROWS, int COLUMNS, class Prefetch>
  static INLINE void dot(Vec (&dots)[ROWS][COLUMNS], const Staged* inputs, const char* group, int64_t stride,
                         Prefetch prefetch) {
    Ints sums[ROWS][COLUMNS];
    UNROLLED for (int r = 0; r < ROWS; r++)
      UNROLLED for (int c = 0; c < COLUMNS; c++) sums[r][c] = spread(&inputs[r].start);
    UNROLLED for (int quad = 0; quad < QUADS; quad++) {
      prefetch(quad);
      UNROLLED for (int part = 0; part < 1 + WIDE; part++) {
        Ints weights[COLUMNS];
        UNROLLED for (int c = 0; c < COLUMNS; c++) weights[c] = prepare(quad_of<BITS>(group + c / 2 * stride, quad, c % 2), part);
        UNROLLED for (int r = 0; r < ROWS; r++) {
          const Ints values = spread(inputs[r].values + 4 * quad + 2 * part);
          UNROLLED for (int c = 0; c < COLUMNS; c++) sums[r][c] = settled(add(sums[r][c], weights[c], values));
        }
        asm volatile("" ::: "memory");  // reload the weights: holding them would spill a sum
      }
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
      UNROLLED for (int c = 0; c < COLUMNS; c++) dots[r][c] = __builtin_convertvector(total_of(sums[r][c]), Vec);
  }

#ifdef BYTE_DOT
  static INLINE Ints prepare(Ints bytes, int) { return MIDDLE ? bytes : bytes ^ int32_t(0x80808080); }
  static INLINE Ints add(Ints sums, Ints weights, Ints values) { return dot_bytes(sums, weights, values); }
  static INLINE Ints total_of(Ints sums) { return sums; }
#else
  // A group of int4 is summed in a lane's two 16-bit halves, which it cannot overflow.
  using Halves = uint16_t __attribute__((vector_size(sizeof(Vec))));
  static INLINE Ints prepare(Ints bytes, int part) {
    return WIDE ? (Ints)(part ? (Halves)bytes >> 8 : (Halves)bytes & 0xFF) : bytes;
  }
  static INLINE Ints add(Ints sums, Ints weights, Ints values) {
    return WIDE ? sums + pair_shorts(weights, values) : (Ints)((Halves)sums + (Halves)pair_bytes(weights, values));
  }
  static INLINE Ints total_of(Ints sums) { return WIDE ? sums : pair_shorts(sums, Ints{} + 0x00010001); }
#endif
};

// For float32 throughout: the weights are widened, and the inputs stay as they are.
template <int BITS>
struct Exact {
  static constexpr int TILE_ROWS = 4;

  struct Staged {
    float values[GROUP], scale, total;
  };

  static INLINE void stage(const Vec* inputs, Staged& to) {
    Vec totals{};
    for (int at = 0; at < GROUP / LANES; at++) totals += inputs[at], store(to.values + at * LANES, inputs[at]);
    to.scale = 1, to.total = sum_of(totals);
  }

  template <int ROWS, int COLUMNS, class Prefetch>
  static INLINE void dot(Vec (&dots)[ROWS][COLUMNS], const Staged* inputs, const char* group, int64_t stride,
                         Prefetch prefetch) {
    UNROLLED for (int r = 0; r < ROWS; r++)
      UNROLLED for (int c = 0; c < COLUMNS; c++) dots[r][c] = Vec{};
    for (int quad = 0; quad < QUADS; quad++) {
      prefetch(quad);
      UNROLLED for (int k = 0; k < 4; k++)
        UNROLLED for (int c = 0; c < COLUMNS; c++) {
          const Ints weights = (quad_of<BITS>(group + c / 2 * stride, quad, c % 2) >> 8 * k & 0xFF) - (1 << (BITS - 1));
          UNROLLED for (int r = 0; r < ROWS; r++)
            dots[r][c] = multiply_add(broadcast(inputs[r].values[4 * quad + k]), __builtin_convertvector(weights, Vec), dots[r][c]);
        }
    }
  }
};

INLINE Vec scales_at(const Matrix& matrix, int64_t at) {
  if (matrix.scale_dtype == FLOAT16) return load(static_cast<const Half*>(matrix.scales) + at);
  return load(static_cast<const float*>(matrix.scales) + at);
}

template <int BITS, class Method>
struct IntegerTile {
  using Staged = typename Method::Staged;
  static constexpr int TILE_ROWS = Method::TILE_ROWS;
  static constexpr int GROUP_BYTES = GROUP * PANEL * BITS / 8, LINES_A_GROUP = GROUP_BYTES / LINE;

  const Matrix matrix;
  const int64_t row_bytes, panel_bytes;

  explicit IntegerTile(const Matrix& matrix)
      : matrix(matrix), row_bytes(matrix.groups * sizeof(Staged)), panel_bytes(matrix.groups * GROUP_BYTES) {}

  // As [group][row].
  void stage(const float* const* inputs, int rows, char* staged, int64_t part, int64_t parts) const {
    const int64_t first = matrix.groups * part / parts, end = matrix.groups * (part + 1) / parts;
    Staged* to = reinterpret_cast<Staged*>(staged) + first * rows;
    for (int64_t start = first * GROUP; start < end * GROUP; start += GROUP)
      for (int r = 0; r < rows; r++) {
        Vec group[GROUP / LANES];
        UNROLLED for (int at = 0; at < GROUP / LANES; at++) group[at] = gather(inputs[r], start + at * LANES);
        Method::stage(group, *to++);
      }
  }

  INLINE Vec gather(const float* input, int64_t first) const {
    if (!matrix.order) return load_some(input + first, matrix.in_features - first);
    float lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = matrix.order[first + lane] < 0 ? 0 : input[matrix.order[first + lane]];
    return load(lanes);
  }

  template <int ROWS, int COLUMNS>
  INLINE void multiply(Vec (&sums)[ROWS][COLUMNS], const char* staged, int64_t panel, int64_t apart, const char* ahead,
                       int64_t pace) const {
    const int64_t stride = apart * panel_bytes, scale_stride = apart * matrix.groups * PANEL;
    const Staged* inputs = reinterpret_cast<const Staged*>(staged);
    const char* group = static_cast<const char*>(matrix.weights) + panel * panel_bytes;
    int64_t scale = panel * matrix.groups * PANEL;
    for (const char* end = group + panel_bytes; group < end; group += GROUP_BYTES, inputs += ROWS, scale += PANEL) {
      Vec dots[ROWS][COLUMNS];
      Method::dot(dots, inputs, group, stride, [&](int quad) __attribute__((always_inline)) {
        UNROLLED for (int line = quad * LINES_A_GROUP / QUADS; line < (quad + 1) * LINES_A_GROUP / QUADS; line++) {
          UNROLLED for (int p = 0; p < COLUMNS / 2; p++) __builtin_prefetch(ahead + p * stride, 0, 2);
          ahead += pace;
        }
      });
      UNROLLED for (int c = 0; c < COLUMNS; c++) {
        const int64_t at = scale + c / 2 * scale_stride + c % 2 * LANES;
        if (c % 2 == 0) __builtin_prefetch(static_cast<const char*>(matrix.scales) + at * (matrix.scale_dtype == FLOAT16 ? 2 : 4) + 1024, 0, 2);
        const Vec scales = scales_at(matrix, at);
        UNROLLED for (int r = 0; r < ROWS; r++) sums[r][c] = multiply_add(dots[r][c], scales * inputs[r].scale, sums[r][c]);
        if (!matrix.zeros) continue;
        const Vec offsets = (float(1 << (BITS - 1)) - load(matrix.zeros + at)) * scales;
        UNROLLED for (int r = 0; r < ROWS; r++) sums[r][c] = multiply_add(offsets, broadcast(inputs[r].total), sums[r][c]);
      }
    }
  }
};

template <int BITS>
void multiply(const Linear& call, Team& team) {
  if (call.allow_low_precision) Matmul<IntegerTile<BITS, Rounding<BITS>>>(call).run(team);
  else Matmul<IntegerTile<BITS, Exact<BITS>>>(call).run(team);
}

template <int BITS>
void add_products(const MultiplyAdds& call, Team& team) {
  auto add = [](Ints sums, Ints x) { return settled(Rounding<BITS>::add(sums, x, x)); };
  only_multiply<Ints>(call, team, Rounding<BITS>::WIDE ? 2 : 4, add);
}

}  // namespace

void add_integer_products(const MultiplyAdds& call, Team& team) {
  call.dtype == INT8 ? add_products<8>(call, team) : add_products<4>(call, team);
}

void multiply_integers(const Linear& call, Team& team) {
  call.matrix.dtype == INT8 ? multiply<8>(call, team) : multiply<4>(call, team);
}

void look_up_integers(const Lookup& call, Team& team) {
  const Matrix& matrix = call.matrix;
  const int bits = matrix.dtype == INT8 ? 8 : 4;
  team.for_each(call.rows, [&](int64_t row) {
    const int64_t panel = call.ids[row] / PANEL, column = call.ids[row] % PANEL, lane = column % LANES;
    for (int64_t index = 0; index < matrix.groups; index++) {
      const int64_t group = panel * matrix.groups + index, at = group * PANEL + column - lane;
      const float scale = scales_at(matrix, at)[lane], zero = matrix.zeros ? load(matrix.zeros + at)[lane] : 1 << (bits - 1);
      const uint8_t* bytes = static_cast<const uint8_t*>(matrix.weights) + group * GROUP * PANEL * bits / 8 + column * 4;
      for (int k = 0; k < GROUP; k++) {
        const int64_t input = matrix.order ? matrix.order[index * GROUP + k] : index * GROUP + k;
        const int value = bytes[k / 4 % bits * PANEL * 4 + k % 4] >> (k / 4 / bits * 4) & ((1 << bits) - 1);
        if (input >= 0 && input < matrix.in_features) call.output[row * matrix.in_features + input] = (value - zero) * scale;
      }
    }
  });
}
