// Gated delta-net: linear attention whose state is a matrix for each value head.
//
// Prefill and decode take the same recurrence, one position after another, so no result depends on the chunking.
// A task is one sequence's rows for one key head. That head's state is its convolution's last inputs, oldest first,
// and then its value heads' matrices. A matrix's columns never meet, so it is kept and updated in strips of them.
#include <vector>

#include "activations.h"
#include "recurrent_state.h"

namespace {

constexpr int STRIP = 2 * LANES;  // columns
constexpr int STRIP_UNIT = 32;    // matrices are padded to this many columns, whatever the vector's width
constexpr int ROWS_AHEAD = 4;     // that are prefetched: rows lie too far apart for the CPU to see them coming

struct Position {
  const float *query, *key, *next_key;
  float decay;
  const Vec* delta;
};

// Some columns of a matrix, as [dim][2] vectors.
struct Strip {
  const int64_t dim;
  const Vec* values;
  Vec* const own;   // where they lie after the first update
  Vec recalled[2];  // the coming position's key times them

  void recall(const float* key) {
    Vec sums[2] = {};
    for (int64_t d = 0; d < dim; d++)
      UNROLLED for (int c = 0; c < 2; c++) sums[c] = multiply_add(broadcast(key[d]), values[2 * d + c], sums[c]);
    std::copy_n(sums, 2, recalled);
  }

  // One pass takes in a position, reads with its query, and recalls with the next key. A result that is KEPT is written
  // past the caches, since all the weights go through them before it is read. The `next` strip is fetched meanwhile.
  template <bool KEPT>
  __attribute__((noinline)) void update(const Position& position, Vec* read, float* kept = nullptr, const float* next = nullptr) {
    const float *query = position.query, *key = position.key, *next_key = position.next_key;
    const Vec decay = broadcast(position.decay), delta[2] = {position.delta[0], position.delta[1]}, *from = values;
    Vec reads[2] = {}, recalls[2] = {}, *to = own;
    _Pragma("GCC unroll 2") for (int64_t d = 0, end = dim; d < end; d++)
      UNROLLED for (int c = 0; c < 2; c++) {
        const Vec value = to[2 * d + c] = multiply_add(broadcast(key[d]), delta[c], from[2 * d + c] * decay);
        reads[c] = multiply_add(broadcast(query[d]), value, reads[c]);
        recalls[c] = multiply_add(broadcast(next_key[d]), value, recalls[c]);
        if (KEPT) stream(kept + d * STRIP + c * LANES, value), __builtin_prefetch(next + d * STRIP + c * LANES, 0, INTO_L2);
      }
    values = own;
    std::copy_n(reads, 2, read), std::copy_n(recalls, 2, recalled);
  }
};

class KeyHead {
 public:
  // `next` is the state that this thread is likely to read after this one.
  KeyHead(const GatedDeltaNet& call, int64_t head, int64_t first, int64_t rows, const float* next)
      : call_(call), head_(head), first_(first), rows_(rows), key_dim_(call.key_dim), value_dim_(call.value_dim),
        group_(call.num_value_heads / call.num_key_heads), channels_(2 * key_dim_ + group_ * value_dim_),
        padded_(ceil_div(value_dim_, STRIP_UNIT) * STRIP_UNIT),
        matrices_(ceil_div((call.conv_size - 1) * channels_, STRIP_UNIT) * STRIP_UNIT),
        all_channels_(call.num_key_heads * channels_), row_width_(all_channels_ + call.num_value_heads * value_dim_),
        before_(state_before(call.state, first, head)), next_(next),
        strip_(reinterpret_cast<Vec*>(scratch((key_dim_ * STRIP + rows * (channels_ + 2)) * sizeof(float)))),
        mixed_(reinterpret_cast<float*>(strip_ + 2 * key_dim_)), gates_(mixed_ + rows * channels_) {}

  void run() const {
    const int64_t keys = call_.num_key_heads * key_dim_;
    for (int64_t row = 0; row < rows_; row++) {
      convolve(row, head_ * key_dim_, 0, key_dim_);
      convolve(row, keys + head_ * key_dim_, key_dim_, key_dim_);
      convolve(row, 2 * keys + head_ * group_ * value_dim_, 2 * key_dim_, group_ * value_dim_);
      normalise(query(row), 1 / std::sqrt(float(key_dim_)));
      normalise(key(row), 1);
    }
    for (int64_t member = 0; member < group_; member++) {
      const int64_t head = head_ * group_ + member;
      for (int64_t row = 0; row < rows_; row++) set_gates(row, head);
      for (int64_t column = 0; column < value_dim_; column += STRIP) scan(member, column);
      for (int64_t row = 0; row < rows_; row++) gate_output(row, head);
    }
    finish_streaming();
  }

 private:
  float* query(int64_t row) const { return mixed_ + row * channels_; }
  float* key(int64_t row) const { return query(row) + key_dim_; }
  const float* input(int64_t row) const { return call_.input + (first_ + row) * row_width_; }
  float* output(int64_t row, int64_t head) const { return call_.output + ((first_ + row) * call_.num_value_heads + head) * value_dim_; }
  float* after(int64_t row) const { return state_after(call_.state, first_ + row, head_); }

