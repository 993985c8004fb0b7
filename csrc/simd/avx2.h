// The primitives of floats.h for AVX2 with FMA and F16C.
#pragma once

constexpr int kRegisterBytes = 32;
constexpr int kRegisters = 16;
#include "register.h"

INLINE Reg fused(Reg a, Reg b, Reg c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Reg widen(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE void narrow(Reg x, Half* to) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE bool any_at_least(Reg a, Reg b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)) != 0; }

// The integer weights of one block of one panel. Unpacked they would fill every register, so they stay in
// memory, and a few rows share each load.
template <int Bits, int Block>
struct Codes {
  // Products are summed in 16 bits, which hold 16 of a byte times a nibble: 16 * 255 * 8, or 16 * 15 * 127.
  // So against 8-bit weights an input comes as two nibbles.
  static constexpr int kPlanes = Bits / 4;
  static constexpr int kRows = 4 / kPlanes;
  const uint8_t* bytes;

  INLINE void load(const uint8_t* from) { bytes = from; }

  static INLINE __m256i group(const uint8_t* bytes, int i, int half) {
    if constexpr (Bits == 8) return read<__m256i>(bytes + 64 * i + 32 * half);
    const __m256i both = read<__m256i>(bytes + 64 * (i / 2) + 32 * half);
    return _mm256_and_si256(i % 2 ? _mm256_srli_epi32(both, 4) : both, _mm256_set1_epi8(15));
  }

  template <int R, typename Inputs>
  INLINE void dot(const Inputs* rows, Floats* out) const {
    // The empty statements keep the compiler from working ahead, for which it has no registers.
    const uint8_t* from = bytes;
    asm volatile("" : "+r"(from));
    __m256i sums[R][kPlanes][2] = {};
    UNROLL for (int i = 0; i < Block / 4; ++i) {
      const __m256i w[2] = {group(from, i, 0), group(from, i, 1)};
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
          const __m256i x = _mm256_set1_epi32(read<int32_t>(rows[r].values + plane * Block + 4 * i));
          UNROLL for (int half = 0; half < 2; ++half) {
            __m256i sum = _mm256_add_epi16(sums[r][plane][half], _mm256_maddubs_epi16(w[half], x));
            asm volatile("" : "+x"(sum));
            sums[r][plane][half] = sum;
          }
        }
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int half = 0; half < 2; ++half) {
        __m256i sum = _mm256_set1_epi32(rows[r].correction);
        UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
          sum = _mm256_add_epi32(sum, _mm256_madd_epi16(sums[r][plane][half], _mm256_set1_epi16(1 << 4 * plane)));
        }
        out[r].part[half] = _mm256_cvtepi32_ps(sum);
      }
    }
  }
};
