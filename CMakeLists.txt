# Builds csrc/ once for each instruction set. Without a compiler it builds nothing,
# and the package runs on its portable kernels.
cmake_minimum_required(VERSION 3.20)
project(spanwise LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Threads)
endif()
if(NOT Threads_FOUND OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(WARNING "The native kernels need Linux and a C++ compiler: building without them.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
include(CheckCXXCompilerFlag)

# Sets that differ in one instruction share the objects of the sources that do not use it.
function(add_objects name definitions flags)
  list(TRANSFORM ARGN REPLACE ".+" "csrc/\\0.cpp" OUTPUT_VARIABLE sources)
  add_library(${name} OBJECT ${sources})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_definitions(${name} PRIVATE ${definitions})
  # A multiply-add that the compiler fused in one loop and not in another would break bit-identity.
  target_compile_options(${name} PRIVATE -O2 -ffp-contract=off -fno-exceptions -fno-math-errno ${flags})
  # GCC 12's own AVX-512 headers set off the two warnings left out.
  target_compile_options(${name} PRIVATE -Wall -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  target_link_libraries(${name} PRIVATE Threads::Threads)
endfunction()

function(add_kernel_set name definitions)
  add_objects(${name}_probe "${definitions}" "" supported)
  add_library(${name} MODULE)
  target_link_libraries(${name} PRIVATE ${name}_probe ${ARGN} Threads::Threads)
  install(TARGETS ${name} LIBRARY DESTINATION spanwise/kernels/cpu)
endfunction()

# Adds the plain set, and a second with the dot product of bytes if the compiler knows that.
function(add_family name definition flags dot_name dot_flag)
  add_objects(${name}_shared ${definition} "${flags}"
              bandwidth blocks convolution logits lora pack pool program quantise rowwise)
  add_objects(${name}_floats ${definition} "${flags}" attention linear)
  add_objects(${name}_integers ${definition} "${flags}" integers)
  add_kernel_set(${name} ${definition} ${name}_shared ${name}_floats ${name}_integers)
  check_cxx_compiler_flag(${dot_flag} HAS_${dot_name})
  if(HAS_${dot_name})
    add_objects(${dot_name}_integers "${definition};SPANWISE_BYTE_DOT" "${flags};${dot_flag}" integers)
    add_kernel_set(${dot_name} "${definition};SPANWISE_BYTE_DOT" ${name}_shared ${name}_floats ${dot_name}_integers)
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_family(avx2 SPANWISE_AVX2 "${avx2}" avx2_vnni -mavxvnni)
  add_family(avx512 SPANWISE_AVX512 "${avx512}" avx512_vnni -mavx512vnni)
  check_cxx_compiler_flag(-mavx512bf16 HAS_avx512_bf16)
  if(HAS_avx512_bf16)
    set(definitions SPANWISE_AVX512 SPANWISE_BYTE_DOT SPANWISE_BF16_DOT)
    add_objects(avx512_bf16_floats "${definitions}" "${avx512};-mavx512bf16" attention linear)
    add_kernel_set(avx512_bf16 "${definitions}" avx512_shared avx512_bf16_floats avx512_vnni_integers)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_family(neon SPANWISE_NEON "" neon_dot -march=armv8.2-a+dotprod)
endif()