  // The convolution and SiLU of `count` channels, which start at `from` in a row of input and at `to` in this head's.
  void convolve(int64_t row, int64_t from, int64_t to, int64_t count) const {
    const int64_t size = call_.conv_size;
    const float* taps[MAX_CONV_SIZE];
    for (int64_t tap = 0, source = row - (size - 1); tap < size; tap++, source++)
      taps[tap] = source >= 0 ? input(source) + from : before_ + (row + tap) * channels_ + to;
    const float *weights = call_.conv_weight + from, *ahead = input(row + ROWS_AHEAD) + from;
    float* mixed = query(row) + to;
    for (int64_t at = 0, apart = all_channels_; at < count; at += LANES) {
      Vec sum{};
      __builtin_prefetch(ahead + at);
      for (int64_t tap = 0; tap < size; tap++)
        sum = multiply_add(load_some(taps[tap] + at, count - at), load_some(weights + tap * apart + at, count - at), sum);
      store_some(mixed + at, gated_by(sum, sum), count - at);
    }
    if (float* state = after(row))
      for (int64_t tap = 1; tap < size; tap++) std::copy_n(taps[tap], count, state + (tap - 1) * channels_ + to);
  }

  static float sum_squares(const float* values, int64_t count) {
    Vec squares{};
    for (int64_t at = 0; at < count; at += LANES) {
      const Vec some = load_some(values + at, count - at);
      squares = multiply_add(some, some, squares);
    }
    return sum_of(squares);
  }

  void normalise(float* head, float length) const {
    const float scale = length / std::sqrt(sum_squares(head, key_dim_) + 1e-6f);
    for (int64_t d = 0, dim = key_dim_; d < dim; d += LANES) store_some(head + d, load_some(head + d, dim - d) * scale, dim - d);
  }

  // A row's beta, and then its decay.
  void set_gates(int64_t row, int64_t head) const {
    const float* logits = call_.gates + (first_ + row) * 2 * call_.num_value_heads + head;
    const float step = logits[call_.num_value_heads] + call_.dt_bias[head];
    gates_[2 * row] = 1 / (1 + std::exp(-logits[0]));
    gates_[2 * row + 1] = std::exp(-call_.decay_rates[head] * (step > 20 ? step : std::log1p(std::exp(step))));
  }

  void scan(int64_t member, int64_t column) const {
    const int64_t dim = key_dim_, count = value_dim_ - column, offset = matrices_ + (member * padded_ + column) * dim;
    const bool is_last = member + 1 == group_ && count <= STRIP;
    Strip strip{dim, reinterpret_cast<const Vec*>(before_ + offset), strip_};
    strip.recall(key(0));
    for (int64_t row = 0; row < rows_; row++) {
      const float* values = key(row) + dim + member * value_dim_ + column;
      Vec delta[2], read[2];
      const float beta = gates_[2 * row], decay = gates_[2 * row + 1];
      UNROLLED for (int c = 0; c < 2; c++) delta[c] = (load_some(values + c * LANES, count - c * LANES) - strip.recalled[c] * decay) * beta;
      const Position position{query(row), key(row), key(std::min(row + 1, rows_ - 1)), decay, delta};
      if (float* state = after(row)) strip.update<true>(position, read, state + offset, is_last ? next_ : before_ + offset + STRIP * dim);
      else strip.update<false>(position, read);
      UNROLLED for (int c = 0; c < 2; c++) store_some(output(row, head_ * group_ + member) + column + c * LANES, read[c], count - c * LANES);
    }
  }

  void gate_output(int64_t row, int64_t head) const {
    const int64_t dim = value_dim_;
    float* values = output(row, head);
    const float* gates = input(row) + all_channels_ + head * dim;
    const float scale = 1 / std::sqrt(sum_squares(values, dim) / dim + float(call_.epsilon));
    for (int64_t d = 0; d < dim; d += LANES) {
      __builtin_prefetch(gates + ROWS_AHEAD * row_width_ + d);
      const Vec gate = load_some(gates + d, dim - d), normed = load_some(values + d, dim - d) * scale * load_some(call_.norm + d, dim - d);
      store_some(values + d, normed * gated_by(gate, gate), dim - d);
    }
  }

  const GatedDeltaNet& call_;
  const int64_t head_, first_, rows_, key_dim_, value_dim_;
  const int64_t group_, channels_;  // this head's value heads, and the width of its queries, keys and values
  const int64_t padded_, matrices_;  // a matrix's columns, and where the first starts in a state
  const int64_t all_channels_, row_width_;
  const float *const before_, *const next_;
  Vec* const strip_;
  float *const mixed_, *const gates_;
};

}  // namespace

void run(const GatedDeltaNet& call, Team& team) {
  std::vector<int64_t> starts;
  for (int64_t row = 0; row < call.rows; row++)
    if (call.state.read_offsets[row] >= 0) starts.push_back(row);
  const int64_t sequences = starts.size(), bytes = call.rows * call.num_value_heads * call.key_dim * call.value_dim * sizeof(float);
  starts.push_back(call.rows);
  // By head first, so that every thread has a part of a long sequence.
  const int64_t tasks = call.num_key_heads * sequences;
  team.sized_for(bytes).for_each(tasks, [&](int64_t task) {
    const int64_t sequence = task % sequences, next = std::min(task + 1, tasks - 1);
    const float* next_state = state_before(call.state, starts[next % sequences], next / sequences);
    KeyHead(call, task / sequences, starts[sequence], starts[sequence + 1] - starts[sequence], next_state).run();
  });
}
