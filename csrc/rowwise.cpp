// Kernels that map each row by itself.
#include "kernels.h"

void run(const RmsNorm& call, Worker& worker) {
  const int64_t width = call.width;
  worker.for_each(call.rows, [&](int64_t row) {
    const float* input = call.input + row * width;
    Vec squares{};
    for (int64_t at = 0; at < width; at += LANES) {
      const Vec value = load_some(input + at, width - at);
      squares = multiply_add(value, value, squares);
    }
    const float scale = 1 / std::sqrt(sum_of(squares) / width + float(call.epsilon));
    for (int64_t at = 0; at < width; at += LANES) {
      const Vec scaled = load_some(input + at, width - at) * scale;
      store_some(call.output + row * width + at, scaled * load_some(call.weight + at, width - at), width - at);
    }
  });
}

void run(const RotaryAngles& call, Worker& worker) {
  worker.for_each(call.rows, [&](int64_t row) {
    float* output = call.output + row * 2 * call.count;
    for (int64_t at = 0; at < call.count; at++) {
      const float angle = call.positions[row] * call.frequencies[at];
      output[at] = std::cos(angle);
      output[call.count + at] = std::sin(angle);
    }
  });
}
