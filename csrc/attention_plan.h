// How a step's attention is cut into tasks, and each task into pieces.
//
// Queries are numbered row * group + head in the group, where a group is the heads that share a KV head.
#pragma once

#include <vector>

#include "softmax.h"

constexpr int MAX_QUERIES = 192;  // of a task

// Some queries of one KV head, against the slots from `start` to `end`.
struct AttentionTask {
  int64_t first, count, kv_head, part, start, end;
};

// Those of a task's queries that meet the same pages in the segment at `start`. `count` is 0 after the last piece.
struct Piece {
  int64_t first, count, kv_head, start, slots;
};

class AttentionPlan {
  static constexpr int MIN_BLOCK = 32, MAX_BLOCK = 128;  // positions; they divide SEGMENT, so a block ends in one segment

 public:
  const int64_t group;
  int64_t parts = 1;  // if more, each segment is a task of its own

  AttentionPlan(const Attend& call, int threads) : group(call.inputs.num_heads / call.inputs.num_kv_heads), call_(call), in_(call.inputs) {
    cut_queries(threads);
    // A few long contexts would leave threads idle.
    const int64_t segments = ceil_div(*std::max_element(call.context_lens, call.context_lens + call.rows), SEGMENT);
    const bool fits = call.rows * in_.num_heads * segments * partial_floats() <= call.partial_floats;
    if (threads > 1 && count_tasks() < 8 * threads && call.rows < MIN_BLOCK * threads && fits) parts = segments;
  }

  // Of one query's result for one segment: its mixed values, then its peak and total.
  int64_t partial_floats() const { return ceil_div(in_.head_dim, PAGE) * PAGE + PAGE; }

  // A row attends to the slots from its first up to its end.
  int64_t first_slot(int64_t row) const { return call_.window ? std::max<int64_t>(0, in_.cache_positions[row] + 1 - call_.window) : 0; }
  int64_t end_slot(int64_t row) const { return std::min<int64_t>(call_.context_lens[row], in_.cache_positions[row] + 1 + call_.lookahead); }

  int64_t count_tasks() const { return blocks_.size() * parts; }

  AttentionTask task(int64_t index) const {
    const auto [first, count, kv_head, longest] = blocks_[index / parts];
    const int64_t part = index % parts, start = std::max(part, first_slot(first / group) / SEGMENT) * SEGMENT;
    return {first, count, kv_head, part, start, parts > 1 ? std::min((part + 1) * SEGMENT, longest) : longest};
  }

  Piece first_piece(const AttentionTask& task) const { return next_piece(task, {task.first, 0, task.kv_head, task.start, 0}); }

  // Pieces go by segment, so each query meets its own in order.
  Piece next_piece(const AttentionTask& task, const Piece& last) const {
    const int64_t end = task.first + task.count;
    for (int64_t start = last.start, first = last.first + last.count; start < task.end; start += SEGMENT, first = task.first)
      for (int64_t row = first / group; first < end; first = ++row * group) {
        if (end_slot(row) <= start) continue;
        while ((row + 1) * group < end && (is_same_sequence(row + 1) || shares_segment(row + 1, start))) row++;
        const int64_t slots = std::min<int64_t>(SEGMENT, end_slot(row) - start);
        return {first, std::min(end, (row + 1) * group) - first, task.kv_head, start, slots};
      }
    return {};
  }

 private:
  struct Block {
    int64_t first, count, kv_head, longest;  // the last is a context's length
  };

  // Both compare a row with the one before it.
  bool is_same_sequence(int64_t row) const { return in_.page_offsets[row] == in_.page_offsets[row - 1]; }

  bool shares_segment(int64_t row, int64_t start) const {
    if (call_.window || std::min(end_slot(row), end_slot(row - 1)) < start + SEGMENT) return false;
    const int32_t* pages = in_.page_table + start / PAGE;
    return std::equal(pages + in_.page_offsets[row], pages + in_.page_offsets[row] + SEGMENT / PAGE, pages + in_.page_offsets[row - 1]);
  }

  // Blocks are large enough to repay reading the keys, and many enough for every thread. Sequences with a common
  // prefix, such as beams or requests with one system prompt, join in a block, and its keys are read once for all.
  void cut_queries(int threads) {
    int64_t size = MAX_BLOCK;
    while (size > MIN_BLOCK && (size * group > MAX_QUERIES || call_.rows * in_.num_kv_heads < 4 * threads * size)) size /= 2;
    const int64_t max_joined = std::min(size, ceil_div(call_.rows, ceil_div(2 * threads, in_.num_kv_heads)));
    std::vector<Block> own;  // of the sequence in hand
    for (int64_t first = 0, row = 1, longest = 0; row <= call_.rows; row++) {
      longest = std::max(longest, end_slot(row - 1));
      if (row < call_.rows && (is_same_sequence(row) ? in_.cache_positions[row] % size : row - first < max_joined && shares_segment(row, 0))) continue;
      for (int64_t query = first * group; query < row * group; query += MAX_QUERIES)
        own.push_back({query, std::min<int64_t>(MAX_QUERIES, row * group - query), 0, longest});
      first = row, longest = 0;
      if (row < call_.rows && is_same_sequence(row)) continue;
      // A thread's tasks are adjacent. So it keeps to the sequences whose rows it made, and to one head of a long one.
      for (int64_t kv_head = 0; kv_head < in_.num_kv_heads; kv_head++)
        for (Block block : own) block.kv_head = kv_head, blocks_.push_back(block);
      own.clear();
    }
  }

  const Attend& call_;
  const AttentionInputs& in_;
  std::vector<Block> blocks_;
};
