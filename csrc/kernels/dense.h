// Products with float32, float16, bfloat16 or FP8 weights. Weights are exact and inputs stay float32.
//
// A lane owns one output channel and sums its inputs in ascending order into one accumulator.
#pragma once

template <Number N>
struct Dense {
  // Each group of FP8 weights comes after a float32 scale.
  static constexpr bool kHasScales = N == Number::kFloat8;
  // More rows than this would leave AVX-512 one panel, and one broadcast for each multiply.
  static constexpr int kTileRows = kAccumulators < 12 ? kAccumulators : 12;
  static constexpr int kStepInputs = kLanes, kPreparedBytes = kStepInputs * sizeof(float);
  static constexpr int kPairBytes = 2 * kLanes * bytes_of(N), kWeightBytes = kStepInputs / 2 * kPairBytes;

  // A panel's weights for the first or the second input of a pair.
  static INLINE Floats weights(const uint8_t* pair, int second) {
    if constexpr (N == Number::kFloat8) return shrunk_float8s(pair, second);
    if constexpr (N == Number::kBFloat16) return second ? high_bfloat16(pair) : low_bfloat16(pair);
    if constexpr (N == Number::kFloat16) return load(reinterpret_cast<const Half*>(pair) + second * kLanes);
    return load(reinterpret_cast<const float*>(pair) + second * kLanes);
  }

  static INLINE Floats group_scale(const uint8_t* header) {
    return load(reinterpret_cast<const float*>(header)) * splat(kFloat8Shortfall);
  }

  // Interleaves the rows as [input / kLanes][row][kLanes], which makes them one forward stream.
  static void prepare(const Matrix& matrix, Rows tile, uint8_t* prepared) {
    float* to = reinterpret_cast<float*>(prepared);
    for (int input = 0; input < matrix.stored_inputs; input += kLanes) {
      for (int row = 0; row < tile.count; ++row, to += kLanes) {
        store(to, load_some(inputs_in_order(matrix, tile[row], input, kLanes, to), matrix.stored_inputs - input));
      }
    }
  }

  template <int R, int P>
  static void tile(const Matrix& matrix, const float* x, int panel, int step, Rows out) {
    Floats sums[R][P] = {};
    const uint8_t* pair = matrix.data + panel * matrix.panel_bytes;
    const size_t apart = step * matrix.panel_bytes;
    Floats scales[P] = {};
    for (int input = 0, next_group = 0; input < matrix.stored_inputs; input += kLanes, x += (R - 1) * kLanes) {
      if (kHasScales && input == next_group) {
        UNROLL for (int p = 0; p < P; ++p) scales[p] = group_scale(pair + p * apart);
        pair += sizeof(Floats);
        next_group += matrix.group_inputs;
      }
      _Pragma("GCC unroll 1") for (int i = 0; i < kLanes / 2; ++i, pair += kPairBytes) {
        UNROLL for (int p = 0; p < P; ++p) prefetch_after<kPairBytes>(pair + p * apart);
        UNROLL for (int second = 0; second < 2; ++second, ++x) {
          Floats w[P];
          UNROLL for (int p = 0; p < P; ++p) {
            w[p] = weights(pair + p * apart, second);
            if constexpr (kHasScales) w[p] = w[p] * scales[p];
          }
          UNROLL for (int r = 0; r < R; ++r) {
            const Floats value = splat(x[r * kLanes]);
            UNROLL for (int p = 0; p < P; ++p) sums[r][p] = fma(w[p], value, sums[r][p]);
          }
        }
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int p = 0; p < P; ++p) store_panel(matrix, panel + p * step, sums[r][p], out[r]);
    }
  }

  static void multiply(const Matrix& matrix, const uint8_t* prepared, int panel, int step, Rows out) {
    with_constant<kTileRows>(out.count, [&]<int R>() {
      // A panel needs registers for its weights as well as its sums; an input and a mask take two more.
      constexpr int P = (R + 1) * kStripPanels * kParts + 2 <= kRegisters ? kStripPanels : 1;
      for (int p = 0; p < kStripPanels; p += P) {
        tile<R, P>(matrix, reinterpret_cast<const float*>(prepared), panel + p * step, step, out);
      }
    });
  }

  static void read_channel(const Matrix& matrix, int channel, float* out) {
    const uint8_t* panel = matrix.data + channel / kLanes * matrix.panel_bytes;
    Floats scale = splat(1);
    for (int input = 0; input < matrix.stored_inputs; ++input) {
      if (kHasScales && input % matrix.group_inputs == 0) {
        scale = group_scale(panel + input / 2 * kPairBytes);
        panel += sizeof(Floats);
      }
      const Floats own = weights(panel + input / 2 * kPairBytes, input % 2) * scale;
      put_weight(matrix, input, lane_of(own, channel % kLanes), out);
    }
  }
};
