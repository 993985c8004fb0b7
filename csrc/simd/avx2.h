// The primitives of floats.h for AVX2 with FMA and F16C.
#pragma once

constexpr int kRegisterBytes = 32;
constexpr int kRegisters = 16;
#include "register.h"

// The rows whose 16-bit sums fit the registers together. A row takes two.
constexpr int narrow_sum_rows(int /* bits */) { return 5; }

using Integers = __m256i;
#define X86(name) _mm256_##name
INLINE Integers repeat_16_bytes(const uint8_t* from) { return _mm256_broadcastsi128_si256(read<__m128i>(from)); }
INLINE Integers times_signs(Integers bytes, Integers signs) { return _mm256_sign_epi8(bytes, signs); }
#include "x86.h"

INLINE Reg widen(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE void narrow(Reg x, Half* to) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Ints widen(const int8_t* from) { return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)))); }
INLINE bool any_at_least(Reg a, Reg b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)) != 0; }
