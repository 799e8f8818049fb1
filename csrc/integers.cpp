// Matmuls with integer weights. Each group of a row's inputs is rounded to bytes under a
// scale of its own, and meets a group of weights in exact integer arithmetic, so every instruction set
// gets the same sums by its own means.
#include "codes.h"
#include "integer_inputs.h"
#include "matmul.h"
#ifdef SPANWISE_AMX
#include "amx/integers.h"
#endif

namespace {

constexpr int STAGED_TOGETHER = 32;  // groups of inputs

// A method says how a group of inputs is staged, and how a subgroup meets the weights, less their middle value.
template <class Codes>
struct Rounding {
  static constexpr int TILE_ROWS = std::min(ACCUMULATORS / 2, 8);
#ifdef BYTE_DOT
  static constexpr bool WIDE = false;
  static constexpr int MIDDLE = Codes::MIDDLE == 128 && SIGNED_DOT ? 0 : Codes::MIDDLE;
#else
  static constexpr bool WIDE = Codes::MIDDLE == 128;  // pairs of full bytes would saturate, so they meet as 16-bit values
  static constexpr int MIDDLE = Codes::MIDDLE;
#endif

  struct Staged {
    std::conditional_t<WIDE, int16_t, int8_t> values[GROUP];  // if wide, a quad lies as 0, 2, 1, 3
    int32_t starts[Codes::SUBGROUPS];                         // they take the weights' middle value out of the sums
    float scale, totals[Codes::SUBGROUPS];
  };

  // Each step is a long chain of dependent instructions, so all the groups take one before any takes the next.
  static INLINE void stage(const InputGroup* groups, int count, Staged* to) {
    float peaks[STAGED_TOGETHER];
    Ints rounded[STAGED_TOGETHER][VECTORS];
    for (int g = 0; g < count; g++) peaks[g] = group_peak(groups[g].values);
    for (int g = 0; g < count; g++) to[g].scale = round_group(groups[g].values, peaks[g], rounded[g]);
    for (int g = 0; g < count; g++) {
      UNROLLED for (int at = 0; at < Codes::SUBGROUPS; at++)
        to[g].totals[at] = start_sums(subgroup_sum<Codes>(rounded[g], at), to[g].starts[at]) * to[g].scale;
      UNROLLED for (int at = 0; at < VECTORS; at++) store_narrow(to[g].values + at * LANES, rounded[g][at]);
    }
  }

