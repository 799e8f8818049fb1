// A causal depthwise convolution, whose last inputs are a sequence's recurrent state.
#include "recurrent_state.h"

namespace {

// The input `back` positions before a row: an earlier row of the step, or part of the state that its sequence read.
const float* input_before(const CausalConv& call, int64_t row, int64_t back) {
  for (; back > 0; row--, back--)
    if (const float* state = state_before(call.state, row, 0)) return state + (call.kernel_size - 1 - back) * call.width;
  return call.input + row * call.width;
}

}  // namespace

// No step writes a state that it reads, so the rows are independent.
void run(const CausalConv& call, Team& team) {
  const int64_t width = call.width, size = call.kernel_size;
  team.sized_for(call.rows * call.width * call.kernel_size * sizeof(float)).for_each(call.rows, [&](int64_t row) {
    float *output = call.output + row * width, *state = state_after(call.state, row, 0);
    for (int64_t tap = 0; tap < size; tap++) {
      const float *input = input_before(call, row, size - 1 - tap), *weight = call.weight + tap * width;
      const float* start = tap ? output : call.bias;
      for (int64_t at = 0; at < width; at += LANES) {
        const Vec sum = start ? load_some(start + at, width - at) : Vec{};
        store_some(output + at, multiply_add(load_some(input + at, width - at), load_some(weight + at, width - at), sum), width - at);
      }
      if (state && tap) std::copy_n(input, width, state + (tap - 1) * width);
    }
  });
}
