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
  if (matrix.bias) sums = sums + load(matrix.bias + panel * kLanes);
  store_some(row + panel * kLanes, sums, matrix.outputs - panel * kLanes);
}

// clang-format off
#include "dense.h"
#include "codes.h"
#include "blocks.h"
#include "super_blocks.h"
// clang-format on

template <Encoding E>
constexpr Product product_of() {
  using Format = std::conditional_t<E.bits == 0, Dense<E.number>,
                                    Quantized<std::conditional_t<E.factor_bits == 0, Blocks<E>, SuperBlocks<E>>>>;
  return {Format::kTileRows, Format::kStepInputs, Format::kPreparedBytes, Format::kWeightBytes,
          Format::prepare,   Format::multiply,    Format::read_channel};
}

// The encoding is one of kEncodings, from `Index` on.
template <size_t Index = 0>
Product product(const Encoding& encoding) {
  if constexpr (Index + 1 < std::size(kEncodings)) {
    if (encoding != kEncodings[Index]) return product<Index + 1>(encoding);
  }
  return product_of<kEncodings[Index]>();
}
