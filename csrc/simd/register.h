// One hardware register of kRegisterBytes, in the vector types that GCC and Clang share.
//
// On top of this, an instruction set provides a few operations on floats, and three on integers:
// - look_up replaces each byte, which is below 16, with that entry of a table.
// - add_pairs multiplies the two halves of each word by two numbers, and adds both products to a sum.
// - Dot<Bits>::add multiplies the four codes in each word by four inputs, and adds the products to a sum. It does so
//   for some groups, in every column, and for up to kRows rows. It takes kBias off each code. It gets the words from
//   codes(group, column), in the form that Dot<Bits>::operand has given them once for all rows.
#pragma once

// A build without optimisation, as for the sanitizers, compiles twice as fast if nothing is forced inline.
#ifdef __OPTIMIZE__
#define ALWAYS __attribute__((always_inline))
#else
#define ALWAYS
#endif
#define INLINE inline ALWAYS
#define NOT_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 32")

using Half = uint16_t;
using Reg = float __attribute__((vector_size(kRegisterBytes)));
using Ints = int32_t __attribute__((vector_size(kRegisterBytes)));
using Words = uint32_t __attribute__((vector_size(kRegisterBytes)));

constexpr int kRegisterLanes = kRegisterBytes / sizeof(float);
constexpr int kParts = kLanes / kRegisterLanes;
// Logical vectors that a kernel may keep as running sums.
constexpr int kAccumulators = kRegisters * 3 / 4 / kParts;

// Registers that a quantised product works on side by side, so that they share each input.
constexpr int kColumns = kParts == 1 ? kStripPanels : kParts;
template <typename T>
using Columns = T[kColumns];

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
