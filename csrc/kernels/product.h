// Picks the product for a matrix's encoding, and holds what all products share.
#pragma once

// Far enough ahead to cover the latency of memory while several rows are multiplied.
constexpr int kPrefetchBytes = 3072;
constexpr int kCacheLineBytes = 64;

// Into the second cache only. Bursts of requests for the first fill its miss buffers, which cost
// the int8 product a quarter of its bandwidth on Zen 4.
template <int Bytes>
INLINE void prefetch_after(const uint8_t* weights) {
  UNROLL for (int line = 0; line < Bytes; line += kCacheLineBytes) {
    __builtin_prefetch(weights + kPrefetchBytes + line, 0, 2);
  }
}

INLINE void store_panel(const Matrix& matrix, int panel, Floats sums, float* row) {
  if (matrix.channel_scales) sums = sums * load(matrix.channel_scales + panel * kLanes);
  if (matrix.bias) sums = sums + load(matrix.bias + panel * kLanes);
  store_some(row + panel * kLanes, sums, matrix.outputs - panel * kLanes);
}

// The `count` inputs of a row that the weights from `first` on multiply. They are gathered into `spare` if need be.
INLINE const float* inputs_in_order(const Matrix& matrix, const float* row, int first, int count, float* spare) {
  if (!matrix.order) return row + first;
  for (int i = 0; i < smaller(count, matrix.stored_inputs - first); ++i) {
    const int input = matrix.order[first + i];
    spare[i] = input < 0 ? 0 : row[input];
  }
  return spare;
}

// Puts a stored weight of a channel in its input's place.
INLINE void put_weight(const Matrix& matrix, int stored, float weight, float* out) {
  const int input = matrix.order ? matrix.order[stored] : stored;
  if (input >= 0) out[input] = weight;
}

// clang-format off
#include "dense.h"
#include "codes.h"
#include "blocks.h"
#include "super_blocks.h"
#include "integer_groups.h"
// clang-format on

template <Encoding E>
constexpr auto format_of() {
  if constexpr (E.grouping == Grouping::kFloats) {
    return Dense<Number::kFloat8>{};
  } else if constexpr (E.grouping == Grouping::kIntegers) {
    return QuantizedGroups<E.bits>{};
  } else if constexpr (E.bits == 0) {
    return Dense<E.number>{};
  } else if constexpr (E.factor_bits == 0) {
    return Quantized<Blocks<E>>{};
  } else {
    return Quantized<SuperBlocks<E>>{};
  }
}

template <typename Format>
constexpr Product product_in() {
  return {Format::kTileRows, Format::kStepInputs, Format::kPreparedBytes, Format::kWeightBytes,
          Format::prepare,   Format::multiply,    Format::read_channel};
}

// The encoding is one of kEncodings, from `Index` on.
template <size_t Index = 0>
Product product(const Encoding& encoding) {
  if constexpr (Index + 1 < std::size(kEncodings)) {
    if (encoding != kEncodings[Index]) return product<Index + 1>(encoding);
  }
  return product_in<decltype(format_of<kEncodings[Index]>())>();
}
