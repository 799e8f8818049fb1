// How threads share a kernel. A task is never split, so no result depends on who runs it.
//
// The calling thread runs a kernel's own code, and deals out its tasks. It then waits for the tasks, not for the
// threads: one that is asleep or descheduled holds nothing up, since the others take its share.
#pragma once

#include <atomic>

#include "vector.h"

constexpr int MAX_THREADS = 256;

class Claims;

struct Tasks {
  int64_t first, end;
};

// One thread's contiguous part of a job's tasks, which keeps its reads sequential.
struct alignas(128) Share {
  std::atomic<uint64_t> range{0};  // the next task in the low half, and the end in the high half
  std::atomic<uint32_t> asleep{0};
  // The job. It may be read only by a thread that holds one of its tasks, since that keeps it from ending.
  int threads = 0;
  void (*work)(const void* body, Claims&) = nullptr;
  const void* body = nullptr;

  // Takes a quarter of the tasks that are left. Each claim waits for the thread's stores, so they are better few.
  bool claim(Tasks& tasks) {
    const Tasks left = unpack(range.load(std::memory_order_relaxed));
    if (left.first >= left.end) return false;
    const int64_t count = ceil_div(left.end - left.first, 4);
    tasks = unpack(range.fetch_add(count, std::memory_order_acquire));
    tasks.end = std::min(tasks.end, tasks.first + count);
    return tasks.first < tasks.end;
  }

  static Tasks unpack(uint64_t range) { return {uint32_t(range), int64_t(range >> 32)}; }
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

  Claims(Board& board, int id, int threads, Tasks held) : task(held.first), board_(board), id_(id), threads_(threads), held_(held) {}

  bool next() {
    if (++task < held_.end) return ++count;
    for (; turn_ < threads_; turn_++)
      if (board_.shares[id_ + turn_ - (id_ + turn_ < threads_ ? 0 : threads_)].claim(held_)) return task = held_.first, ++count;
    return false;
  }

 private:
  Board& board_;
  const int id_, threads_;
  Tasks held_;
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
