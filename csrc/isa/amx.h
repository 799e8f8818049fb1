// AMX: eight tile registers of up to 16 rows of 64 bytes, and the products of whole tiles.
// These are assembly, since GCC's intrinsics do not say which memory they use, and stores to it get dropped.
#ifndef SPANWISE_AMX_H
#define SPANWISE_AMX_H

#include <cstdint>

// `config` is 64 bytes. It must be loaded on each thread, and again after any other library has run there.
inline void configure_tiles(const void* config) { asm volatile("ldtilecfg (%0)" ::"r"(config) : "memory"); }

template <int TILE>
inline void zero_tile() { asm volatile("tilezero %%tmm%c0" ::"n"(TILE)); }

// Strides are in bytes.
template <int TILE>
inline void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "n"(TILE) : "memory");
}

// For data that lies in L2. It arrives as fast as tiles are multiplied, which it does not if it is kept in L1 on the way.
template <int TILE>
inline void stream_tile(const void* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "n"(TILE) : "memory");
}

template <int TILE>
inline void store_tile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "n"(TILE) : "memory");
}

// SUMS += A x B. A lane of B holds two bfloat16 values, or four signed bytes, of adjacent rows.
template <int SUMS, int A, int B>
inline void multiply_bfloat_tiles() { asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(SUMS), "n"(A), "n"(B)); }

template <int SUMS, int A, int B>
inline void multiply_byte_tiles() { asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(SUMS), "n"(A), "n"(B)); }

#endif
