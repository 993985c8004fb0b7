// The primitives of floats.h for any CPU, in the compiler's generic vectors.
#pragma once

constexpr int kRegisterBytes = 16;
constexpr int kRegisters = 16;  // as SSE2 has
#include "register.h"

using HalfReg = Half __attribute__((vector_size(kRegisterBytes / 2)));

// Two roundings, since a software fused multiply-add would be many times slower.
INLINE Reg fused(Reg a, Reg b, Reg c) { return a * b + c; }

INLINE Reg widen(const Half* from) {
  const Words bits = __builtin_convertvector(read<HalfReg>(from), Words);
  const Words magnitude = (bits & 0x7fff) << 13;
  // The factor moves the exponent's bias from 15 to 127, for subnormals too.
  const Words finite = Words(Reg(magnitude) * 0x1p112f);
  const Words special = Words(magnitude >= (0x7c00u << 13)) & 0x7f800000;
  return Reg(finite | special | (bits & 0x8000) << 16);
}

// Rounds to nearest even. The caller has clamped x to the finite range of float16.
INLINE void narrow(Reg x, Half* to) {
  const Words magnitude = Words(x) & 0x7fffffff;
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Adding 0.5 leaves multiples of 2^-24, the subnormal step, in the low bits.
  const Words subnormal = Words(Reg(magnitude) + 0.5f) - 0x3f000000;
  const Words finite = magnitude < (113u << 23) ? subnormal : normal;
  const Words bits = magnitude > 0x7f800000 ? Words{} + 0x7e00 : finite;
  write(to, __builtin_convertvector(bits | (Words(x) >> 16 & 0x8000), HalfReg));
}

INLINE bool any_at_least(Reg a, Reg b) {
  const Ints mask = a >= b;
  return mask[0] | mask[1] | mask[2] | mask[3];
}

// The integer weights of one block of one panel, unpacked once for all rows.
template <int Bits, int Block>
struct Codes {
  static constexpr int kPlanes = 1, kRows = 1;
  int16_t weight[kLanes][Block];

  INLINE void load(const uint8_t* from) {
    for (int lane = 0; lane < kLanes; ++lane) {
      UNROLL for (int input = 0; input < Block; ++input) { weight[lane][input] = code_at<Bits>(from, lane, input); }
    }
  }

  template <int R, typename Inputs>
  INLINE void dot(const Inputs* row, Floats* out) const {
    int16_t wide[Block];
    for (int input = 0; input < Block; ++input) wide[input] = row->values[input];
    for (int lane = 0; lane < kLanes; ++lane) {
      int32_t sum = row->correction;
      _Pragma("GCC unroll 1") for (int input = 0; input < Block; ++input) { sum += weight[lane][input] * wide[input]; }
      out->part[lane / kRegisterLanes][lane % kRegisterLanes] = float(sum);
    }
  }
};
