// The ways in which a matrix can hold its weights. ops/blocks.py describes them.
#pragma once

namespace saguaro {

enum class Number { kFloat32, kFloat16, kBFloat16, kPowerOfTwo, kInt8, kFloat8 };

constexpr int bytes_of(Number number) {
  if (number == Number::kFloat32) return 4;
  return number == Number::kFloat16 || number == Number::kBFloat16 ? 2 : 1;
}

// In GPTQ, AWQ, FP8 and their like, a long group of inputs shares a scale. Its length and the scale's type differ from
// one checkpoint to the next, so they belong to the matrix and not to its kernel.
enum class Grouping { kNone, kIntegers, kFloats };

struct Encoding {
  Number number = Number::kFloat16;  // of the weights; or if those are codes, of their scales and offsets
  int bits = 0;                      // of a code
  int block = 32;                    // inputs that share a scale
  bool has_offset = false;
  int level_bits = 0;   // if not 0, a code picks one of 16 levels, which fit this many bits
  int factor_bits = 0;  // if not 0, blocks form super-blocks, and have factors of this many bits
  Grouping grouping = Grouping::kNone;

  bool operator==(const Encoding&) const = default;
};

// Each gets a kernel of its own.
constexpr Encoding kEncodings[] = {
    {.number = Number::kFloat32},
    {.number = Number::kFloat16},
    {.number = Number::kBFloat16},
    {.bits = 8},                                                           // Q8_0, and our int8
    {.bits = 4},                                                           // Q4_0, and our int4
    {.bits = 4, .has_offset = true},                                       // Q4_1
    {.bits = 5},                                                           // Q5_0, and our int5
    {.bits = 5, .has_offset = true},                                       // Q5_1
    {.bits = 4, .level_bits = 8},                                          // IQ4_NL
    {.number = Number::kPowerOfTwo, .bits = 4, .level_bits = 5},           // MXFP4
    {.number = Number::kFloat8, .bits = 4, .block = 16, .level_bits = 5},  // NVFP4
    {.bits = 2, .block = 16, .has_offset = true, .factor_bits = 4},        // Q2_K
    {.bits = 3, .block = 16, .factor_bits = 6},                            // Q3_K
    {.bits = 4, .has_offset = true, .factor_bits = 6},                     // Q4_K
    {.bits = 5, .has_offset = true, .factor_bits = 6},                     // Q5_K
    {.bits = 6, .block = 16, .factor_bits = 8},                            // Q6_K
    {.bits = 4, .level_bits = 8, .factor_bits = 8},                        // IQ4_XS
    {.bits = 4, .level_bits = 8, .factor_bits = 4},                        // IQ3
    {.bits = 3, .block = 16, .level_bits = 8, .factor_bits = 4},           // IQ2 and IQ1
    {.bits = 2, .factor_bits = 4},                                         // TQ2_0 and TQ1_0
    {.bits = 4, .grouping = Grouping::kIntegers},                          // GPTQ, AWQ and compressed-tensors
    {.bits = 8, .grouping = Grouping::kIntegers},
    {.bits = 8, .grouping = Grouping::kFloats},  // FP8
    // For super-blocks that a rank's share cuts through.
    {.number = Number::kFloat32, .bits = 4, .has_offset = true},
    {.number = Number::kFloat32, .bits = 8, .block = 16, .has_offset = true},
};

}  // namespace saguaro
