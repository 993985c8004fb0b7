cmake_minimum_required(VERSION 3.18)
project(saguaro LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR
    "Saguaro's kernels need a C++20 compiler, and none was found. Install one, then try again:\n"
    "  Debian, Ubuntu: sudo apt install g++\n"
    "  Fedora: sudo dnf install gcc-c++\n"
    "  macOS: xcode-select --install\n")
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# The compiler may not fuse or reorder float operations: that would break batch invariance.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wno-psabi)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE csrc/module.cpp csrc/pool.cpp csrc/program.cpp csrc/mixers.cpp csrc/experts.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# One kernel source, compiled for each instruction set. csrc/dispatch.h picks one at run time.
function(add_kernels isa header)
  add_library(kernels_${isa} OBJECT csrc/kernels.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE SAGUARO_SIMD_HEADER="${header}" SAGUARO_TABLE=kernels_${isa})
  target_compile_options(kernels_${isa} PRIVATE ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${isa})
endfunction()

add_kernels(portable portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 wrongly warns of its own AVX-512 intrinsics.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512cd -mavx512dq -mavx512vl -Wno-uninitialized
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_kernels(avx2 avx2.h ${avx2})
  add_kernels(avx512bw avx512.h ${avx512})
  add_kernels(avx512 avx512.h ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon neon.h -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION saguaro/ops)
