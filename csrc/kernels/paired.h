// Products of bfloat16 weights with inputs that are rounded to bfloat16, as in transformers, for CPUs that multiply
// those two pairs at a time. The weights lie as for dense.h, and a lane still sums its inputs in ascending order.
#pragma once

struct PairedBFloat16 : Dense<Number::kBFloat16> {
  static constexpr int kPreparedBytes = kStepInputs * sizeof(uint16_t), kPairs = kStepInputs / 2;

  // Writes [input / kLanes][row][kLanes].
  static void prepare(const Matrix& matrix, Rows tile, uint8_t* prepared) {
    for (int input = 0; input < matrix.inputs; input += kLanes) {
      for (int row = 0; row < tile.count; ++row, prepared += kPreparedBytes) {
        narrow_to_bfloat16(load_some(tile[row] + input, matrix.inputs - input).part[0], prepared);
      }
    }
  }

  template <int R>
  static void tile(const Matrix& matrix, const uint8_t* x, int panel, int step, Rows out) {
    Floats sums[R][kStripPanels] = {};
    const uint8_t* pair = matrix.data + panel * matrix.panel_bytes;
    const size_t apart = step * matrix.panel_bytes;
    for (int input = 0; input < matrix.inputs; input += kLanes, x += (R - 1) * kPreparedBytes) {
      _Pragma("GCC unroll 2") for (int i = 0; i < kPairs; ++i, pair += kPairBytes, x += sizeof(uint32_t)) {
        Words w[kStripPanels];
        UNROLL for (int p = 0; p < kStripPanels; ++p) {
          prefetch_after<kPairBytes>(pair + p * apart);
          w[p] = read<Words>(pair + p * apart);
        }
        UNROLL for (int r = 0; r < R; ++r) {
          const Words values = read<uint32_t>(x + r * kPreparedBytes) + Words{};
          UNROLL for (int p = 0; p < kStripPanels; ++p) sums[r][p].part[0] =
              add_bfloat16_pairs(sums[r][p].part[0], w[p], values);
        }
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int p = 0; p < kStripPanels; ++p) store_panel(matrix, panel + p * step, sums[r][p], out[r]);
    }
  }

  static void multiply(const Matrix& matrix, const uint8_t* prepared, int panel, int step, Rows out) {
    with_constant<kTileRows>(out.count, [&]<int R>() { tile<R>(matrix, prepared, panel, step, out); });
  }
};

Product product_with_paired_bfloat16(const Encoding& encoding) {
  return encoding == Encoding{.number = Number::kBFloat16} ? product_in<PairedBFloat16>() : product<>(encoding);
}
