// The primitives of floats.h for 64-bit Arm with the dot-product extension.
#pragma once

constexpr int kRegisterBytes = 16;
constexpr int kRegisters = 32;
#include "register.h"

INLINE Reg fused(Reg a, Reg b, Reg c) { return Reg(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b))); }
INLINE Reg widen(const Half* from) { return Reg(vcvt_f32_f16(read<float16x4_t>(from))); }
INLINE void narrow(Reg x, Half* to) { write(to, vcvt_f16_f32(float32x4_t(x))); }
INLINE bool any_at_least(Reg a, Reg b) { return vmaxvq_u32(uint32x4_t(a >= b)) != 0; }

INLINE Ints widen(const int8_t* from) {
  return Ints(vmovl_s16(vget_low_s16(vmovl_s8(int8x8_t(vdup_n_s32(read<int32_t>(from)))))));
}

INLINE Words look_up(const uint8_t* table, Words indices) {
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}

INLINE Ints add_pairs(Ints sums, Words pairs, const int16_t* two) {
  return sums + Ints(pairs & 0xffff) * two[0] + Ints(pairs >> 16) * two[1];
}

template <int Bits>
struct Dot {
  // sdot takes signed bytes on both sides.
  static constexpr int kRows = 2, kBias = Bits == 8 ? 128 : 0;

  static INLINE Words operand(Words codes) { return codes ^ kBias * 0x01010101u; }

  template <int Groups, int R>
  static INLINE void add(auto codes, const int8_t* values, size_t row_bytes, Columns<Ints>* sums) {
    UNROLL for (int group = 0; group < Groups; group += 4) {
      UNROLL for (int c = 0; c < kColumns; ++c) {
        int8x16_t weights[4];
        UNROLL for (int i = 0; i < 4; ++i) weights[i] = int8x16_t(codes(group + i, c));
        UNROLL for (int r = 0; r < R; ++r) {
          const int8x16_t x = vld1q_s8(values + r * row_bytes + 4 * group);
          int32x4_t sum = vdotq_laneq_s32(int32x4_t(sums[r][c]), weights[0], x, 0);
          sum = vdotq_laneq_s32(sum, weights[1], x, 1);
          sum = vdotq_laneq_s32(sum, weights[2], x, 2);
          sums[r][c] = Ints(vdotq_laneq_s32(sum, weights[3], x, 3));
        }
      }
    }
  }
};
