// Stands in for csrc/isa/amx.h, as Intel's manual defines its instructions. With it, the AMX kernels run on any CPU.
#define SPANWISE_AMX_H

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

struct EmulatedTile {
  int rows, bytes;
  union {
    int8_t int8[16][64];
    uint16_t bfloat[16][32];
    int32_t int32[16][16];
    float floats[16][16];
  };
};

inline thread_local EmulatedTile emulated_tiles[8];

inline void configure_tiles(const void* config) {
  const uint8_t* bytes = static_cast<const uint8_t*>(config);
  for (int at = 0; at < 8; at++) emulated_tiles[at] = {bytes[48 + at], bytes[16 + 2 * at]};
}

template <int TILE>
void zero_tile() { std::memset(emulated_tiles[TILE].int8, 0, 1024); }

template <int TILE>
void load_tile(const void* from, int64_t stride) {
  EmulatedTile& tile = emulated_tiles[TILE];
  for (int r = 0; r < tile.rows; r++) std::memcpy(tile.int8[r], static_cast<const char*>(from) + r * stride, tile.bytes);
}

template <int TILE>
void stream_tile(const void* from, int64_t stride) { load_tile<TILE>(from, stride); }

template <int TILE>
void store_tile(void* to, int64_t stride) {
  const EmulatedTile& tile = emulated_tiles[TILE];
  for (int r = 0; r < tile.rows; r++) std::memcpy(static_cast<char*>(to) + r * stride, tile.int8[r], tile.bytes);
}

inline __attribute__((noinline)) void multiply_tiles(EmulatedTile& sums, EmulatedTile& a, EmulatedTile& b, bool bytes) {
  if (!a.rows || a.rows != sums.rows || b.bytes != sums.bytes || a.bytes != 4 * b.rows) std::abort();
  auto widen = [](uint16_t bits) { return __builtin_bit_cast(float, uint32_t(bits) << 16); };
  for (int r = 0; r < sums.rows; r++)
    for (int c = 0; c < sums.bytes / 4; c++) {
      float pair[2] = {};
      for (int k = 0; k < (bytes ? 4 : 2) * b.rows; k++) {
        if (bytes) sums.int32[r][c] += a.int8[r][k] * b.int8[k / 4][4 * c + k % 4];
        else pair[k % 2] = std::fma(widen(a.bfloat[r][k]), widen(b.bfloat[k / 2][2 * c + k % 2]), pair[k % 2]);
      }
      if (!bytes) sums.floats[r][c] += pair[0] + pair[1];
    }
}

template <int SUMS, int A, int B>
void multiply_bfloat_tiles() { multiply_tiles(emulated_tiles[SUMS], emulated_tiles[A], emulated_tiles[B], false); }

template <int SUMS, int A, int B>
void multiply_byte_tiles() { multiply_tiles(emulated_tiles[SUMS], emulated_tiles[A], emulated_tiles[B], true); }
