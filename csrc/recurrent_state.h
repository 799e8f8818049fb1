// Where a head's recurrent state lies: see RecurrentState in kernels/interface.py.
#pragma once

#include "kernels.h"

inline float* state_at(const RecurrentState& state, int64_t offset, int64_t head) {
  if (offset < 0) return nullptr;
  const int64_t place = state.first_head + head, block = state.page_table[offset + place / state.heads_a_block];
  return state.memory + block * state.block_stride + place % state.heads_a_block * state.head_size;
}

// Null for a row that follows the one above it.
inline const float* state_before(const RecurrentState& state, int64_t row, int64_t head) { return state_at(state, state.read_offsets[row], head); }

// Null for a row whose state is not kept.
inline float* state_after(const RecurrentState& state, int64_t row, int64_t head) { return state_at(state, state.write_offsets[row], head); }
