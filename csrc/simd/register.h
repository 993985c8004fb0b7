// One hardware register of kRegisterBytes, in the vector types that GCC and Clang share.
#pragma once

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

using Half = uint16_t;
using Reg = float __attribute__((vector_size(kRegisterBytes)));
using Ints = int32_t __attribute__((vector_size(kRegisterBytes)));
using Words = uint32_t __attribute__((vector_size(kRegisterBytes)));

constexpr int kRegisterLanes = kRegisterBytes / sizeof(float);
constexpr int kParts = kLanes / kRegisterLanes;
// Logical vectors that a kernel may keep as running sums.
constexpr int kAccumulators = kRegisters * 3 / 4 / kParts;

struct Floats {
  Reg part[kParts];
};

template <typename T>
INLINE T read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(T));
  return value;
}

template <typename T>
INLINE void write(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof(T));
}

// One unsigned code of a quantised block; see ops/cpu_layout.py.
template <int Bits>
INLINE int code_at(const uint8_t* codes, int lane, int input) {
  const int group = input / 4, within = 4 * lane + input % 4;
  if constexpr (Bits == 8) return codes[64 * group + within];
  return codes[64 * (group / 2) + within] >> (4 * (group % 2)) & 15;
}
