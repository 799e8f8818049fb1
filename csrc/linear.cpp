// Matmuls with floating-point weights.
#include "bfloat12.h"
#include "fp8.h"
#include "matmul.h"
#ifdef SPANWISE_AMX
#include "amx/linear.h"
#endif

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

#if defined(SPANWISE_BF16_DOT) && !defined(SPANWISE_AMX)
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
struct FloatTile : TileInRegisters<ACCUMULATORS / 2> {
  using Weight = typename Format::Weight;
  using Input = typename Format::Input;

  const Weight* const weights;
  const int64_t in_features, padded, row_bytes;
  int64_t panel_bytes, expanded_bytes = 0;

  explicit FloatTile(const Matrix& matrix)
      : weights(static_cast<const Weight*>(matrix.weights)), in_features(matrix.in_features), padded(padded_features(matrix)),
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
  INLINE void multiply(Vec (&sums)[ROWS][COLUMNS], const char* staged, Pass pass) const {
    const Input* input = reinterpret_cast<const Input*>(staged);
    const Weight* chunk = weights + pass.panel * padded * PANEL;
    for (const Weight* end = chunk + padded * PANEL; chunk < end; chunk += CHUNK * PANEL, input += ROWS * CHUNK)
      add_chunk<CHUNK * PANEL * sizeof(Weight) / LINE>(sums, input, chunk, pass.apart * padded * PANEL, pass);
  }

  // A chunk takes LINES lines of the matrix's memory.
  template <int LINES, int ROWS, int COLUMNS>
  INLINE void add_chunk(Vec (&sums)[ROWS][COLUMNS], const Input* input, const Weight* chunk, int64_t stride, Pass& pass) const {
    const int64_t apart = pass.apart * panel_bytes;
    UNROLLED for (int k = 0; k < CHUNK; k += 2) {
      UNROLLED for (int line = k * LINES / CHUNK; line < (k + 2) * LINES / CHUNK; line++) {
        prefetch_weights<COLUMNS / 2>(pass.ahead, apart);
        pass.ahead += pass.pace;
      }
      Format::accumulate(sums, input + k, chunk + k * PANEL, stride);
    }
  }
};

// Expands each chunk to bfloat16 just before its use, so the arithmetic is that of 16-bit weights.
template <class Format>
struct Bfloat12Tile : FloatTile<Format> {
  using Input = typename Format::Input;

  const Matrix matrix;

  explicit Bfloat12Tile(const Matrix& matrix) : FloatTile<Format>(matrix), matrix(matrix) {
    this->expanded_bytes = this->panel_bytes;
    this->panel_bytes = bfloat12::panel_bytes(matrix);
  }

  template <int ROWS, int COLUMNS>
  INLINE void multiply(Vec (&sums)[ROWS][COLUMNS], const char* staged, Pass pass) const {
    constexpr int PANELS = COLUMNS / 2;
    alignas(LINE) BFloat own[PANELS * CHUNK * PANEL];
    bfloat12::Reader readers[PANELS];
    UNROLLED for (int p = 0; p < PANELS; p++) readers[p] = bfloat12::Reader(matrix, pass.panel + p * pass.apart);
    // GCC drops a call that only prefetches, unless it is inlined at once.
    auto prefetch = [](const char* line) __attribute__((always_inline)) { prefetch_stream(line + STREAM_LEAD); };
    const bool is_shared = PANELS == 1 && pass.expanded;
    BFloat* chunk = is_shared ? reinterpret_cast<BFloat*>(pass.expanded) : own;
    const Input* input = reinterpret_cast<const Input*>(staged);
    for (const Input* end = input + ROWS * this->padded; input < end; input += ROWS * CHUNK) {
      if (PANELS == 2 || pass.is_first) UNROLLED for (int p = 0; p < PANELS; p++) readers[p].expand(chunk + p * CHUNK * PANEL, prefetch);
      constexpr int LINES = PANELS == 2 ? 0 : bfloat12::CHUNK_BYTES / LINE;  // two streams need nothing else fetched
      this->template add_chunk<LINES>(sums, input, chunk, CHUNK * PANEL, pass);
      chunk += is_shared ? CHUNK * PANEL : 0;
    }
  }
};

// Two streams are widened as they are read. One panel is widened a group at a time, by the first tile that meets it.
template <class Format>
struct Fp8Tile : FloatTile<Format> {
  using Input = typename Format::Input;

  const Matrix matrix;

  explicit Fp8Tile(const Matrix& matrix) : FloatTile<Format>(matrix), matrix(matrix) {
    this->expanded_bytes = this->panel_bytes;
    this->panel_bytes = this->padded * PANEL;
  }

