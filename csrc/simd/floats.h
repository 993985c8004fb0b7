// Floats: kLanes numbers in as many registers as the instruction set needs. Kernels use only this.
#pragma once

#include SAGUARO_SIMD_HEADER

#define EACH_PART(expression)                                          \
  Floats result;                                                       \
  UNROLL for (int i = 0; i < kParts; ++i) result.part[i] = expression; \
  return result

constexpr float kInfinity = __builtin_inff();
constexpr float kLargestHalf = 65504.0f;

INLINE Floats splat(float x) { EACH_PART(x - Reg{}); }
INLINE Floats load(const float* from) { EACH_PART(read<Reg>(from + i * kRegisterLanes)); }
INLINE Floats load(const Half* from) { EACH_PART(widen(from + i * kRegisterLanes)); }
INLINE Floats load(const int8_t* from) { EACH_PART(__builtin_convertvector(widen(from + i * kRegisterLanes), Reg)); }
INLINE Floats operator+(Floats a, Floats b) { EACH_PART(a.part[i] + b.part[i]); }
INLINE Floats operator-(Floats a, Floats b) { EACH_PART(a.part[i] - b.part[i]); }
INLINE Floats operator*(Floats a, Floats b) { EACH_PART(a.part[i] * b.part[i]); }
INLINE Floats operator/(Floats a, Floats b) { EACH_PART(a.part[i] / b.part[i]); }
INLINE Floats fma(Floats a, Floats b, Floats c) { EACH_PART(fused(a.part[i], b.part[i], c.part[i])); }
INLINE Floats abs(Floats a) { EACH_PART(Reg(Words(a.part[i]) & 0x7fffffff)); }
// Both give b where either is NaN.
INLINE Floats max(Floats a, Floats b) { EACH_PART(a.part[i] > b.part[i] ? a.part[i] : b.part[i]); }
INLINE Floats min(Floats a, Floats b) { EACH_PART(a.part[i] < b.part[i] ? a.part[i] : b.part[i]); }
// `value` where a >= b, else zero.
INLINE Floats where_at_least(Floats a, Floats b, Floats value) {
  EACH_PART(a.part[i] >= b.part[i] ? value.part[i] : Reg{});
}

// A 32-bit word holds two bfloat16 numbers, and each is the top half of its float.
INLINE Floats low_bfloat16(const uint8_t* from) { EACH_PART(Reg(read<Words>(from + i * kRegisterBytes) << 16)); }
INLINE Floats high_bfloat16(const uint8_t* from) {
  EACH_PART(Reg(read<Words>(from + i * kRegisterBytes) & 0xffff0000));
}

// A 16-bit word holds two FP8 numbers. One bit further down, the upper one is a float16 that is 256 times too small.
constexpr float kFloat8Shortfall = 256;
INLINE Reg shrunk_float8(const uint8_t* from, bool is_upper) {
  using Shorts = int16_t __attribute__((vector_size(2 * kRegisterLanes)));
  using UnsignedShorts = uint16_t __attribute__((vector_size(2 * kRegisterLanes)));
  const UnsignedShorts pairs = read<UnsignedShorts>(from);
  const Shorts halves = Shorts(is_upper ? pairs : pairs << 8) >> 1 & int16_t(0xbf80);
  return widen(reinterpret_cast<const Half*>(&halves));
}
INLINE Floats shrunk_float8s(const uint8_t* from, bool is_upper) {
  EACH_PART(shrunk_float8(from + 2 * i * kRegisterLanes, is_upper));
}

INLINE void store(float* to, Floats x) {
  UNROLL for (int i = 0; i < kParts; ++i) write(to + i * kRegisterLanes, x.part[i]);
}

INLINE void store(Half* to, Floats x) {
  x = min(splat(kLargestHalf), max(splat(-kLargestHalf), x));
  UNROLL for (int i = 0; i < kParts; ++i) narrow(x.part[i], to + i * kRegisterLanes);
}

// Loads `count` numbers, or kLanes if there are more. The other lanes hold `fill`.
INLINE Floats load_some(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}

INLINE void store_some(float* to, Floats x, int count) {
  if (count >= kLanes) return store(to, x);
  float lanes[kLanes];
  store(lanes, x);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

// Stores whole numbers from -127 to 127.
INLINE void store(int8_t* to, Floats x) {
  using Bytes = int8_t __attribute__((vector_size(kRegisterLanes)));
  UNROLL for (int i = 0; i < kParts; ++i) {
    write(to + i * kRegisterLanes, __builtin_convertvector(__builtin_convertvector(x.part[i], Ints), Bytes));
  }
}

INLINE float lane_of(Floats x, int lane) { return x.part[lane / kRegisterLanes][lane % kRegisterLanes]; }

INLINE bool any_at_least(Floats a, float bound) {
  bool found = false;
  UNROLL for (int i = 0; i < kParts; ++i) found |= any_at_least(a.part[i], bound - Reg{});
  return found;
}

// Folds the lanes in halves, a shape that never changes.
template <typename Combine>
INLINE float reduce(Floats x, Combine combine) {
  using Four = float __attribute__((vector_size(16)));
  Four quarter[4];
  __builtin_memcpy(quarter, &x, sizeof(x));
  const Four four = combine(combine(quarter[0], quarter[2]), combine(quarter[1], quarter[3]));
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}
INLINE float sum(Floats x) {
  return reduce(x, [](auto a, auto b) { return a + b; });
}
INLINE float largest(Floats x) {
  return reduce(x, [](auto a, auto b) { return a > b ? a : b; });
}

// Adding 1.5 * 2^23 rounds a small float to an integer, and leaves that in the low bits.
constexpr float kRounder = 0x1.8p23f;
INLINE Floats round(Floats x) { return x + splat(kRounder) - splat(kRounder); }
INLINE Floats two_to_the(Floats whole) { EACH_PART(Reg((Words(whole.part[i] + kRounder) + 127) << 23)); }

// e^x to about one unit in the last place, with x clamped to where the result is a normal float.
INLINE Floats exp(Floats x) {
  x = min(splat(88.0f), max(splat(-87.0f), x));
  const Floats n = round(x * splat(1.44269504f));
  // ln 2 in two pieces, the first so short that its product with n is exact.
  const Floats r = fma(n, splat(-0x1.7f7d1cp-20f), fma(n, splat(-0x1.62e4p-1f), x));
  Floats series = splat(1.0f / 5040);
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(term));
  }
  return series * two_to_the(n);
}

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int larger(int a, int b) { return a > b ? a : b; }

// Calls body.template operator()<count>() for a count from 1 to Most, known only at run time.
template <int Most, typename Body>
INLINE void with_constant(int count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}
