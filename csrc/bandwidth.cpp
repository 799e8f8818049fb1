// A loop that does nothing but read memory, so that benchmarks know the hardware's limit.
#include "kernels.h"

void run(const ReadMemory& call, Team& team) {
  constexpr int STREAMS = 4, LINE = 16;
  team.for_each(call.rows, [&](int64_t row) {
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
