# The native CPU backend. It is not built against torch: Python passes it plain buffers.
cmake_minimum_required(VERSION 3.18)
project(headrace LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(source engine/backends/cpu/csrc)
nanobind_add_module(_native NOMINSIZE
  ${source}/batch.cpp
  ${source}/cache.cpp
  ${source}/lora.cpp
  ${source}/machine.cpp
  ${source}/memory.cpp
  ${source}/module.cpp
  ${source}/operations/attention.cpp
  ${source}/operations/elementwise.cpp
  ${source}/operations/experts.cpp
  ${source}/operations/latent.cpp
  ${source}/operations/linear.cpp
  ${source}/operations/positions.cpp
  ${source}/operations/recurrent.cpp
  ${source}/operations/route.cpp
  ${source}/operations/sparse.cpp
  ${source}/operations/streams.cpp
  ${source}/program.cpp
  ${source}/program_module.cpp
  ${source}/replay.cpp
  ${source}/sampler.cpp
  ${source}/slab_module.cpp
  ${source}/slab_part.cpp
  ${source}/slab_weights.cpp
  ${source}/thread_pool.cpp
  ${source}/weights.cpp
  ${source}/isa/portable.cpp)

# The same answer in any batch needs the same rounding in every instantiation of a kernel.
target_compile_options(_native PRIVATE -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  set(avx512vnni_flags ${avx512_flags} -mavx512vnni)
  set(avx512bf16_flags ${avx512vnni_flags} -mavx512bf16)
  if(HEADRACE_AVX512_EMULATION) # a folder with a stand-in for immintrin.h, from the tests
    set(avx512_flags ${avx2_flags} -O2 -Wno-psabi -I${HEADRACE_AVX512_EMULATION})
    set(avx512vnni_flags ${avx512_flags})
    set(avx512bf16_flags ${avx512_flags})
    target_compile_definitions(_native PRIVATE HEADRACE_EMULATE_AVX512)
  endif()
  set(amx_flags ${avx512bf16_flags})
  target_sources(_native PRIVATE ${source}/amx_set.cpp)
  foreach(isa amx avx2 avx512 avx512vnni avx512bf16)
    target_sources(_native PRIVATE ${source}/isa/${isa}.cpp)
    set_source_files_properties(${source}/isa/${isa}.cpp PROPERTIES COMPILE_OPTIONS "${${isa}_flags}")
  endforeach()
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(dotprod_flags -march=armv8.2-a+dotprod)
  set(i8mm_flags -march=armv8.2-a+dotprod+i8mm+bf16)
  target_sources(_native PRIVATE ${source}/arm_features.cpp)
  # GCC would move loads ahead until the sums spill, which it never does on x86.
  target_compile_options(_native PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  foreach(isa dotprod i8mm)
    target_sources(_native PRIVATE ${source}/isa/${isa}.cpp)
    set_source_files_properties(${source}/isa/${isa}.cpp PROPERTIES COMPILE_OPTIONS "${${isa}_flags}")
  endforeach()
endif()

# On Linux this resolves to the libgomp that torch has loaded. On macOS a second OpenMP runtime
# would abort the process, so the kernels start threads of their own there.
find_package(Threads REQUIRED)
target_link_libraries(_native PRIVATE Threads::Threads)
if(NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
endif()

install(TARGETS _native LIBRARY DESTINATION headrace/engine/backends/cpu)
