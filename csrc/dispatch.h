// Finds the instruction sets that this CPU runs.
#pragma once

#include <string>
#include <utility>
#include <vector>
#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#include "kernels.h"

namespace saguaro {

extern const Kernels kernels_portable, kernels_avx2, kernels_avx512bw, kernels_avx512, kernels_avx512bf16, kernels_neon;

// The fastest comes first.
inline std::vector<std::pair<std::string, const Kernels*>> supported_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512cd")) {
    const bool has_vnni = __builtin_cpu_supports("avx512vnni");
    if (has_vnni && __builtin_cpu_supports("avx512bf16")) found.emplace_back("avx512bf16", &kernels_avx512bf16);
    if (has_vnni) found.emplace_back("avx512", &kernels_avx512);
    found.emplace_back("avx512bw", &kernels_avx512bw);
  }
  // Every CPU with these two has F16C as well.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.emplace_back("avx2", &kernels_avx2);
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.emplace_back("neon", &kernels_neon);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.emplace_back("neon", &kernels_neon);  // every Arm Mac has the dot product
#endif
  found.emplace_back("portable", &kernels_portable);
  return found;
}

}  // namespace saguaro
