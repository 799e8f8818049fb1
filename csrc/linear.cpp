// Matmuls with floating-point weights.
#include "matmul.h"

namespace {

// A format says how weights are stored, how inputs are staged, and how they meet over inputs k and k + 1.
template <class Stored>
struct Widened {
  using Weight = Stored;
  using Input = float;

  // bfloat16 pairs two inputs in each lane, where a shift or a mask widens one of them.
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
      const Vec values = (Vec)spread(input + r * CHUNK);
      UNROLLED for (int c = 0; c < COLUMNS; c++) sums[r][c] = dot_pairs(values, weights[c], sums[r][c]);
    }
  }
};
#endif

template <class Format>
struct FloatTile {
  using Weight = typename Format::Weight;
  using Input = typename Format::Input;
  static constexpr int TILE_ROWS = ACCUMULATORS / 2;
  static constexpr int LINES_A_CHUNK = CHUNK * PANEL * sizeof(Weight) / LINE;

  const Weight* const weights;
  const int64_t in_features, padded, row_bytes, panel_bytes;

  explicit FloatTile(const Matrix& matrix)
      : weights(static_cast<const Weight*>(matrix.weights)), in_features(matrix.in_features), padded(ceil_div(in_features, CHUNK) * CHUNK),
        row_bytes(padded * sizeof(Input)), panel_bytes(padded * PANEL * sizeof(Weight)) {}

  // As [chunk][row][CHUNK].
  void stage(const float* const* inputs, int rows, char* staged, int64_t part, int64_t parts) const {
    const int64_t first = padded / CHUNK * part / parts * CHUNK, end = padded / CHUNK * (part + 1) / parts * CHUNK;
    Input* to = reinterpret_cast<Input*>(staged) + first * rows;
    for (int64_t start = first; start < end; start += CHUNK)
      for (int r = 0; r < rows; r++)
        for (int64_t k = start; k < start + CHUNK; k += LANES, to += LANES) store(to, load_some(inputs[r] + k, in_features - k));
  }

  template <int ROWS, int COLUMNS>
  INLINE void multiply(Vec (&sums)[ROWS][COLUMNS], const char* staged, int64_t panel, int64_t apart, const char* ahead,
                       int64_t pace) const {
    const int64_t stride = apart * padded * PANEL;
    const Input* input = reinterpret_cast<const Input*>(staged);
    const Weight* chunk = weights + panel * padded * PANEL;
    for (const Weight* end = chunk + padded * PANEL; chunk < end; chunk += CHUNK * PANEL, input += ROWS * CHUNK) {
      UNROLLED for (int k = 0; k < CHUNK; k += 2) {
        UNROLLED for (int line = k * LINES_A_CHUNK / CHUNK; line < (k + 2) * LINES_A_CHUNK / CHUNK; line++) {
          UNROLLED for (int p = 0; p < COLUMNS / 2; p++) __builtin_prefetch(ahead + p * stride * sizeof(Weight), 0, 2);
          ahead += pace;
        }
        Format::accumulate(sums, input + k, chunk + k * PANEL, stride);
      }
    }
  }
};

}  // namespace

void run(const Linear& call, Team& team) {
  const Dtype dtype = call.matrix.dtype;
  if (dtype >= INT8) return multiply_integers(call, team);
#ifdef SPANWISE_BF16_DOT
  if (call.allow_low_precision && dtype == BFLOAT16) return Matmul<FloatTile<Rounded>>(call).run(team);
#endif
  with_dtype(dtype, [&](auto stored) { Matmul<FloatTile<Widened<decltype(stored)>>>(call).run(team); });
}

void run(const Lookup& call, Team& team) {
  if (call.matrix.dtype >= INT8) return look_up_integers(call, team);
  with_dtype(call.matrix.dtype, [&](auto stored) {
    using Weight = decltype(stored);
    constexpr int PAIR = std::is_same_v<Weight, BFloat> ? 2 : 1;
    const int64_t in_features = call.matrix.in_features, stride = ceil_div(in_features, CHUNK) * CHUNK * PANEL;
    team.for_each(call.rows, [&](int64_t row) {
      const int64_t id = call.ids[row];
      const Weight* column = static_cast<const Weight*>(call.matrix.weights) + id / PANEL * stride + id % PANEL * PAIR;
      for (int64_t start = 0; start < in_features; start += LANES) {
        Weight gathered[LANES];
        for (int k = 0; k < LANES; k++) gathered[k] = column[(start + k) / PAIR * PAIR * PANEL + k % PAIR];
        store_some(call.output + row * in_features + start, load(gathered), in_features - start);
      }
    });
  });
}

void run(const MultiplyAdds& call, Team& team) {
  if (call.dtype >= INT8) return add_integer_products(call, team);
#ifdef SPANWISE_BF16_DOT
  if (call.dtype == BFLOAT16) return only_multiply<Vec>(call, team, 2, [](Vec sum, Vec x) { return dot_pairs(x, x, sum); });
#endif
  only_multiply<Vec>(call, team, 1, [](Vec sum, Vec x) { return multiply_add(x, x, sum); });
}
