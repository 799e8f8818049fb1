# Builds csrc/ once for each instruction set. Without a compiler or OpenMP it builds nothing,
# and the package runs on its portable kernels.
cmake_minimum_required(VERSION 3.20)
project(spanwise LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(NOT OpenMP_CXX_FOUND OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(WARNING "The native kernels need Linux and a C++ compiler with OpenMP: building without them.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
include(CheckCXXCompilerFlag)

function(add_kernel_set name definitions flags)
  add_library(${name}_probe OBJECT csrc/supported.cpp)
  set_target_properties(${name}_probe PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_definitions(${name}_probe PRIVATE ${definitions})

  add_library(${name} MODULE
    csrc/attention.cpp csrc/ceilings.cpp csrc/linear.cpp csrc/program.cpp csrc/rowwise.cpp csrc/vocabulary.cpp)
  target_compile_definitions(${name} PRIVATE ${definitions})
  # A multiply-add that the compiler fused in one loop and not in another would break bit-identity.
  target_compile_options(${name} PRIVATE -O2 -ffp-contract=off -fno-exceptions -fno-math-errno -Wall ${flags})
  target_link_libraries(${name} PRIVATE ${name}_probe OpenMP::OpenMP_CXX)
  install(TARGETS ${name} LIBRARY DESTINATION spanwise/kernels/cpu)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernel_set(avx2 SPANWISE_AVX2 "${avx2}")
  add_kernel_set(avx512 SPANWISE_AVX512 "${avx512}")
  check_cxx_compiler_flag(-mavx512bf16 HAS_AVX512_BF16)
  if(HAS_AVX512_BF16)
    add_kernel_set(avx512_bf16 "SPANWISE_AVX512;SPANWISE_BF16_DOT" "${avx512};-mavx512bf16")
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernel_set(neon SPANWISE_NEON "")
endif()
