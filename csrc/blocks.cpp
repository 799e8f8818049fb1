// Moves the codes and scales of ggml's blocks into panels. Nothing is rounded: see kernels/formats/blocks.py.
#include "codes.h"
#include "source.h"

namespace {

// The same block of LANES rows. Fields are found by their offsets in bytes.
struct Block {
  const Bits* words;  // of one of a panel's two vectors
  int64_t start;

  INLINE Bits word(int at) const {
    const Bits* first = words + (start + at) / 4 * 2;
    const int shift = (start + at) % 4 * 8;
    return first[0] >> shift | first[2] << 1 << (31 - shift);
  }
  INLINE Bits half(int at) const { return word(at) & 0xFFFF; }
  INLINE Bits byte(int at) const { return word(at) & 0xFF; }
  INLINE Bits bits(int at, int first_bit, int count) const { return word(at) >> first_bit & ((1u << count) - 1); }

  // A quad of 16 bytes whose low nibbles are a group's first half.
  INLINE Bits nibbles(int at, int quad) const { return byte_fields(word(at + quad % 4 * 4), quad / 4 * 4, 4); }
  // A quad of 32 bytes that each hold a field for several groups.
  INLINE Bits fields(int at, int quad, int first_bit, int count) const { return byte_fields(word(at + 4 * quad), first_bit, count); }
};

// One group of a block. Scales and offsets are stored bits.
struct Group {
  Bits quads[QUADS], scales[2], offsets[2], super_scale, super_offset;

