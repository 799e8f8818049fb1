// How threads share a kernel. A task is never split, so no result depends on who runs it.
//
// The calling thread runs a kernel's own code, and deals out its tasks. It then waits for the tasks, not for the
// threads: one that is asleep or descheduled holds nothing up, since the others take its share.
#pragma once

#include <atomic>

#include "vector.h"

constexpr int MAX_THREADS = 256;

class Claims;

// One thread's contiguous part of a job's tasks, which keeps its reads sequential.
struct alignas(128) Share {
  std::atomic<uint64_t> range{0};  // the next task in the low half, and the end in the high half
  std::atomic<uint32_t> asleep{0};
  // The job. It may be read only by a thread that holds one of its tasks, since that keeps it from ending.
  int threads = 0;
  void (*work)(const void* body, Claims&) = nullptr;
  const void* body = nullptr;

  bool claim(int64_t& task) {
    auto has_task = [](uint64_t range) { return uint32_t(range) < range >> 32; };
    if (!has_task(range.load(std::memory_order_relaxed))) return false;
    const uint64_t claimed = range.fetch_add(1, std::memory_order_acquire);
    task = uint32_t(claimed);
    return has_task(claimed);
  }
};

struct Board {
  Share shares[MAX_THREADS];
  alignas(128) std::atomic<int64_t> helped{0};  // tasks of the job that helpers have finished

  // Runs tasks until none is left, if thread `id`'s own share still has one.
  bool help(int id);
};

// The tasks that one thread takes: its own share, then what is left of the others'.
class Claims {
 public:
  int64_t task, count = 1;

  Claims(Board& board, int id, int threads, int64_t first) : task(first), board_(board), id_(id), threads_(threads) {}

  bool next() {
    for (; turn_ < threads_; turn_++)
      if (board_.shares[id_ + turn_ - (id_ + turn_ < threads_ ? 0 : threads_)].claim(task)) return ++count;
    return false;
  }

 private:
  Board& board_;
  const int id_, threads_;
  int turn_ = 0;
};

class Team {
 public:
  const int threads;

  Team(Board* board, int threads) : threads(threads), board_(board) {}

  // Runs task(0) ... task(count - 1) across the team, and returns when all are done.
  template <class Task>
  void for_each(int64_t count, Task task) {
    for_each(count, [](int64_t) { return 0; }, [=](int, int64_t index) { task(index); });
  }

  // The same, where each thread that takes part first calls state = setup(its first index), then task(state, index).
  template <class Setup, class Task>
  void for_each(int64_t count, Setup setup, Task task) {
    if (count <= 0) return;
    if (count == 1 || threads == 1) {
      const auto state = setup(0);
      for (int64_t index = 0; index < count; index++) task(state, index);
      return;
    }
    const auto body = [=](Claims& claims) {
      const auto state = setup(claims.task);
      do task(state, claims.task);
      while (claims.next());
    };
    deal(count, [](const void* own, Claims& claims) { (*static_cast<decltype(&body)>(own))(claims); }, &body);
  }

 private:
  void deal(int64_t count, void (*work)(const void*, Claims&), const void* body);

  Board* const board_;
};

// Memory of the calling thread's own, until it next asks.
char* scratch(int64_t bytes);
