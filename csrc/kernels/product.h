// Picks the product for a matrix's storage, and holds what all products share.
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

#include "dense.h"
#include "quantized.h"

template <typename Format>
constexpr Product kProduct = {Format::kTileRows, Format::kPieceBytes, Format::row_bytes,
                              Format::prepare,   Format::multiply,    Format::read_channel};

template <int Bits, int Block, typename Scale>
Product with_offset(const Matrix& matrix) {
  return matrix.has_offset ? kProduct<Quantized<Bits, Block, true, Scale>>
                           : kProduct<Quantized<Bits, Block, false, Scale>>;
}

template <int Bits>
Product quantized_product(const Matrix& matrix) {
  if (matrix.block == 16)
    return matrix.wide_scales ? with_offset<Bits, 16, float>(matrix) : with_offset<Bits, 16, Half>(matrix);
  return matrix.wide_scales ? with_offset<Bits, 32, float>(matrix) : with_offset<Bits, 32, Half>(matrix);
}

Product product(const Matrix& matrix) {
  switch (matrix.storage) {
    case Storage::kFloat32:
      return kProduct<Dense<Storage::kFloat32>>;
    case Storage::kFloat16:
      return kProduct<Dense<Storage::kFloat16>>;
    case Storage::kBFloat16:
      return kProduct<Dense<Storage::kBFloat16>>;
    case Storage::kInt8:
      return quantized_product<8>(matrix);
    case Storage::kInt4:
      return quantized_product<4>(matrix);
  }
  __builtin_unreachable();
}
