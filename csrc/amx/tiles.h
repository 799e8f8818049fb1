// How the AMX kernels use the tile registers: 0 to 3 hold sums, 4 and 5 rows of input, and 6 and 7 weights.
//
// A tile's rows past the last real one read whatever follows it, and their sums are dropped.
#pragma once

#include "../isa/amx.h"
#include "../kernels.h"

namespace amx {

constexpr int ROWS = 16;
constexpr int DEPTH = 32;  // the bfloat16 inputs of one product

// For products over `depth` bytes of each row of input. Tiles 0, 1 and 4 get the `upper` rows, and 2, 3 and 5 the
// `lower`. Fewer rows take less time, and leave each row's sums the same.
inline void configure(uint8_t upper = ROWS, uint8_t lower = ROWS, uint16_t depth = LINE) {
  const uint8_t quads = depth / 4;
  const struct alignas(LINE) {
    uint8_t palette[16];
    uint16_t bytes[16];
    uint8_t rows[16];
  } config{{1}, {LINE, LINE, LINE, LINE, depth, depth, LINE, LINE}, {upper, upper, lower, lower, upper, lower, quads, quads}};
  configure_tiles(&config);
}

// Calls body with 0 ... COUNT - 1 as compile-time constants, which a register's number must be.
template <int COUNT, class Body>
INLINE void for_each(Body body) {
  if constexpr (COUNT > 1) for_each<COUNT - 1>(body);
  body(std::integral_constant<int, COUNT - 1>{});
}

// Does nothing but multiply tiles, so that benchmarks know the hardware's limit.
template <bool BYTES>
void only_multiply(const MultiplyAdds& call, Team& team) {
  team.for_each(call.rows, [&](int64_t row) {
    Vec tile[ROWS];
    for (int r = 0; r < ROWS; r++) tile[r] = broadcast(1.0f / (row + r + 2));
    configure();
    for_each<8>([&](auto at) { load_tile<at>(tile, LINE); });
    for (int64_t done = 0; done < call.count; done += 4 * ROWS * LANES * DEPTH << BYTES)
      for_each<4>([](auto at) { BYTES ? multiply_byte_tiles<at, 4 + at / 2, 6 + at % 2>() : multiply_bfloat_tiles<at, 4 + at / 2, 6 + at % 2>(); });
    store_tile<0>(tile, LINE);
    call.output[row] = tile[0][0];
  });
}

}  // namespace amx
