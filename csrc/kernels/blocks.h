// Products with weights whose every block has a scale of its own, as in Q8_0, Q4_0 and MXFP4.
//
// Each row's inputs are rounded to int8 in pieces of 32. A block's products are summed exactly in
// integers, and blocks join one float sum in ascending order.
#pragma once

template <Encoding E>
struct Blocks {
  using Weights = Codes<E>;
  static constexpr int kBlocks = Weights::kBlocks;
  static constexpr int kScaleBytes = kLanes * bytes_of(E.number);
  static constexpr int kHeaderBytes = (E.has_offset ? 2 : 1) * kBlocks * kScaleBytes;

  struct Inputs {
    typename Weights::Values values;
    float scale;
    float totals[kBlocks];  // the sums of the rounded inputs, which the weights' offsets multiply
    int32_t corrections[kBlocks];
  };

  static constexpr int kTileRows = kQuantizedTileRows, kStepInputs = kPieceInputs;
  static constexpr int kPreparedBytes = sizeof(Inputs), kWeightBytes = kHeaderBytes + Weights::kBytes;

  static INLINE void round_inputs(const float* from, int count, Inputs& to) {
    const Floats x[] = {load_some(from, count), load_some(from + kLanes, count - kLanes)};
    const float scale = largest(max(abs(x[0]), abs(x[1]))) / 127;
    const Floats inverse = splat(inverse_of(scale));
    const Floats rounded[] = {round(x[0] * inverse), round(x[1] * inverse)};
    store(to.values, rounded[0]);
    store(to.values + kLanes, rounded[1]);
    to.scale = scale;
    UNROLL for (int block = 0; block < kBlocks; ++block) {
      const float total = sum(kBlocks == 2 ? rounded[block] : rounded[0] + rounded[1]);
      const bool is_finite = total == total;
      if (!is_finite) to.scale = total;  // a NaN must reach the outputs
      to.totals[block] = scale * total;
      to.corrections[block] = is_finite ? Weights::correction(total) : 0;
    }
  }

  struct Scales {
    Columns<Reg> scales[kBlocks], offsets[kBlocks];

    Scales() = default;
    INLINE explicit Scales(const Strip& strip) {
      UNROLL for (int block = 0; block < kBlocks; ++block) {
        UNROLL for (int c = 0; c < kColumns; ++c) {
          scales[block][c] = strip.numbers<E.number>(c, block * kScaleBytes);
          if constexpr (E.has_offset) offsets[block][c] = strip.numbers<E.number>(c, (kBlocks + block) * kScaleBytes);
        }
      }
    }
  };

  template <int R>
  static INLINE void add_piece(const auto& codes, const Scales& own, const Inputs* x, Columns<Reg>* sums) {
    UNROLL for (int block = 0; block < kBlocks; ++block) {
      Columns<Ints> products[R];
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int c = 0; c < kColumns; ++c) products[r][c] = x[r].corrections[block] + Ints{};
      }
      Weights::template add<R>(codes, block, x->values, sizeof(Inputs), products);
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int c = 0; c < kColumns; ++c) {
          Reg total = fused(to_floats(products[r][c]), own.scales[block][c] * x[r].scale, sums[r][c]);
          if constexpr (E.has_offset) total = fused(own.offsets[block][c], repeated(x[r].totals[block]), total);
          sums[r][c] = total;
        }
      }
    }
  }

  static INLINE void add_products(const Matrix& matrix, Strip strip, const Inputs* x, auto rows, Columns<Reg>* sums) {
    for (int input = 0; input < matrix.inputs; input += kStepInputs, strip.at += kWeightBytes, x += rows) {
      strip.prefetch<kWeightBytes>(0);
      const Scales own(strip);
      const Weights weights{matrix, strip, kHeaderBytes};
      weights.each_run(
          rows, [&]<int R>(const auto& codes, int first) ALWAYS { add_piece<R>(codes, own, x + first, sums + first); });
    }
  }

  static void read_channel(const Matrix& matrix, int channel, float* out) {
    Strip strip(matrix, channel / kLanes, 0);
    for (int input = 0; input < matrix.inputs; input += kStepInputs, strip.at += kWeightBytes) {
      const Scales own(strip);
      const Weights weights{matrix, strip, kHeaderBytes};
      weights.read(channel % kLanes, own.scales, own.offsets, matrix.inputs - input, out + input);
    }
    for (int input = 0; matrix.channel_scales && input < matrix.inputs; ++input)
      out[input] *= matrix.channel_scales[channel];
  }
};