  template <int ROWS, int COLUMNS, class Quad, class Prefetch>
  static INLINE void dot(Vec (&dots)[ROWS][COLUMNS], const Staged* inputs, int subgroup, Quad quad_of, Prefetch prefetch) {
    constexpr int EACH = QUADS / Codes::SUBGROUPS;
    Ints sums[ROWS][COLUMNS];
    UNROLLED for (int r = 0; r < ROWS; r++)
      UNROLLED for (int c = 0; c < COLUMNS; c++) sums[r][c] = spread(&inputs[r].starts[subgroup]);
    UNROLLED for (int quad = subgroup * EACH; quad < (subgroup + 1) * EACH; quad++) {
      prefetch(quad);
      UNROLLED for (int part = 0; part < 1 + WIDE; part++) {
        Ints weights[COLUMNS];
        UNROLLED for (int c = 0; c < COLUMNS; c++) weights[c] = prepare(quad_of(quad, c), part);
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

  static INLINE int32_t start_whole(Ints values, int32_t& start) {
    const int32_t total = sum_of(values);
    start = -MIDDLE * total;
    return total;
  }

#ifdef BYTE_DOT
  static INLINE int32_t start_sums(Ints values, int32_t& start) { return start_whole(values, start); }
  static INLINE Ints prepare(Ints bytes, int) { return MIDDLE ? bytes : bytes ^ int32_t(0x80808080); }
  static INLINE Ints add(Ints sums, Ints weights, Ints values) { return dot_bytes(sums, weights, values); }
  static INLINE Ints total_of(Ints sums) { return sums; }
#else
  // Narrower weights are summed in a lane's two 16-bit halves. A half may wrap on the way, but once the middle value
  // is out of it, it fits.
  using Halves = uint16_t __attribute__((vector_size(sizeof(Vec))));
  static_assert(WIDE || MIDDLE * 127 * GROUP / Codes::SUBGROUPS / 2 < 1 << 15);
  static INLINE int32_t start_sums(Ints values, int32_t& start) {
    if (WIDE) return start_whole(values, start);
    const int32_t both = sum_of((lane_numbers() & 2) != 0 ? (Bits)values << 16 : (Bits)values);
    const int32_t low = int16_t(both), high = (both - low) >> 16;
    start = uint16_t(-MIDDLE * low) | uint32_t(-MIDDLE * high) << 16;
    return low + high;
  }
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
template <class Codes>
struct Exact {
  static constexpr int TILE_ROWS = 4;

  struct Staged {
    float values[GROUP], scale, totals[Codes::SUBGROUPS];
  };

  static INLINE void stage(const InputGroup* groups, int count, Staged* to) {
    for (int g = 0; g < count; g++) {
      for (int at = 0; at < VECTORS; at++) store(to[g].values + at * LANES, groups[g].values[at]);
      for (int at = 0; at < Codes::SUBGROUPS; at++) to[g].totals[at] = sum_of(subgroup_sum<Codes>(groups[g].values, at));
      to[g].scale = 1;
    }
  }

  template <int ROWS, int COLUMNS, class Quad, class Prefetch>
  static INLINE void dot(Vec (&dots)[ROWS][COLUMNS], const Staged* inputs, int subgroup, Quad quad_of, Prefetch prefetch) {
    constexpr int EACH = QUADS / Codes::SUBGROUPS;
    Ints quads[EACH][COLUMNS];
    UNROLLED for (int at = 0; at < EACH; at++) {
      prefetch(subgroup * EACH + at);
      UNROLLED for (int c = 0; c < COLUMNS; c++) quads[at][c] = quad_of(subgroup * EACH + at, c);
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
      UNROLLED for (int c = 0; c < COLUMNS; c++) dots[r][c] = Vec{};
    for (int k = 0; k < 4 * EACH; k++)
      UNROLLED for (int c = 0; c < COLUMNS; c++) {
        const Vec weights = __builtin_convertvector((quads[k / 4][c] >> k % 4 * 8 & 0xFF) - Codes::MIDDLE, Vec);
        UNROLLED for (int r = 0; r < ROWS; r++)
          dots[r][c] = multiply_add(broadcast(inputs[r].values[subgroup * 4 * EACH + k]), weights, dots[r][c]);
      }
  }
};

template <class Codes, class Method>
struct IntegerTile : TileInRegisters<Method::TILE_ROWS> {
  using Staged = typename Method::Staged;
  static constexpr int LINES_A_GROUP = Codes::GROUP_BYTES / LINE;

  const Matrix matrix;
  const int64_t row_bytes, panel_bytes, expanded_bytes = 0;

  explicit IntegerTile(const Matrix& matrix)
      : matrix(matrix), row_bytes(matrix.groups * sizeof(Staged)), panel_bytes(matrix.groups * Codes::GROUP_BYTES) {}

  // As [group][row].
  void stage(const float* const* inputs, int rows, char* staged, int64_t part, int64_t parts) const {
    const int64_t first = matrix.groups * part / parts, end = matrix.groups * (part + 1) / parts;
    Staged* to = reinterpret_cast<Staged*>(staged) + first * rows;
    InputGroup groups[STAGED_TOGETHER];
    for (int64_t group = first; group < end;) {
      int count = 0;
      for (; group < end && count + rows <= STAGED_TOGETHER; group++)
        for (int r = 0; r < rows; r++) groups[count++] = InputGroup(matrix, inputs[r], group);
      Method::stage(groups, count, to);
      to += count;
    }
  }

  template <int ROWS, int COLUMNS>
  INLINE void multiply(Vec (&sums)[ROWS][COLUMNS], const char* staged, Pass pass) const {
    const int64_t stride = pass.apart * panel_bytes;
    const Staged* inputs = reinterpret_cast<const Staged*>(staged);
    const char* codes = static_cast<const char*>(matrix.weights) + pass.panel * panel_bytes;
    ScaleReader<Codes> scales(matrix, pass.panel, pass.apart);
    auto quad_of = [&](int quad, int c) __attribute__((always_inline)) { return Codes::values(matrix, codes + c / 2 * stride, quad, c % 2); };
    auto prefetch = [&](int quad) __attribute__((always_inline)) {
      UNROLLED for (int line = quad * LINES_A_GROUP / QUADS; line < (quad + 1) * LINES_A_GROUP / QUADS; line++) {
        prefetch_weights<COLUMNS / 2>(pass.ahead, stride);
        pass.ahead += pass.pace;
      }
    };
    for (const char* end = codes + panel_bytes; codes < end; codes += Codes::GROUP_BYTES, inputs += ROWS)
      UNROLLED for (int subgroup = 0; subgroup < Codes::SUBGROUPS; subgroup++, scales.advance()) {
        Vec dots[ROWS][COLUMNS];
        Method::dot(dots, inputs, subgroup, quad_of, prefetch);
        UNROLLED for (int c = 0; c < COLUMNS; c++) {
          if (c % 2 == 0) scales.prefetch(c / 2);
          const Vec scale = scales.scale(c);
          UNROLLED for (int r = 0; r < ROWS; r++) sums[r][c] = multiply_add(dots[r][c], scale * inputs[r].scale, sums[r][c]);
          if (matrix.offset == SYMMETRIC) continue;
          const Vec middle = scales.weight(c, scale, Codes::MIDDLE);
          UNROLLED for (int r = 0; r < ROWS; r++) sums[r][c] = multiply_add(middle, broadcast(inputs[r].totals[subgroup]), sums[r][c]);
        }
      }
  }
};

template <class Codes>
void add_products(const MultiplyAdds& call, Team& team) {
  auto add = [](Ints sums, Ints x) { return settled(Rounding<Codes>::add(sums, x, x)); };
  only_multiply<Ints>(call, team, Rounding<Codes>::WIDE ? 2 : 4, add);
}

template <class Codes>
void look_up_row(const Matrix& matrix, int64_t id, float* output) {
  const int64_t panel = id / PANEL, half = id % PANEL / LANES, lane = id % LANES;
  const char* codes = static_cast<const char*>(matrix.weights) + panel * matrix.groups * Codes::GROUP_BYTES;
  ScaleReader<Codes> scales(matrix, panel, 0);
  for (int64_t start = 0; start < matrix.groups * GROUP; start += GROUP, codes += Codes::GROUP_BYTES) {
    uint8_t values[GROUP];
    UNROLLED for (int quad = 0; quad < QUADS; quad++) {
      const int32_t word = Codes::values(matrix, codes, quad, half)[lane];
      std::memcpy(values + 4 * quad, &word, sizeof word);
    }
    for (int first = 0; first < GROUP; first += GROUP / Codes::SUBGROUPS, scales.advance()) {
      const auto line = scales.line(half, lane);
      for (int k = first; k < first + GROUP / Codes::SUBGROUPS; k++) {
        const int64_t input = matrix.order ? matrix.order[start + k] : start + k;
        if (input >= 0 && input < matrix.in_features) output[input] = (values[k] - line.zero) * line.scale + line.minimum;
      }
    }
  }
}

}  // namespace

void add_integer_products(const MultiplyAdds& call, Team& team) {
#ifdef SPANWISE_AMX
  return amx::only_multiply<true>(call, team);
#endif
  call.dtype == INT8 ? add_products<Codes<8>>(call, team) : add_products<Codes<4>>(call, team);
}

void multiply_integers(const Rows& rows, Team& team) {
  const Linear& call = rows.call;
  with_codes(call.matrix.dtype, [&](auto codes) {
    using Own = decltype(codes);
    if (!call.allow_low_precision) return Matmul<IntegerTile<Own, Exact<Own>>>(rows).run(team);
#ifdef SPANWISE_AMX
    if (rows.count >= amx::IntegerTile<Own>::MIN_ROWS) return Matmul<amx::IntegerTile<Own>>(rows).run(team);
#endif
    Matmul<IntegerTile<Own, Rounding<Own>>>(rows).run(team);
  });
}

void look_up_integers(const Lookup& call, Team& team) {
  with_codes(call.matrix.dtype, [&](auto codes) {
    team.for_each(call.rows, [&](int64_t row) {
      look_up_row<decltype(codes)>(call.matrix, call.ids[row], call.output + row * call.matrix.in_features);
    });
  });
}
