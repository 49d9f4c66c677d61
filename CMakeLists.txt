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
  ${source}/machine.cpp
  ${source}/memory.cpp
  ${source}/module.cpp
  ${source}/program.cpp
  ${source}/replay.cpp
  ${source}/sampler.cpp
  ${source}/weights.cpp
  ${source}/isa/portable.cpp)

# The same answer in any batch needs the same rounding in every instantiation of a kernel.
target_compile_options(_native PRIVATE -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(HEADRACE_AVX512_FLAGS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mavx512bf16;-mavx512vnni;-mfma"
    CACHE STRING "Flags for the AVX-512 kernels; the tests replace them to emulate it")
  target_sources(_native PRIVATE ${source}/isa/avx2.cpp ${source}/isa/avx512.cpp)
  set_source_files_properties(${source}/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma")
  set_source_files_properties(${source}/isa/avx512.cpp PROPERTIES COMPILE_OPTIONS "${HEADRACE_AVX512_FLAGS}")
endif()

# On Linux this resolves to the libgomp that torch has loaded. On macOS a second OpenMP runtime
# would abort the process, so the kernels run on one thread there.
if(NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
endif()

install(TARGETS _native LIBRARY DESTINATION engine/backends/cpu)
