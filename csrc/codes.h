// How integer weights lie in a panel: a code of a few bits for each, and a scale for each group, or each half of one.
//
// `weights` is [panel][group][word][PANEL], where a word has a byte for each of four adjacent inputs: a quad.
// `scales` is [panel][subgroup][1 or 2][PANEL]: the scale, and then the offset if there is one.
// If those are bytes, they multiply `super_scales`, which is [panel][super group][1 or 2][PANEL].
#pragma once

#include "kernels.h"

constexpr int QUADS = GROUP / 4;

// A field of each byte of a word.
INLINE Bits byte_fields(Bits word, int first_bit, int bits) { return word >> first_bit & ((1u << bits) - 1) * 0x01010101; }

// A group takes BITS words. Their bytes' low bits hold the first BITS quads, and the spare bits above, taken word by
// word, hold the others. A code is the weight's value, or with a TABLE, its place there.
template <int CODE_BITS, int SCALES_A_GROUP = 1, bool HAS_TABLE = false>
struct Codes {
  static constexpr int BITS = CODE_BITS, SUBGROUPS = SCALES_A_GROUP, GROUP_BYTES = GROUP * PANEL * BITS / 8;
  static constexpr bool TABLE = HAS_TABLE;
  static constexpr int MIDDLE = TABLE ? 128 : 1 << (BITS - 1);

  // One quad, for one of a panel's two vectors, as unsigned bytes.
  static INLINE Ints values(const Matrix& matrix, const char* group, int quad, int half) {
    Bits codes{};
    for_each_piece(quad, [&](int word, int in_word, int in_code, int bits) __attribute__((always_inline)) {
      codes |= load_bits(group + (2 * word + half) * sizeof(Bits)) >> (in_word - in_code) & mask(in_code, bits);
    });
    return TABLE ? look_up_bytes(matrix.table, (Ints)codes) : (Ints)codes;
  }

  static INLINE void write(const Matrix& matrix, int64_t panel, int64_t group, int half, const Bits* quads) {
    Bits words[BITS] = {};
    UNROLLED for (int quad = 0; quad < QUADS; quad++)
      for_each_piece(quad, [&](int word, int in_word, int in_code, int bits) __attribute__((always_inline)) {
        words[word] |= (quads[quad] & mask(in_code, bits)) << (in_word - in_code);
      });
    char* to = static_cast<char*>(matrix.weights) + (panel * matrix.groups + group) * GROUP_BYTES;
    UNROLLED for (int word = 0; word < BITS; word++) store_bits(to + (2 * word + half) * sizeof(Bits), words[word]);
  }

 private:
  static constexpr uint32_t mask(int first_bit, int bits) { return (((1u << bits) - 1) << first_bit) * 0x01010101; }

  // Calls piece(word, first bit in the word's bytes, first bit in the code, bits).
  template <class Piece>
  static INLINE void for_each_piece(int quad, Piece piece) {
    if (quad < BITS) return piece(quad, 0, 0, BITS);
    constexpr int SPARE = 8 - BITS;
    const int first = (quad - BITS) * BITS;
    UNROLLED for (int word = 0; word < BITS; word++) {
      const int start = std::max(first, word * SPARE), end = std::min(first + BITS, (word + 1) * SPARE);
      if (start < end) piece(word, BITS + start - word * SPARE, start - first, end - start);
    }
  }
};

template <class Body>
INLINE void with_codes(Dtype dtype, Body body) {
  if (dtype == INT8) body(Codes<8>{});
  else if (dtype == INT6) body(Codes<6, 2>{});
  else if (dtype == INT5) body(Codes<5>{});
  else if (dtype == INT4) body(Codes<4>{});
  else if (dtype == TABLE4) body(Codes<4, 1, true>{});
  else body(Codes<4, 2, true>{});
}

// Where a matrix's scales lie.
template <class Codes>
struct ScaleLayout {
  static constexpr int SUBGROUPS_A_SUPER = SUPER_GROUP * Codes::SUBGROUPS;

  const int64_t element_bytes, fields, subgroup_bytes, panel_bytes, panel_supers;

