// The primitives of floats.h for AVX-512 with VNNI.
#pragma once

constexpr int kRegisterBytes = 64;
constexpr int kRegisters = 32;
#include "register.h"

INLINE Reg fused(Reg a, Reg b, Reg c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Reg widen(const Half* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
INLINE void narrow(Reg x, Half* to) { write(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE bool any_at_least(Reg a, Reg b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ) != 0; }

// The integer weights of one block of one panel, unpacked once for all rows.
template <int Bits, int Block>
struct Codes {
  static constexpr int kPlanes = 1, kRows = 1;
  __m512i group[Block / 4];

  INLINE void load(const uint8_t* from) {
    UNROLL for (int i = 0; i < Block * Bits / 32; ++i) {
      const __m512i bytes = read<__m512i>(from + 64 * i);
      if constexpr (Bits == 8) {
        group[i] = bytes;
      } else {
        const __m512i low = _mm512_set1_epi8(15);
        group[2 * i] = _mm512_and_si512(bytes, low);
        group[2 * i + 1] = _mm512_and_si512(_mm512_srli_epi32(bytes, 4), low);
      }
    }
  }

  template <int R, typename Inputs>
  INLINE void dot(const Inputs* row, Floats* out) const {
    __m512i sum = _mm512_set1_epi32(row->correction);
    UNROLL for (int i = 0; i < Block / 4; ++i) {
      sum = _mm512_dpbusd_epi32(sum, group[i], _mm512_set1_epi32(read<int32_t>(row->values + 4 * i)));
    }
    out->part[0] = _mm512_cvtepi32_ps(sum);
  }
};
