// What adapters add to a product. One task takes a few rows of one adapter through both of its
// matrices, which are too small to be worth sharing between threads.
#include <vector>

#include "kernels.h"

namespace {

constexpr int TILE_ROWS = 8;

struct Task {
  const Update* update;
  int64_t count;
  int64_t rows[TILE_ROWS];
};

std::vector<Task> tasks_of(const LowRank& call) {
  static constexpr Update NONE{};
  std::vector<Task> tasks;
  for (int64_t choice = call.first ? call.first : -1; choice < call.first + call.count; choice++) {
    const Update* update = choice < 0 ? &NONE : call.updates + (choice - call.first);
    for (int64_t row = 0; row < call.rows; row++) {
      if ((call.choices ? call.choices[row] : 0) != choice) continue;
      if (tasks.empty() || tasks.back().update != update || tasks.back().count == TILE_ROWS) tasks.push_back({update, 0, {}});
      tasks.back().rows[tasks.back().count++] = row;
    }
  }
  return tasks;
}

// Multiplies by the strip at `weights`, and moves that on to the next.
template <int ROWS, class Weight, class Inputs>
INLINE void multiply(Vec (&sums)[ROWS], Inputs inputs, const Weight*& weights, int64_t depth) {
  const float* from[ROWS];
  UNROLLED for (int r = 0; r < ROWS; r++) sums[r] = Vec{}, from[r] = inputs(r);
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++, weights += LANES) {
    __builtin_prefetch(reinterpret_cast<const char*>(weights) + 2048, 0, 2);
    const Vec column = load(weights);
    UNROLLED for (int r = 0; r < ROWS; r++) sums[r] = multiply_add(broadcast(from[r][k]), column, sums[r]);
  }
}

template <int ROWS, class Weight>
void apply(const LowRank& call, const Task& task) {
  const Update update = *task.update;
  const Weight* weights = static_cast<const Weight*>(update.weights);
  const int64_t rank = update.strips * LANES, width = call.width;
  float* narrow = reinterpret_cast<float*>(scratch(ROWS * rank * sizeof(float)));
  Vec sums[ROWS];
  for (int64_t at = 0; at < rank; at += LANES) {
    multiply(sums, [&](int r) { return call.input + task.rows[r] * call.depth; }, weights, call.depth);
    UNROLLED for (int r = 0; r < ROWS; r++) store(narrow + r * rank + at, sums[r] * float(update.scale));
  }
  const int64_t* band = update.bands;
  for (int64_t at = 0; at < width; at += LANES, band += 2) {
    multiply(sums, [&](int r) { return narrow + r * rank + band[0]; }, weights, band[1]);
    UNROLLED for (int r = 0; r < ROWS; r++) store_some(call.output + task.rows[r] * width + at, sums[r], width - at);
  }
}

}  // namespace

void run(const LowRank& call, Team& team) {
  const std::vector<Task> tasks = tasks_of(call);
  if (tasks.empty()) return;
  team.for_each(tasks.size(), [&](int64_t index) {
    const Task& task = tasks[index];
    if (!task.update->weights) {
      for (int r = 0; r < task.count; r++) std::fill_n(call.output + task.rows[r] * call.width, call.width, 0.0f);
      return;
    }
    with_constant<TILE_ROWS>(task.count, [&](auto rows) {
      call.dtype == FLOAT16 ? apply<rows, Half>(call, task) : apply<rows, float>(call, task);
    });
  });
}
