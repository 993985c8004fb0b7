// The kernels for one instruction set. The build compiles this file once for each, and names the
// primitives (SAGUARO_SIMD_HEADER) and the resulting table (SAGUARO_TABLE).
#include "kernels.h"

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <iterator>
#include <type_traits>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace saguaro {
// Unnamed, so that the linker cannot hand one instruction set's function to another.
namespace {
// clang-format off
#include "simd/floats.h"
#include "kernels/rows.h"
#include "kernels/product.h"
#include "kernels/kv.h"
#include "kernels/attention.h"
#include "kernels/recurrence.h"
#include "kernels/draw.h"
#if defined(__AVX512VNNI__)
#include "kernels/paired.h"
#endif
// clang-format on

constexpr Kernels table_with(Product (*product)(const Encoding&)) {
  return {product,  add,        norm, activate, gate,       add_weighted, rotate_and_store, copy_slot, attend,
          convolve, delta_head, fold, cutoff,   normalizer, draw};
}
}  // namespace

extern const Kernels SAGUARO_TABLE;
const Kernels SAGUARO_TABLE = table_with(product<>);
#if defined(__AVX512VNNI__)
extern const Kernels kernels_avx512bf16;
const Kernels kernels_avx512bf16 = table_with(product_with_paired_bfloat16);
#endif

}  // namespace saguaro
