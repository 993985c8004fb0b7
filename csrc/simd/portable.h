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

INLINE Ints widen(const int8_t* from) { return Ints{from[0], from[1], from[2], from[3]}; }

// These loops are not inlined, which keeps the build short.
NOT_INLINE Words look_up(const uint8_t* table, Words indices) {
  uint8_t bytes[kRegisterBytes];
  write(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return read<Words>(bytes);
}

INLINE Ints add_pairs(Ints sums, Words pairs, const int16_t* two) {
  return sums + Ints(pairs & 0xffff) * two[0] + Ints(pairs >> 16) * two[1];
}

// Adds one row's products with some groups of codes. A product of two bytes fits 16 bits.
NOT_INLINE void add_groups(const Columns<Words>* codes, int groups, const int8_t* values, Ints* sums) {
  using Shorts = int16_t __attribute__((vector_size(kRegisterBytes)));
  for (int group = 0; group < groups; ++group, values += 4) {
    for (int odd = 0; odd < 2; ++odd) {
      const Shorts x = Shorts((uint16_t(values[odd]) | uint32_t(values[odd + 2]) << 16) + Words{});
      UNROLL for (int c = 0; c < kColumns; ++c) {
        const Words products = Words(Shorts(codes[group][c] >> 8 * odd & 0x00ff00ff) * x);
        sums[c] += (Ints(products << 16) >> 16) + (Ints(products) >> 16);
      }
    }
  }
}

template <int Bits>
struct Dot {
  static constexpr int kRows = 1, kBias = 0;

  static INLINE Words operand(Words codes) { return codes; }

  template <int Groups, int R>
  static INLINE void add(auto codes, const int8_t* values, size_t, Columns<Ints>* sums) {
    Columns<Words> groups[Groups];
    UNROLL for (int group = 0; group < Groups; ++group) {
      UNROLL for (int c = 0; c < kColumns; ++c) groups[group][c] = codes(group, c);
    }
    add_groups(groups, Groups, values, *sums);
  }
};
