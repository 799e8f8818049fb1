// Whether this CPU can run this library. Built without the instruction set's flags, so any CPU can ask.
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
#ifdef SPANWISE_BF16_DOT
  supported = supported && __builtin_cpu_supports("avx512bf16");
#endif
  return supported;
}
