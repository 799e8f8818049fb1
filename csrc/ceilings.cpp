// Loops that do nothing but read memory or multiply, so that benchmarks know the hardware's limits.
#include "kernels.h"

void run(const ReadMemory& call, Worker& worker) {
  constexpr int STREAMS = 4, LINE = 16;
  worker.for_each(call.rows, [&](int64_t row) {
    const float* input = call.input + row * call.width;
    const int64_t length = call.width / STREAMS;
    Vec sums[STREAMS] = {};
    for (int64_t at = 0; at + LINE <= length; at += LINE)
      UNROLLED for (int stream = 0; stream < STREAMS; stream++) {
        __builtin_prefetch(input + stream * length + at + 16 * LINE);
        sums[stream] += load(input + stream * length + at);  // one load brings in the whole line
      }
    call.output[row] = sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
  });
}

void run(const MultiplyAdds& call, Worker& worker) {
  worker.for_each(call.rows, [&](int64_t row) {
    Vec sums[ACCUMULATORS], total{};
    UNROLLED for (int at = 0; at < ACCUMULATORS; at++) sums[at] = broadcast(row + at);
    const Vec factor = broadcast(1.0f / (row + 2));
    for (int64_t done = 0; done < call.count; done += ACCUMULATORS * LANES)
      UNROLLED for (int at = 0; at < ACCUMULATORS; at++) sums[at] = multiply_add(factor, factor, sums[at]);
    UNROLLED for (int at = 0; at < ACCUMULATORS; at++) total += sums[at];
    call.output[row] = sum_of(total);
  });
}
