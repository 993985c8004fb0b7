// The primitives of floats.h for 64-bit Arm with the dot-product extension.
#pragma once

constexpr int kRegisterBytes = 16;
constexpr int kRegisters = 32;
#include "register.h"

INLINE Reg fused(Reg a, Reg b, Reg c) { return Reg(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b))); }
INLINE Reg widen(const Half* from) { return Reg(vcvt_f32_f16(read<float16x4_t>(from))); }
INLINE void narrow(Reg x, Half* to) { write(to, vcvt_f16_f32(float32x4_t(x))); }
INLINE bool any_at_least(Reg a, Reg b) { return vmaxvq_u32(uint32x4_t(a >= b)) != 0; }

// The integer weights of one block of one panel, unpacked once for all rows.
template <int Bits, int Block>
struct Codes {
  static constexpr int kPlanes = 1, kRows = 1;
  int8x16_t group[Block / 4][kParts];

  INLINE void load(const uint8_t* from) {
    // sdot takes signed bytes on both sides, so the zero point comes off here.
    const auto centred = [](uint8x16_t x) { return vreinterpretq_s8_u8(vsubq_u8(x, vdupq_n_u8(1 << (Bits - 1)))); };
    UNROLL for (int i = 0; i < Block * Bits / 32; ++i) {
      UNROLL for (int part = 0; part < kParts; ++part) {
        const uint8x16_t bytes = vld1q_u8(from + 64 * i + 16 * part);
        if constexpr (Bits == 8) {
          group[i][part] = centred(bytes);
        } else {
          group[2 * i][part] = centred(vandq_u8(bytes, vdupq_n_u8(15)));
          group[2 * i + 1][part] = centred(vshrq_n_u8(bytes, 4));
        }
      }
    }
  }

  template <int R, typename Inputs>
  INLINE void dot(const Inputs* row, Floats* out) const {
    int32x4_t sum[kParts] = {};
    UNROLL for (int i = 0; i < Block / 16; ++i) {
      const int8x16_t x = vld1q_s8(row->values + 16 * i);
      UNROLL for (int part = 0; part < kParts; ++part) {
        sum[part] = vdotq_laneq_s32(sum[part], group[4 * i][part], x, 0);
        sum[part] = vdotq_laneq_s32(sum[part], group[4 * i + 1][part], x, 1);
        sum[part] = vdotq_laneq_s32(sum[part], group[4 * i + 2][part], x, 2);
        sum[part] = vdotq_laneq_s32(sum[part], group[4 * i + 3][part], x, 3);
      }
    }
    UNROLL for (int part = 0; part < kParts; ++part) out->part[part] = Reg(vcvtq_f32_s32(sum[part]));
  }
};
