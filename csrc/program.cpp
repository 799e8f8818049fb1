// The library's entry point: runs a list of kernel calls.
#include "kernels.h"
#include "pool.h"

namespace {

struct Call {
  int64_t kernel;
  int64_t arguments[39];
};

template <class Arguments>
void unpack_and_run(const Call& call, Team& team) {
  static_assert(sizeof(Arguments) <= sizeof call.arguments);
  Arguments arguments;
  std::memcpy(&arguments, call.arguments, sizeof arguments);
  run(arguments, team);
}

#define ENUM(Name, ...)
#define STRUCT(Name, ...)
#define KERNEL(Name, ...) unpack_and_run<Name>,
constexpr void (*KERNELS[])(const Call&, Team&) = {
#include "declarations.h"
};

#define ENUM(Name, ...) "enum " #Name " " #__VA_ARGS__ "\n"
#define STRUCT(Name, ...) "struct " #Name " " #__VA_ARGS__ "\n"
#define KERNEL(Name, ...) "kernel " #Name " int64_t rows; " #__VA_ARGS__ "\n"
constexpr const char* SCHEMA =
#include "declarations.h"
    ;

void run_call(const void* calls, int index, Team& team) {
  const Call& call = static_cast<const Call*>(calls)[index];
  KERNELS[call.kernel](call, team);
}

}  // namespace

#define EXPORTED extern "C" __attribute__((visibility("default")))

EXPORTED const char* spanwise_schema() { return SCHEMA; }

EXPORTED int spanwise_lanes() { return LANES; }

EXPORTED int spanwise_usable_threads(int threads) { return usable_threads(threads); }

// Runs the calls on this thread, and adds up how that many threads would have shared them.
EXPORTED void spanwise_count_tasks(const void* calls, int count, int threads, TaskCounts* counts) {
  Team team(counts, threads);
  for (int index = 0; index < count; index++) run_call(calls, index, team);
}

EXPORTED void spanwise_run(const void* calls, int count, int threads, ParallelRegion borrowed) {
  run_stages(run_call, calls, count, threads, borrowed);
}
