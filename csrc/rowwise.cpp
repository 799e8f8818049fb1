// Kernels that map each row by itself.
#include "activations.h"

namespace {

constexpr int SCALAR_COST = 16;  // times that of a float in a vector

// A row costs as much as reading and writing `floats`.
template <class Task>
void for_each_row(Team& team, int64_t rows, int64_t floats, Task task) {
  team.sized_for(2 * rows * floats * sizeof(float)).for_each(rows, task);
}

}  // namespace

void run(const Norm& call, Team& team) {
  const int64_t width = call.width;
  for_each_row(team, call.rows, width, [&](int64_t row) {
    const float* input = call.input + row * width;
    Vec sums{}, squares{};
    for (int64_t at = 0; call.bias && at < width; at += LANES) sums += load_some(input + at, width - at);
    const float mean = sum_of(sums) / width;
    for (int64_t at = 0; at < width; at += LANES) {
      const Vec value = load_some(input + at, width - at, mean) - mean;
      squares = multiply_add(value, value, squares);
    }
    const float scale = 1 / std::sqrt(sum_of(squares) / width + float(call.epsilon));
    for (int64_t at = 0; at < width; at += LANES) {
      Vec value = (load_some(input + at, width - at) - mean) * scale * load_some(call.weight + at, width - at);
      if (call.bias) value += load_some(call.bias + at, width - at);
      if (call.residual) value += load_some(call.residual + row * width + at, width - at);
      store_some(call.output + row * width + at, value, width - at);
    }
  });
}

void run(const Elementwise& call, Team& team) {
  const int64_t width = call.width;
  for_each_row(team, call.rows, width, [&](int64_t row) {
    with_activation(call.activation, [&](auto activate) {
      for (int64_t at = row * width, end = at + width; at < end; at += LANES) {
        Vec value = activate(load_some(call.input + at, end - at) * float(call.scale)) * float(call.factor);
        if (call.times) value *= load_some(call.times + at, end - at);
        if (call.plus) value += load_some(call.plus + at, end - at);
        store_some(call.output + at, value, end - at);
      }
    });
  });
}

void run(const TakeColumns& call, Team& team) {
  for_each_row(team, call.rows, call.width, [&](int64_t row) {
    std::copy_n(call.input + row * call.input_stride + call.first, call.width, call.output + row * call.width);
  });
}

void run(const AddRows& call, Team& team) {
  const int64_t width = call.width;
  for_each_row(team, call.rows, width, [&](int64_t row) {
    const float *input = call.input + row * width, *added = call.table + call.indices[row] * width;
    for (int64_t at = 0; at < width; at += LANES) {
      const Vec sum = load_some(input + at, width - at) + load_some(added + at, width - at);
      store_some(call.output + row * width + at, sum, width - at);
    }
  });
}

void run(const Steer& call, Team& team) {
  const int64_t width = call.width;
  for_each_row(team, call.rows, width, [&](int64_t row) {
    float* x = call.output + row * width;
    std::copy_n(call.input + row * width, width, x);
    if (call.offsets[row] < 0) return;
    const int32_t* list = call.page_table + call.offsets[row];
    for (int32_t edit = list[call.layer]; edit < list[call.layer + 1]; edit++) {
      const float *vector = call.vectors + list[edit] * width, *factors = call.factors + list[edit] * 3;
      const float keep = factors[0], add = factors[1], project = factors[2];
      Vec sums{};
      for (int64_t at = 0; project && at < width; at += LANES)
        sums = multiply_add(load_some(x + at, width - at), load_some(vector + at, width - at), sums);
      const float amount = add + project * sum_of(sums);
      for (int64_t at = 0; at < width; at += LANES) {
        const Vec kept = keep ? load_some(x + at, width - at) : Vec{};
        store_some(x + at, kept + load_some(vector + at, width - at) * amount, width - at);
      }
    }
  });
}

void run(const RotaryAngles& call, Team& team) {
  for_each_row(team, call.rows, SCALAR_COST * call.count, [&](int64_t row) {
    float* output = call.output + row * 2 * call.count;
    const int32_t* positions[] = {call.positions, call.heights, call.widths};
    for (int64_t at = 0; at < call.count; at++) {
      const float angle = positions[call.axes ? call.axes[at] : 0][row] * call.frequencies[at];
      output[at] = std::cos(angle) * float(call.scale);
      output[call.count + at] = std::sin(angle) * float(call.scale);
    }
  });
}

void run(const Route& call, Team& team) {
  for_each_row(team, call.rows, SCALAR_COST * call.count, [&](int64_t row) {
    const float* logits = call.logits + row * call.count;
    int32_t* choices = call.choices + row * call.top_k;
    for (int64_t pick = 0; pick < call.top_k; pick++) {
      int32_t best = -1;
      for (int32_t at = 0; at < call.count; at++)
        if ((best < 0 || logits[at] > logits[best]) && std::find(choices, choices + pick, at) == choices + pick)
          best = at;
      choices[pick] = best;
    }
    auto weight = [&](int64_t at) { return std::exp(logits[at] - logits[choices[0]]); };
    float total = 0;
    for (int64_t at = 0; at < (call.normalise ? call.top_k : call.count); at++)
      total += weight(call.normalise ? choices[at] : at);
    for (int64_t pick = 0; pick < call.top_k; pick++)
      call.routing_weights[row * call.top_k + pick] = weight(choices[pick]) / total * (call.scales ? call.scales[choices[pick]] : 1);
  });
}

void run(const MoeCombine& call, Team& team) {
  const int64_t width = call.width;
  for_each_row(team, call.rows, width * call.top_k, [&](int64_t row) {
    for (int64_t at = 0; at < width; at += LANES) {
      Vec sum{};
      for (int64_t part = row * call.top_k; part < (row + 1) * call.top_k; part++)
        sum = multiply_add(load_some(call.input + part * width + at, width - at), broadcast(call.routing_weights[part]), sum);
      if (call.residual) sum += load_some(call.residual + row * width + at, width - at);
      store_some(call.output + row * width + at, sum, width - at);
    }
  });
}
