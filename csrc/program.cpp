// The library's entry point: runs a list of kernel calls in one OpenMP region.
#include <omp.h>

#include "kernels.h"

namespace {

struct Call {
  int64_t kernel;
  int64_t arguments[27];
};

template <class Arguments>
void unpack_and_run(const Call& call, Worker& worker) {
  static_assert(sizeof(Arguments) <= sizeof call.arguments);
  Arguments arguments;
  std::memcpy(&arguments, call.arguments, sizeof arguments);
  run(arguments, worker);
}

// The order of Kernel in kernels/cpu/program.py.
constexpr void (*KERNELS[])(const Call&, Worker&) = {
    unpack_and_run<Linear>,     unpack_and_run<Norm>,         unpack_and_run<RotaryAngles>,
    unpack_and_run<Attention>,  unpack_and_run<Sample>,       unpack_and_run<Score>,
    unpack_and_run<ReadMemory>, unpack_and_run<MultiplyAdds>, unpack_and_run<Lookup>,
    unpack_and_run<AddRows>,    unpack_and_run<Route>,        unpack_and_run<Blend>,
    unpack_and_run<LowRank>,
};

}  // namespace

extern "C" __attribute__((visibility("default"))) int spanwise_lanes() { return LANES; }

extern "C" __attribute__((visibility("default"))) void spanwise_run(const void* calls, int count, int threads) {
  Team team;
#pragma omp parallel num_threads(std::min(threads, Team::MOST_THREADS))
  {
    Worker worker(team, omp_get_thread_num(), omp_get_num_threads());
    for (int index = 0; index < count; index++) {
      const Call& call = static_cast<const Call*>(calls)[index];
      KERNELS[call.kernel](call, worker);
    }
  }
}
