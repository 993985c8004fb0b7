// The primitives of floats.h for AVX2 with FMA and F16C.
#pragma once

constexpr int kRegisterBytes = 32;
// Logical vectors that a kernel may keep as running sums: 12 of the 16 registers.
constexpr int kAccumulators = 6;
#include "register.h"

INLINE Reg fused(Reg a, Reg b, Reg c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Reg widen(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE void narrow(Reg x, Half* to) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE bool any_at_least(Reg a, Reg b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)) != 0; }

// The integer weights of one block of one panel, unpacked once for all rows.
template <int Bits, int Block>
struct Codes {
  __m256i group[Block / 4][2];

  INLINE void load(const uint8_t* from) {
    UNROLL for (int i = 0; i < Block * Bits / 32; ++i) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const __m256i bytes = read<__m256i>(from + 64 * i + 32 * half);
        if constexpr (Bits == 8) {
          group[i][half] = _mm256_xor_si256(bytes, _mm256_set1_epi8(-128));
        } else {
          const __m256i low = _mm256_set1_epi8(15);
          group[2 * i][half] = _mm256_and_si256(bytes, low);
          group[2 * i + 1][half] = _mm256_and_si256(_mm256_srli_epi32(bytes, 4), low);
        }
      }
    }
  }

  // Each lane's sum of weight times input. `correction` undoes the codes' zero point.
  INLINE void dot(const int8_t* inputs, int32_t correction, Reg* out) const {
    const __m256i ones = _mm256_set1_epi16(1);
    __m256i sum[2] = {};
    UNROLL for (int i = 0; i < Block / 4; ++i) {
      const __m256i x = _mm256_set1_epi32(read<int32_t>(inputs + 4 * i));
      UNROLL for (int half = 0; half < 2; ++half) {
        const __m256i w = group[i][half];
        if constexpr (Bits == 8) {
          // Two products of 255 * 127 would saturate 16 bits; with the sign moved, 128 * 127 fit.
          const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
          sum[half] = _mm256_add_epi32(sum[half], _mm256_madd_epi16(pairs, ones));
        } else {
          // A 16-bit lane gathers at most 16 products of 15 * 127, which fit.
          sum[half] = _mm256_add_epi16(sum[half], _mm256_maddubs_epi16(w, x));
        }
      }
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      if constexpr (Bits == 4) {
        sum[half] = _mm256_add_epi32(_mm256_madd_epi16(sum[half], ones), _mm256_set1_epi32(correction));
      }
      out[half] = _mm256_cvtepi32_ps(sum[half]);
    }
  }
};