  template <int ROWS, int COLUMNS>
  INLINE void multiply(Vec (&sums)[ROWS][COLUMNS], const char* staged, Pass pass) const {
    constexpr int PANELS = COLUMNS / 2;
    alignas(LINE) BFloat own[(PANELS == 2 ? 4 : fp8::MAX_GROUP_FEATURES) * PANEL];
    const int64_t apart = pass.apart * this->panel_bytes, scales_apart = pass.apart * matrix.groups * PANEL;
    const uint8_t* bytes = fp8::weights_of(matrix, pass.panel);
    const float* scales = fp8::scales_of(matrix, pass.panel);
    const Input* input = reinterpret_cast<const Input*>(staged);
    for (int64_t first = 0; first < this->padded; first += matrix.group_features, scales += PANEL) {
      const int64_t count = std::min(matrix.group_features, this->padded - first);
      BFloat* pair = PANELS == 1 && pass.expanded ? reinterpret_cast<BFloat*>(pass.expanded) + first * PANEL : own;
      if (PANELS == 1 && pass.is_first) fp8::widen(bytes + first * PANEL, pair, count);
      Vec partial[ROWS][COLUMNS];
      UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int c = 0; c < COLUMNS; c++) partial[r][c] = Vec{};
      for (uint64_t k = first; k < uint64_t(first + count); k += 2, pair += PANELS == 1 ? 2 * PANEL : 0) {
        prefetch_weights<PANELS>(pass.ahead + k * PANEL * pass.pace / LINE, apart);
        if (PANELS == 2) UNROLLED for (int p = 0; p < 2; p++) fp8::widen_pair(bytes + p * apart + k * PANEL, pair + p * 2 * PANEL);
        Format::accumulate(partial, input + k / CHUNK * ROWS * CHUNK + k % CHUNK, pair, 2 * PANEL);
      }
      UNROLLED for (int c = 0; c < COLUMNS; c++) {
        if (c % 2 == 0) fp8::prefetch_scales(scales + c / 2 * scales_apart);
        const Vec scale = load(scales + c / 2 * scales_apart + c % 2 * LANES);
        UNROLLED for (int r = 0; r < ROWS; r++) sums[r][c] = multiply_add(partial[r][c], scale, sums[r][c]);
      }
    }
  }
};

template <class Format>
void multiply_bfloats(const Rows& rows, Team& team) {
  if (rows.call.matrix.dtype == BFLOAT12) Matmul<Bfloat12Tile<Format>>(rows).run(team);
  else if (rows.call.matrix.dtype == FP8) Matmul<Fp8Tile<Format>>(rows).run(team);
  else Matmul<FloatTile<Format>>(rows).run(team);
}

// Widens one column of a chunk.
template <class Weight>
void copy_column(const Weight* chunk, int column, float* to, int64_t count) {
  constexpr int PAIR = std::is_same_v<Weight, BFloat> ? 2 : 1;
  Weight gathered[CHUNK];
  for (int k = 0; k < CHUNK; k++) gathered[k] = chunk[(k / PAIR * PANEL + column) * PAIR + k % PAIR];
  for (int k = 0; k < CHUNK; k += LANES) store_some(to + k, load(gathered + k), count - k);
}

void look_up_fp8(const Matrix& matrix, int64_t panel, int column, float* output) {
  alignas(LINE) BFloat chunk[CHUNK * PANEL];
  for (int64_t at = 0; at < matrix.in_features; at += CHUNK) {
    fp8::widen(fp8::weights_of(matrix, panel) + at * PANEL, chunk, CHUNK);
    copy_column(chunk, column, output + at, matrix.in_features - at);
    const float scale = fp8::scales_of(matrix, panel)[at / matrix.group_features * PANEL + column];
    for (int64_t k = at; k < std::min(at + CHUNK, matrix.in_features); k++) output[k] *= scale;
  }
}

}  // namespace

void multiply(const Rows& rows, Team& team) {
  const Dtype dtype = rows.call.matrix.dtype;
  if (!rows.count || !rows.panels) return;
  if (dtype >= INT8) return multiply_integers(rows, team);
  if (dtype == FLOAT32) return Matmul<FloatTile<Widened<float>>>(rows).run(team);
  if (dtype == FLOAT16) return Matmul<FloatTile<Widened<Half>>>(rows).run(team);
#if defined(SPANWISE_AMX)
  if (rows.call.allow_low_precision && dtype == FP8) return Matmul<amx::Fp8Tile>(rows).run(team);
  if (rows.call.allow_low_precision && dtype == BFLOAT12) return amx::BfloatMatmul<true>(rows).run(team);
  if (rows.call.allow_low_precision) return amx::BfloatMatmul<false>(rows).run(team);
#elif defined(SPANWISE_BF16_DOT)
  if (rows.call.allow_low_precision) return multiply_bfloats<Rounded>(rows, team);
#endif
  multiply_bfloats<Widened<BFloat>>(rows, team);
}

void run(const Linear& call, Team& team) { multiply(Rows(call), team); }

void run(const Lookup& call, Team& team) {
  const Matrix& matrix = call.matrix;
  if (matrix.dtype >= INT8) return look_up_integers(call, team);
  const int64_t in_features = matrix.in_features, padded = padded_features(matrix);
  team.for_each(call.rows, [&](int64_t row) {
    const int64_t panel = call.ids[row] / PANEL, column = call.ids[row] % PANEL;
    float* output = call.output + row * in_features;
    if (matrix.dtype == FP8) return look_up_fp8(matrix, panel, column, output);
    if (matrix.dtype == BFLOAT12) {
      bfloat12::Reader reader(matrix, panel);
      alignas(LINE) BFloat chunk[CHUNK * PANEL];
      for (int64_t at = 0; at < padded; at += CHUNK) reader.expand(chunk), copy_column(chunk, column, output + at, in_features - at);
      return;
    }
    with_dtype(matrix.dtype, [&](auto stored) {
      const auto* weights = static_cast<const decltype(stored)*>(matrix.weights) + panel * padded * PANEL;
      for (int64_t at = 0; at < padded; at += CHUNK) copy_column(weights + at * PANEL, column, output + at, in_features - at);
    });
  });
}

void run(const MultiplyAdds& call, Team& team) {
  if (call.dtype >= INT8) return add_integer_products(call, team);
#if defined(SPANWISE_AMX)
  if (call.dtype == BFLOAT16) return amx::only_multiply<false>(call, team);
#elif defined(SPANWISE_BF16_DOT)
  if (call.dtype == BFLOAT16) return only_multiply<Vec>(call, team, 2, [](Vec sum, Vec x) { return dot_pairs(x, x, sum); });
#endif
  only_multiply<Vec>(call, team, 1, [](Vec sum, Vec x) { return multiply_add(x, x, sum); });
}
