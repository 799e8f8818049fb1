// Attention's probabilities, which Attend never holds whole. One task takes one query head.
#include "activations.h"
#include "kv_cache.h"

namespace {

template <class Stored>
class AttentionMapper : PagedHeads<Stored> {
  using Base = PagedHeads<Stored>;
  using Base::SCALED, Base::in_;

 public:
  explicit AttentionMapper(const AttentionMap& call) : Base(call.inputs), call_(call) {}

  void map(int64_t row, int64_t head) const {
    const int64_t position = in_.cache_positions[row];
    const int64_t first = call_.window ? std::max<int64_t>(0, position + 1 - call_.window) : 0;
    const int64_t end = std::min<int64_t>(call_.context_lens[row], position + 1 + call_.lookahead);
    float* output = call_.output + (row * in_.num_heads + head) * call_.length;
    score(row, head, first / LANES * LANES, end, output);
    for (int64_t at = first; call_.position_bias && at < end; at++)
      output[at] += call_.position_bias[head * (2 * call_.max_distance + 1) + call_.max_distance + at - position];
    std::fill(output, output + first, 0.0f);
    std::fill(output + end, output + call_.length, 0.0f);
    softmax(output + first, end - first, call_.sinks ? call_.sinks[head] : -INFINITY);
  }

 private:
  void score(int64_t row, int64_t head, int64_t first, int64_t end, float* scores) const {
    float query[MAX_HEAD_DIM];
    this->rotate(row, head, call_.scale / (SCALED ? this->spread_over() : 1), query);
    if (SCALED) this->spread_outliers(query);
    for (int64_t at = first; at < end; at += LANES) {
      const Stored* page = this->page_of(row, at, head / (in_.num_heads / in_.num_kv_heads));
      Vec sums{};
      for (int64_t d = 0; d < this->key_dims(); d++) sums = multiply_add(broadcast(query[d]), load(page + d * PAGE + at % PAGE), sums);
      if (SCALED) sums *= load(this->scales_of(page) + at % PAGE);
      if (const float cap = call_.softcap) sums = tanh(sums / cap) * cap;
      store_some(scores + at, sums, end - at);
    }
  }

  static void softmax(float* scores, int64_t count, float sink) {
    const float peak = std::max(sink, *std::max_element(scores, scores + count));
    Vec totals{};
    for (int64_t at = 0; at < count; at += LANES) {
      const Vec weights = exp(load_some(scores + at, count - at, -INFINITY) - peak);
      store_some(scores + at, weights, count - at);
      totals += weights;
    }
    const float total = sum_of(totals) + std::exp(sink - peak);
    for (int64_t at = 0; at < count; at += LANES) store_some(scores + at, load_some(scores + at, count - at) / total, count - at);
  }

  const AttentionMap call_;
};

}  // namespace

void run(const AttentionMap& call, Team& team) {
  const int64_t heads = call.inputs.num_heads;
  with_cache_dtype(call.inputs.dtype, [&](auto stored) {
    const AttentionMapper<decltype(stored)> mapper(call);
    team.sized_for(call.rows * heads * call.length * call.inputs.head_dim * sizeof stored)
        .for_each(call.rows * heads, [&](int64_t task) { mapper.map(task / heads, task % heads); });
  });
}