  explicit ScaleLayout(const Matrix& matrix)
      : element_bytes(matrix.scale_dtype == INT8 ? 1 : matrix.scale_dtype == FLOAT32 ? 4 : 2),
        fields(matrix.offset == SYMMETRIC ? 1 : 2), subgroup_bytes(fields * PANEL * element_bytes),
        panel_bytes(matrix.groups * Codes::SUBGROUPS * subgroup_bytes),
        panel_supers(ceil_div(matrix.groups, SUPER_GROUP) * fields * PANEL) {}

  // Field 0 is the scale and 1 the offset. Each lane holds one in its low bits.
  void write(const Matrix& matrix, int64_t panel, int64_t subgroup, int field, int half, Bits bits) const {
    char* to = static_cast<char*>(matrix.scales) + panel * panel_bytes + subgroup * subgroup_bytes;
    to += (field * PANEL + half * LANES) * element_bytes;
    element_bytes == 1 ? store_low<uint8_t>(to, bits) : store_low<uint16_t>(to, bits);
  }

  Half* supers(const Matrix& matrix, int64_t panel, int64_t super_group, int field, int half) const {
    return matrix.super_scales + panel * panel_supers + (super_group * fields + field) * PANEL + half * LANES;
  }
};

// Goes through the subgroups of a panel, and of the one that lies `apart`. Their four vectors are columns 0 to 3.
template <class Codes>
class ScaleReader {
 public:
  // A weight is (value - zero) * scale + minimum.
  struct Line { float zero, scale, minimum; };

  INLINE ScaleReader(const Matrix& matrix, int64_t panel, int64_t apart) : matrix_(matrix), unit_(matrix.scale_unit) {
    const ScaleLayout<Codes> layout(matrix);
    at_ = static_cast<const char*>(matrix.scales) + panel * layout.panel_bytes;
    step_ = layout.subgroup_bytes, apart_ = apart * layout.panel_bytes;
    super_ = panel * layout.panel_supers, super_step_ = layout.fields * PANEL, supers_apart_ = apart * layout.panel_supers;
  }

  INLINE void advance() { at_ += step_, subgroup_++; }

  INLINE void prefetch(int second) const {
    __builtin_prefetch(at_ + second * apart_ + 1024, 0, INTO_L2);
    if (matrix_.scale_dtype == INT8) __builtin_prefetch(supers(2 * second, 0) + 256, 0, INTO_L2);
  }

  INLINE Vec scale(int column) const { return field(column, 0); }

  // The weights that a value stands for, in a matrix with offsets.
  INLINE Vec weight(int column, Vec scale, float value) const {
    const Vec offset = field(column, 1);
    return matrix_.offset == ZERO_POINT ? (value - offset) * scale : multiply_add(broadcast(value - LOWEST), scale, offset);
  }

  Line line(int column, int lane) const {
    const float own = scale(column)[lane];
    if (matrix_.offset == SYMMETRIC) return {Codes::MIDDLE, own, 0};
    const float offset = field(column, 1)[lane];
    return matrix_.offset == ZERO_POINT ? Line{offset, own, 0} : Line{LOWEST, own, offset};
  }

 private:
  static constexpr int LOWEST = Codes::TABLE ? 128 : 0;  // the value that a minimum stands for

  INLINE Vec field(int column, int field) const {
    const char* from = at_ + column / 2 * apart_;
    const int at = field * PANEL + column % 2 * LANES;
    if (matrix_.scale_dtype == FLOAT16) return load(reinterpret_cast<const Half*>(from) + at);
    if (matrix_.scale_dtype == INT8) {
      const Vec product = __builtin_convertvector(load_narrow(reinterpret_cast<const int8_t*>(from) + at), Vec) * load(supers(column, field));
      return Codes::TABLE ? product * unit_ : product;
    }
    if (Codes::TABLE) return load(reinterpret_cast<const BFloat*>(from) + at);
    return load(reinterpret_cast<const float*>(from) + at);
  }

  INLINE const Half* supers(int column, int field) const {
    const int64_t first = super_ + subgroup_ / ScaleLayout<Codes>::SUBGROUPS_A_SUPER * super_step_;
    return matrix_.super_scales + first + column / 2 * supers_apart_ + field * PANEL + column % 2 * LANES;
  }

  const Matrix& matrix_;
  const float unit_;
  const char* at_;
  int64_t step_, apart_, super_, super_step_, supers_apart_;
  uint64_t subgroup_ = 0;
};
