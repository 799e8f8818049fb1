// What LoRA adapters add to a matmul. One task takes a few rows of one adapter through both of its
// matrices, which are too small to be worth sharing between threads.
#include <vector>

#include "kernels.h"

namespace {

constexpr int TILE_ROWS = 8;

struct Task {
  const LoraSlot* slot;
  int64_t count;
  int64_t rows[TILE_ROWS];
};

std::vector<Task> tasks_of(const Lora& call) {
  static constexpr LoraSlot EMPTY{};
  std::vector<std::pair<int64_t, int64_t>> rows_by_slot(call.rows);
  for (int64_t row = 0; row < call.rows; row++) rows_by_slot[row] = {call.slot_ids ? call.slot_ids[row] : call.slot, row};
  std::sort(rows_by_slot.begin(), rows_by_slot.end());
  std::vector<Task> tasks;
  for (const auto& [id, row] : rows_by_slot) {
    const LoraSlot* slot = id < 0 ? &EMPTY : call.slots + id;
    if (tasks.empty() || tasks.back().slot != slot || tasks.back().count == TILE_ROWS) tasks.push_back({slot, 0, {}});
    tasks.back().rows[tasks.back().count++] = row;
  }
  return tasks;
}

// Multiplies by the strip at `weights`, and moves that on to the next.
template <int ROWS, class Weight, class Inputs>
INLINE void multiply(Vec (&sums)[ROWS], Inputs inputs, const Weight*& weights, int64_t length) {
  const float* from[ROWS];
  UNROLLED for (int r = 0; r < ROWS; r++) sums[r] = Vec{}, from[r] = inputs(r);
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < length; k++, weights += LANES) {
    __builtin_prefetch(reinterpret_cast<const char*>(weights) + 2048, 0, INTO_L2);
    const Vec column = load(weights);
    UNROLLED for (int r = 0; r < ROWS; r++) sums[r] = multiply_add(broadcast(from[r][k]), column, sums[r]);
  }
}

template <int ROWS, class Weight>
void apply(const Lora& call, const Task& task) {
  const LoraSlot slot = *task.slot;
  const Weight* weights = static_cast<const Weight*>(slot.weights);
  const int64_t rank = slot.strips * LANES, width = call.out_features;
  float* narrow = reinterpret_cast<float*>(scratch(ROWS * rank * sizeof(float)));
  Vec sums[ROWS];
  for (int64_t at = 0; at < rank; at += LANES) {
    multiply(sums, [&](int r) { return call.input + task.rows[r] * call.in_features; }, weights, call.in_features);
    UNROLLED for (int r = 0; r < ROWS; r++) store(narrow + r * rank + at, sums[r] * float(slot.scale));
  }
  const int64_t* band = slot.bands;
  for (int64_t at = 0; at < width; at += LANES, band += 2) {
    multiply(sums, [&](int r) { return narrow + r * rank + band[0]; }, weights, band[1]);
    UNROLLED for (int r = 0; r < ROWS; r++) store_some(call.output + task.rows[r] * width + at, sums[r], width - at);
  }
}

}  // namespace

void run(const Lora& call, Team& team) {
  const std::vector<Task> tasks = tasks_of(call);
  team.for_each(tasks.size(), [&](int64_t index) {
    const Task& task = tasks[index];
    if (!task.slot->weights) {
      for (int r = 0; r < task.count; r++) std::fill_n(call.output + task.rows[r] * call.out_features, call.out_features, 0.0f);
      return;
    }
    with_constant<TILE_ROWS>(task.count, [&](auto rows) {
      call.dtype == FLOAT16 ? apply<rows, Half>(call, task) : apply<rows, float>(call, task);
    });
  });
}
