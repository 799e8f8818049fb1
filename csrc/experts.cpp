// A mixture of experts' matmuls as one job. A task is one expert's rows times some of its panels.
#include <numeric>
#include <vector>

#include "rows.h"

void run(const GroupedMatmul& call, Team& whole) {
  // A counting sort of the choices by expert: those of expert e are slots[starts[e]] up to slots[starts[e + 1]].
  const int64_t count = call.rows * call.top_k;
  std::vector<int32_t> starts(call.experts + 1), slots(count);
  for (int64_t slot = 0; slot < count; slot++) starts[call.choices[slot]]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int64_t slot = count - 1; slot >= 0; slot--) slots[--starts[call.choices[slot]]] = slot;

  // Each expert is cut by its share of the work, into enough tasks to keep the threads level.
  constexpr int TASKS_A_THREAD = 4, READING_ROWS = 16;  // reading the weights costs as much as multiplying this many rows
  auto rows_of = [&](int64_t expert) { return starts[expert + 1] - starts[expert]; };
  auto work_of = [&](int64_t expert) { return rows_of(expert) ? rows_of(expert) + READING_ROWS : 0; };
  int64_t work = 0;
  for (int64_t expert = 0; expert < call.experts; expert++) work += work_of(expert);
  Team team = whole.sized_for(work * call.matrices->in_features * call.width / READING_ROWS);
  struct Slice { int64_t expert, part, parts; };
  std::vector<Slice> slices;
  for (int64_t expert = 0; expert < call.experts && work; expert++) {
    const int64_t wanted = ceil_div((team.threads > 1 ? TASKS_A_THREAD * team.threads : 1) * work_of(expert), work);
    const int64_t parts = std::min(wanted, call.matrices[call.first_segments[expert]].panels / 2);
    for (int64_t part = 0; part < parts; part++) slices.push_back({expert, part, parts});
  }

  team.for_each(slices.size(), [&](int64_t task) {
    const auto [expert, part, parts] = slices[task];
    Linear own{};
    own.rows = rows_of(expert), own.allow_low_precision = call.allow_low_precision;
    own.input = call.input, own.input_stride = call.input_stride, own.output = call.output, own.output_stride = call.width;
    own.staging = reinterpret_cast<float*>(scratch(own.rows * call.staged_features * sizeof(float), true));
    Team alone = Team::alone();
    // If a gate and an up projection are segments apart, they have one shape, so a slice has the same outputs in both.
    for (int64_t segment = call.first_segments[expert]; segment < call.first_segments[expert + 1]; segment++) {
      own.matrix = call.matrices[segment];
      const int64_t pairs = own.matrix.panels / 2, first = pairs * part / parts, end = pairs * (part + 1) / parts;
      multiply(Rows(own, &slots[starts[expert]], call.split ? 1 : call.top_k, 2 * first, 2 * (end - first)), alone);
    }
  });
}
