// The primitives of floats.h for AVX-512. It is compiled with and without VNNI.
#pragma once

constexpr int kRegisterBytes = 64;
constexpr int kRegisters = 32;
#include "register.h"

// Without VNNI, the rows whose 16-bit sums fit the registers beside the unpacked codes.
constexpr int narrow_sum_rows(int bits) { return bits <= 4 ? 4 : 2; }

using Integers = __m512i;
#define X86(name) _mm512_##name
INLINE Integers repeat_16_bytes(const uint8_t* from) { return _mm512_maskz_broadcast_i32x4(-1, read<__m128i>(from)); }
// Here a zero counts as positive.
INLINE Integers times_signs(Integers bytes, Integers signs) {
  return _mm512_mask_sub_epi8(bytes, _mm512_movepi8_mask(signs), Integers{}, bytes);
}
#include "x86.h"

INLINE Reg widen(const Half* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
INLINE void narrow(Reg x, Half* to) { write(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Ints widen(const int8_t* from) { return Ints(_mm512_cvtepi8_epi32(read<__m128i>(from))); }
INLINE bool any_at_least(Reg a, Reg b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ) != 0; }

// These two need AVX512_BF16. They are assembly so that the compiler uses that extension nowhere else.
INLINE void narrow_to_bfloat16(Reg x, uint8_t* to) {
  __m256i halves;
  asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(x));
  write(to, halves);
}
INLINE Reg add_bfloat16_pairs(Reg sums, Words weights, Words values) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(values));
  return sums;
}
