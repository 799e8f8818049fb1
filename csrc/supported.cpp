// Whether this CPU can run this library. Built without the instruction set's flags, so any CPU can ask.
#ifdef __aarch64__
#include <sys/auxv.h>
#else
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

extern "C" __attribute__((visibility("default"))) int spanwise_supported() {
  bool supported = true;
#if defined(SPANWISE_AVX2) || defined(SPANWISE_AVX512)
  // Every CPU with these two has F16C, which older compilers cannot ask about.
  supported = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#endif
#ifdef SPANWISE_AVX512
  supported = supported && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
#if defined(SPANWISE_BYTE_DOT) && defined(SPANWISE_AVX512)
  supported = supported && __builtin_cpu_supports("avx512vnni");
#elif defined(SPANWISE_BYTE_DOT) && defined(SPANWISE_AVX2)
  unsigned features = 0, others;
  __get_cpuid_count(7, 1, &features, &others, &others, &others);
  supported = supported && features >> 4 & 1;  // AVX-VNNI
#elif defined(SPANWISE_BYTE_DOT)
  supported = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
#ifdef SPANWISE_BF16_DOT
  supported = supported && __builtin_cpu_supports("avx512bf16");
#endif
#ifdef SPANWISE_AMX
  unsigned tiles = 0, unused;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &tiles);
  constexpr unsigned BFLOAT16_TILE_AND_INT8 = 1 << 22 | 3 << 24;
  constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;  // Linux 5.16 and later grant it to a process that asks
  supported = supported && !(~tiles & BFLOAT16_TILE_AND_INT8) && !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
#endif
  return supported;
}
