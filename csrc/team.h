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

  // Runs tasks as thread `id`, if its share still has one.
  bool help(int id);
};

// The tasks that one thread takes: its own share, then what is left of the next ones'. It gives up at a few in a row
// that are done, or every thread would read every other's counter after each kernel.
class Claims {
  static constexpr int MAX_MISSES = 3;

 public:
  int64_t task, count = 1;

  Claims(Board& board, int id, int threads, Tasks held) : task(held.first), board_(board), id_(id), threads_(threads), held_(held) {}

  bool next() {
    if (++task < held_.end) return ++count;
    for (int misses = 0; turn_ < threads_ && misses < MAX_MISSES; turn_++, misses++)
      if (board_.shares[id_ + turn_ - (id_ + turn_ < threads_ ? 0 : threads_)].claim(held_)) return task = held_.first, ++count;
    return false;
  }

 private:
  Board& board_;
  const int id_, threads_;
  Tasks held_;
  int turn_ = 0;
};

// How a program would be shared out. A job is one call of for_each, and it ends in a barrier if it has several threads.
struct TaskCounts {
  int64_t jobs, barriers, tasks, shares;  // the last two are totals over the jobs with a barrier
};

class Team {
  static constexpr int64_t BYTES_A_THREAD = 16 << 10;  // less takes no longer than handing it over

 public:
  const int threads;

  Team(Board* board, int threads) : threads(threads), board_(board) {}

  // A team that only counts: it deals out nothing, and runs every task on the calling thread.
  Team(TaskCounts* counts, int threads) : threads(threads), counts_(counts) {}

  static Team alone() { return Team(static_cast<Board*>(nullptr), 1); }

  // As many of its threads as are worth having for work that touches this many bytes.
  Team sized_for(int64_t bytes) const { return Team(*this, std::clamp<int64_t>(bytes / BYTES_A_THREAD, 1, threads)); }

  // Runs task(0) ... task(count - 1) across the team, and returns when all are done.
  template <class Task>
  void for_each(int64_t count, Task task) {
    for_each(count, [](int64_t) { return 0; }, [=](int, int64_t index) { task(index); });
  }

  // The same, where each thread that takes part first calls state = setup(its first index), then task(state, index).
  // The job does not end before every state is destroyed.
  template <class Setup, class Task>
  void for_each(int64_t count, Setup setup, Task task) {
    if (count <= 0) return;
    const int64_t shares = std::min<int64_t>(count, threads);
    if (counts_) counts_->jobs++;
    if (counts_ && shares > 1) counts_->barriers++, counts_->tasks += count, counts_->shares += shares;
    if (counts_ || shares == 1) {
      auto state = setup(0);
      for (int64_t index = 0; index < count; index++) task(state, index);
      return;
    }
    const auto body = [=](Claims& claims) {
      auto state = setup(claims.task);
      do task(state, claims.task);
      while (claims.next());
    };
    deal(count, [](const void* own, Claims& claims) { (*static_cast<decltype(&body)>(own))(claims); }, &body);
  }

 private:
  Team(const Team& whole, int threads) : threads(threads), board_(whole.board_), counts_(whole.counts_) {}

  void deal(int64_t count, void (*work)(const void*, Claims&), const void* body);

  Board* const board_ = nullptr;
  TaskCounts* const counts_ = nullptr;
};

// Memory of the calling thread's own, until it next asks. A kernel that runs another within a task takes the `outer` one.
char* scratch(int64_t bytes, bool outer = false);
