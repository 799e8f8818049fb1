// How threads share a kernel. A task is never split, so no result depends on who runs it.
#pragma once

#include <sched.h>

#include <atomic>
#include <vector>

#include "vector.h"

struct alignas(128) Counter {
  std::atomic<int64_t> value{0};
};

struct Team {
  static constexpr int MOST_THREADS = 256;
  Counter arrivals;
  Counter taken[2][MOST_THREADS];  // alternate phases, so that one set is cleared while the other is used
};

class Worker {
 public:
  const int id, threads;

  Worker(Team& team, int id, int threads) : id(id), threads(threads), team_(team) {}

  // Runs task(0) ... task(count - 1) across the team, and returns when all are done. A thread
  // starts on its own contiguous share, which keeps its reads sequential, then helps the others.
  template <class Task>
  void for_each(int64_t count, Task task) {
    Counter* taken = team_.taken[phase_ % 2];
    for (int turn = 0; turn < threads; turn++) {
      const int owner = (id + turn) % threads;
      const int64_t first = ceil_div(count * owner, threads);
      const int64_t share = ceil_div(count * (owner + 1), threads) - first;
      std::atomic<int64_t>& cursor = taken[owner].value;
      while (share && cursor.load(std::memory_order_relaxed) < share) {
        const int64_t next = cursor.fetch_add(1, std::memory_order_relaxed);
        if (next < share) task(first + next);
      }
    }
    team_.taken[++phase_ % 2][id].value.store(0, std::memory_order_relaxed);
    wait_for_team();
  }

  int64_t first_task(int64_t count) const { return ceil_div(count * id, threads); }

  // Memory of this thread's own, until it next asks.
  char* scratch(int64_t bytes) {
    if (scratch_.size() * sizeof(Line) < size_t(bytes)) scratch_.resize(ceil_div(bytes, sizeof(Line)));
    return reinterpret_cast<char*>(scratch_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };

  // OpenMP's own barrier makes a system call each time, and a token passes hundreds.
  void wait_for_team() {
    std::atomic<int64_t>& arrivals = team_.arrivals.value;
    arrivals.fetch_add(1, std::memory_order_acq_rel);
    for (int spins = 0; arrivals.load(std::memory_order_acquire) < phase_ * threads; spins++) {
      if (spins < 2000) spin_hint();
      else sched_yield();  // the thread awaited may need this core
    }
  }

  Team& team_;
  int64_t phase_ = 0;
  std::vector<Line> scratch_;
};
