// The library's entry point: runs a list of kernel calls.
#include "kernels.h"
#include "pool.h"

namespace {

struct Call {
  int64_t kernel;
  int64_t arguments[27];
};

template <class Arguments>
void unpack_and_run(const Call& call, Team& team) {
  static_assert(sizeof(Arguments) <= sizeof call.arguments);
  Arguments arguments;
  std::memcpy(&arguments, call.arguments, sizeof arguments);
  run(arguments, team);
}

// The order of Kernel in kernels/cpu/program.py.
constexpr void (*KERNELS[])(const Call&, Team&) = {
    unpack_and_run<Linear>,     unpack_and_run<Norm>,         unpack_and_run<RotaryAngles>,
    unpack_and_run<Attention>,  unpack_and_run<Sample>,       unpack_and_run<Score>,
    unpack_and_run<ReadMemory>, unpack_and_run<MultiplyAdds>, unpack_and_run<Lookup>,
    unpack_and_run<AddRows>,    unpack_and_run<Route>,        unpack_and_run<MoeCombine>,
    unpack_and_run<LowRank>,
};

void run_call(const void* calls, int index, Team& team) {
  const Call& call = static_cast<const Call*>(calls)[index];
  KERNELS[call.kernel](call, team);
}

}  // namespace

#define EXPORTED extern "C" __attribute__((visibility("default")))

EXPORTED int spanwise_lanes() { return LANES; }

EXPORTED int spanwise_usable_threads(int threads) { return usable_threads(threads); }

EXPORTED void spanwise_run(const void* calls, int count, int threads, ParallelRegion borrowed) {
  run_stages(run_call, calls, count, threads, borrowed);
}