  template <class Quad>
  INLINE void codes(Quad quad_of) { UNROLLED for (int quad = 0; quad < QUADS; quad++) quads[quad] = quad_of(quad); }
};

// Four bits, one to a byte.
INLINE Bits spread_bits(Bits bits) { return (bits & 15) * 0x00204081 & 0x01010101; }

constexpr uint32_t NEGATED = 0x8000;  // K-quants subtract their minimums

// The types with a block for each group.
void read_simple(BlockType type, Block block, Group& to) {
  to.scales[0] = block.half(0), to.offsets[0] = block.half(2);
  const int first = type == Q4_1 || type == Q5_1 ? 4 : 2;
  if (type == Q8_0) return to.codes([&](int quad) { return block.word(2 + 4 * quad) ^ 0x80808080; });
  if (type == Q5_0 || type == Q5_1)
    return to.codes([&](int quad) { return block.nibbles(first + 4, quad) | spread_bits(block.word(first) >> 4 * quad) << 4; });
  if (type != MXFP4) return to.codes([&](int quad) { return block.nibbles(first, quad); });
  const Bits exponent = block.byte(0);
  to.scales[0] = exponent < 2 ? (exponent + 1) << 5 : (exponent - 1) << 7;  // 2 ^ (exponent - 128), as bfloat16
  to.codes([&](int quad) { return block.nibbles(1, quad); });
}

// The types with byte scales under a super scale, for group g of 8.
void read_nested(BlockType type, Block block, int g, Group& to) {
  if (type == Q4_K || type == Q5_K) {
    to.super_scale = block.half(0), to.super_offset = block.half(2) ^ NEGATED;
    to.scales[0] = g < 4 ? block.bits(4 + g, 0, 6) : block.bits(8 + g, 0, 4) | block.bits(g, 6, 2) << 4;
    to.offsets[0] = g < 4 ? block.bits(8 + g, 0, 6) : block.bits(8 + g, 4, 4) | block.bits(4 + g, 6, 2) << 4;
    auto low = [&](int at, int quad) { return block.fields(at + g / 2 * 32, quad, g % 2 * 4, 4); };
    if (type == Q4_K) to.codes([&](int quad) { return low(16, quad); });
    else to.codes([&](int quad) { return low(48, quad) | block.fields(16, quad, g, 1) << 4; });
  } else if (type == Q6_K) {
    to.super_scale = block.half(208);
    for (int at : {0, 1}) to.scales[at] = block.byte(192 + 2 * g + at);
    to.codes([&](int quad) {
      return block.fields(g / 4 * 64 + g % 2 * 32, quad, g % 4 / 2 * 4, 4) | block.fields(128 + g / 4 * 32, quad, g % 4 * 2, 2) << 4;
    });
  } else if (type == Q2_K) {
    to.super_scale = block.half(80), to.super_offset = block.half(82) ^ NEGATED;
    for (int at : {0, 1}) to.scales[at] = block.bits(2 * g + at, 0, 4), to.offsets[at] = block.bits(2 * g + at, 4, 4);
    to.codes([&](int quad) { return block.fields(16 + g / 4 * 32, quad, g % 4 * 2, 2); });
  } else if (type == Q3_K) {
    to.super_scale = block.half(108);
    for (int at : {2 * g, 2 * g + 1})
      to.scales[at % 2] = (block.bits(96 + at % 8, at / 8 * 4, 4) | block.bits(104 + at % 4, at / 4 * 2, 2) << 4) - 32;
    to.codes([&](int quad) { return block.fields(32 + g / 4 * 32, quad, g % 4 * 2, 2) | block.fields(0, quad, g, 1) << 2; });
  } else {  // IQ4_XS
    to.super_scale = block.half(0);
    to.scales[0] = (block.bits(4, 4 * g, 4) | block.bits(2, 2 * g, 2) << 4) - 32;
    to.codes([&](int quad) { return block.nibbles(8 + 16 * g, quad); });
  }
}

// Eight signs are stored as seven, and have an even number set.
INLINE Bits with_parity(Bits seven) {
  Bits parity = seven ^ seven >> 4;
  parity ^= parity >> 2;
  return seven | ((parity ^ parity >> 1) & 1) << 7;
}

// IQ2 and IQ3, which index a grid for eight or four magnitudes at a time. A code is a magnitude's rank, under its sign.
void read_gridded(BlockType type, Block block, int g, const uint32_t* grid, Group& to) {
  const bool is_xxs = type == IQ2_XXS || type == IQ3_XXS;
  const int signs_and_scale = type == IQ2_XXS ? 6 + 8 * g : 66 + 4 * g;
  to.super_scale = block.half(0);
  for (int at : {0, 1}) {
    if (is_xxs) to.scales[at] = block.bits(signs_and_scale, 28, 4);
    else if (type == IQ3_S) to.scales[at] = block.bits(106, 4 * g, 4);
    else to.scales[at] = block.bits((type == IQ2_XS ? 66 : 74) + g, 4 * at, 4);
    to.scales[at] = 2 * to.scales[at] + 1;
  }
  for (int quad = 0; quad < QUADS; quad++) {
    const int eight = quad / 2;
    Bits point, signs;
    if (type == IQ2_XXS) point = 2 * block.byte(2 + 8 * g + eight) + quad % 2;
    else if (type == IQ2_XS) point = 2 * block.bits(2 + 8 * g + 2 * eight, 0, 9) + quad % 2;
    else if (type == IQ2_S) point = 2 * (block.byte(2 + 4 * g + eight) | block.bits(66 + g, 2 * eight, 2) << 8) + quad % 2;
    else if (type == IQ3_XXS) point = block.byte(2 + 8 * g + quad);
    else point = block.byte(2 + 8 * g + quad) | block.bits(66 + g, quad, 1) << 8;
    if (is_xxs) signs = with_parity(block.bits(signs_and_scale, 7 * eight, 7));
    else if (type == IQ2_XS) signs = with_parity(block.bits(2 + 8 * g + 2 * eight, 9, 7));
    else signs = block.byte((type == IQ2_S ? 34 : 74) + 4 * g + eight);
    for (int lane = 0; lane < LANES; lane++) to.quads[quad][lane] = grid[point[lane]];
    to.quads[quad] |= spread_bits(signs >> quad % 2 * 4) << 3;
  }
}

template <class Codes>
void pack_panel(const PackBlocks& call, int64_t panel) {
  const Matrix& matrix = call.matrix;
  const ScaleLayout<Codes> layout(matrix);
  const Bits* words = read_panel(call.source, panel, call.source.row_bytes / 4 + 2);  // a field may be read as two words
  for (int64_t index = 0; index < matrix.groups; index++)
    for (int half = 0; half < 2; half++) {
      const Block block{words + half, index / call.block_groups * call.block_bytes};
      Group group;
      if (call.block_groups == 1) read_simple(call.type, block, group);
      else if (call.grid) read_gridded(call.type, block, index % SUPER_GROUP, call.grid, group);
      else read_nested(call.type, block, index % SUPER_GROUP, group);
      Codes::write(matrix, panel, index, half, group.quads);
      for (int field = 0; field < layout.fields; field++) {
        for (int at = 0; at < Codes::SUBGROUPS; at++)
          layout.write(matrix, panel, index * Codes::SUBGROUPS + at, field, half, field ? group.offsets[at] : group.scales[at]);
        if (matrix.super_scales && index % SUPER_GROUP == 0)
          store_low<uint16_t>(layout.supers(matrix, panel, index / SUPER_GROUP, field, half), field ? group.super_offset : group.super_scale);
      }
    }
}

}  // namespace

void run(const PackBlocks& call, Team& team) {
  with_codes(call.matrix.dtype, [&](auto codes) {
    team.for_each(call.rows, [&](int64_t panel) { pack_panel<decltype(codes)>(call, panel); });
  });
}
