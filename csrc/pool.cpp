#include "pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <mutex>
#include <new>
#include <vector>

namespace {

constexpr int64_t MILLISECOND = 1'000'000;
constexpr int SPINS = 2000;                      // before a waiting thread offers its core to others
constexpr int PATIENCE = 32;                     // spins before the calling thread looks at every share
constexpr int64_t IDLE_TIME = 1 * MILLISECOND;  // before a helper sleeps: longer than Python takes between two tokens

int64_t now(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

void pause_briefly(int64_t spins) { spins < SPINS ? spin_hint() : void(sched_yield()); }

// A thread that loses its core while it holds a task stalls the whole team for a time slice, which is worse than not
// having that thread. So each report of a shared core benches one helper, for longer each time that it recurs.
class Bench {
  static constexpr int64_t SHORTEST = 25 * MILLISECOND, LONGEST = 2000 * MILLISECOND, PROBATION = 150 * MILLISECOND;

 public:
  void report_shared_core() { reports_.fetch_add(1, std::memory_order_relaxed); }

  int usable(int threads) const { return std::max(1, threads - benched_.load(std::memory_order_relaxed)); }

  // Only the thread whose turn it is calls this.
  int update(int threads) {
    const int benched = benched_, reports = reports_.load(std::memory_order_relaxed) ? reports_.exchange(0) : 0;
    if (reports && benched < threads - 1) {
      term_ = now() < returned_ + PROBATION ? std::min(4 * term_, LONGEST) : benched ? term_ : SHORTEST;
      benched_ = std::min(benched + reports, threads - 1), until_ = now() + term_, returned_ = 0;
    } else if (benched && now() > until_) {
      benched_ = std::min(benched, threads - 1) - 1, returned_ = now(), until_ = returned_ + 2 * SHORTEST;
    }
    return usable(threads);
  }

 private:
  std::atomic<int> reports_{0}, benched_{0};
  int64_t term_ = SHORTEST, until_ = 0, returned_ = 0;
};

// Compares a thread's CPU time with the time for which it wanted a core.
class CoreWatch {
  // Two threads that wait for each other are slower than one once either loses about a third of its time.
  static constexpr int64_t WINDOW = 40 * MILLISECOND, MAX_LOST = 12 * MILLISECOND;

 public:
  void start() { wall_mark_ = now(), cpu_mark_ = now(CLOCK_THREAD_CPUTIME_ID); }

  void stop(Bench& bench) {
    const int64_t wall_before = wall_mark_, cpu_before = cpu_mark_;
    start();
    wall_ += wall_mark_ - wall_before;
    lost_ += (wall_mark_ - wall_before) - (cpu_mark_ - cpu_before);
    if (lost_ > MAX_LOST) bench.report_shared_core();
    if (lost_ > MAX_LOST || wall_ > WINDOW) wall_ = lost_ = 0;
  }

  // Reading the CPU time is a system call, so this seldom does.
  void check(Bench& bench) {
    if (now() - wall_mark_ > MAX_LOST / 2) stop(bench);
  }

  // For time spent spinning, which the CPU clock counts as work.
  void add_lost(int64_t time) { lost_ += time; }

 private:
  int64_t wall_ = 0, lost_ = 0, wall_mark_ = 0, cpu_mark_ = 0;
};

thread_local CoreWatch watch;

struct Pool {
  std::mutex turn;
  Board own, borrowed;
  Bench bench;
  int helpers = 0;
};

// It is made at first use, since loading the library must run no instruction that the CPU may lack, and never freed,
// since helpers outlive the program's destructors. A forked child has none of the threads, so it starts anew.
Pool& pool() {
  static Pool* const only = [] {
    static Pool* const made = new Pool;
    pthread_atfork(nullptr, nullptr, [] { new (made) Pool; });
    return made;
  }();
  return *only;
}

void* serve(void* argument) {
  const int id = reinterpret_cast<intptr_t>(argument);
  Board& board = pool().own;
  std::atomic<uint32_t>& asleep = board.shares[id].asleep;
  CoreWatch own;
  while (true) {
    own.start();
    for (int64_t spins = 0, idle_since = now(); spins < SPINS || now() - idle_since < IDLE_TIME; spins++) {
      if (board.help(id)) own.check(pool().bench), spins = 0, idle_since = now();
      else pause_briefly(spins);
    }
    own.stop(pool().bench);
    // A job that is dealt just now may not wake it. The others then take its share, and the next job does.
    asleep.store(1);
    while (asleep.load()) syscall(SYS_futex, &asleep, FUTEX_WAIT_PRIVATE, 1, nullptr);
  }
}

// If the system refuses a thread, the others take its share.
void start_helpers(int count) {
  if (pool().helpers >= count) return;
  sigset_t all, before;  // signals are for the program's own threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  while (pool().helpers < count) {
    pthread_t thread;
    if (pthread_create(&thread, nullptr, serve, reinterpret_cast<void*>(intptr_t(++pool().helpers)))) continue;
    pthread_setname_np(thread, "spanwise-kernel");
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

struct Run {
  Stage stage;
  const void* program;
  int count, threads;
  pthread_t leader = pthread_self();
  std::atomic<int> joined{0};
  std::atomic<int64_t> ended{0};  // when

  void lead(Board& board, int most) {
    for (int index = 0; index < count; index++) {
      Team team(&board, std::min(most, pool().bench.update(threads)));
      stage(program, index, team);
      watch.check(pool().bench);
    }
  }

  void take_part_in_region() {
    if (pthread_equal(pthread_self(), leader)) {
      lead(pool().borrowed, pool().bench.usable(threads));
      ended.store(now(), std::memory_order_release);
      return;
    }
    watch.start();
    const int id = ++joined;
    for (int64_t spins = 0; !ended.load(std::memory_order_acquire); spins++)
      pool().borrowed.help(id) ? void(spins = 0) : pause_briefly(spins);
    watch.stop(pool().bench);
  }
};

}  // namespace

bool Board::help(int id) {
  Share& share = shares[id];
  Tasks first;
  if (!share.claim(first)) return false;
  Claims claims(*this, id, share.threads, first);
  share.work(share.body, claims);
  helped.fetch_add(claims.count, std::memory_order_release);
  return true;
}

void Team::deal(int64_t count, void (*work)(const void*, Claims&), const void* body) {
  const int threads = std::min<int64_t>(count, this->threads);
  board_->helped.store(0, std::memory_order_relaxed);
  for (int id = threads - 1; id >= 0; id--) {
    Share& share = board_->shares[id];
    const uint64_t first = ceil_div(count * id, threads), end = ceil_div(count * (id + 1), threads);
    share.threads = threads, share.work = work, share.body = body;
    share.range.store(end << 32 | (id ? first : 1), std::memory_order_release);  // task 0 is this thread's
    if (share.asleep.load(std::memory_order_relaxed) && share.asleep.exchange(0))
      syscall(SYS_futex, &share.asleep, FUTEX_WAKE_PRIVATE, 1);
  }
  Claims claims(*board_, 0, threads, {0, 1});
  work(body, claims);
  for (int64_t spins = 0; board_->helped.load(std::memory_order_acquire) < count - claims.count; spins++) {
    // Claims may not reach the share of a thread that is asleep or descheduled.
    for (int id = 1; spins == PATIENCE && id < threads; id++) board_->help(id);
    pause_briefly(spins);
  }
}

char* scratch(int64_t bytes, bool outer) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> both[2];
  std::vector<Line>& lines = both[outer];
  if (lines.size() * sizeof(Line) < size_t(bytes)) lines.resize(ceil_div(bytes, sizeof(Line)));
  return reinterpret_cast<char*>(lines.data());
}

int usable_threads(int threads) { return pool().bench.usable(threads); }

void run_stages(Stage stage, const void* program, int count, int threads, ParallelRegion borrowed) {
  if (threads <= 1) {
    Team alone = Team::alone();
    for (int index = 0; index < count; index++) stage(program, index, alone);
    return;
  }
  const std::lock_guard<std::mutex> turn(pool().turn);
  Run run{stage, program, count, std::min(threads, MAX_THREADS)};
  watch.start();
  if (!borrowed) {
    start_helpers(run.threads - 1);
    run.lead(pool().own, run.threads);
  } else if (const int usable = pool().bench.update(run.threads); usable > 1) {
    borrowed([](void* own) { static_cast<Run*>(own)->take_part_in_region(); }, &run, usable, 0);
    watch.add_lost(now() - run.ended);  // OpenMP waits for all its threads
  } else {
    run.lead(pool().borrowed, 1);
  }
  watch.stop(pool().bench);
}
