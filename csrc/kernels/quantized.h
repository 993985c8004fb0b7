// Products with int8 or int4 weights. Each input row is rounded to int8 in blocks, on its own.
//
// A block's products are summed exactly in integers; blocks then join one float accumulator in
// ascending order. The accumulators live in the first cache, so a block is fetched once for
// every row of a tile.
//
// The instruction set provides Codes, the integer weights of one block of one panel. Its dot<R> gives
// each lane's sum of weight times input, less the zero point, for up to kRows rows at once.
#pragma once

template <int Bits, int Block, bool HasOffset, typename Scale>
struct Quantized {
  // Enough rows to hide the unpacking, few enough that their inputs stay in the second cache.
  static constexpr int kTileRows = 32;
  static constexpr int kZeroPoint = 1 << (Bits - 1);
  // Such codes stand for 0 to 15. Products centre them like any others, and move the difference into the offset.
  static constexpr bool kUnsigned = Bits == 4 && HasOffset;
  static constexpr int kHeaderBytes = (HasOffset ? 2 : 1) * kLanes * sizeof(Scale);
  static constexpr int kBlockBytes = kHeaderBytes + kLanes * Block * Bits / 8;
  // Panels whose unpacked codes fit in the registers together.
  static constexpr int kPanels = kParts == 1 ? kStripPanels : 1;
  using Weights = Codes<Bits, Block>;

  struct Inputs {
    // With two planes, each is from -8 to 8, and a value is the first plus 16 times the second.
    int8_t values[Weights::kPlanes * Block];
    float scale;
    float total;         // the sum of the rounded inputs, which a weight offset multiplies
    int32_t correction;  // minus the zero point times the sum of the values
  };

  static constexpr int kPieceBytes = sizeof(Inputs);

  static size_t row_bytes(const Matrix& matrix) { return matrix.padded_inputs / Block * sizeof(Inputs); }

  static INLINE void round_block(const float* from, int count, Inputs& to) {
    Floats x[Block / kLanes], peak = {}, total = {};
    UNROLL for (int i = 0; i < Block / kLanes; ++i) {
      x[i] = load_some(from + i * kLanes, count - i * kLanes);
      peak = max(peak, abs(x[i]));
    }
    const float scale = largest(peak) / 127;
    // Below this the reciprocal overflows, and the block counts as zero.
    const Floats inverse = splat(scale > 0x1p-126f ? 1 / scale : 0);
    UNROLL for (int i = 0; i < Block / kLanes; ++i) {
      const Floats rounded = round(x[i] * inverse);
      if constexpr (Weights::kPlanes == 2) {
        const Floats high = round(rounded * splat(1.0f / 16));
        store_bytes(to.values + i * kLanes, fma(high, splat(-16), rounded));
        store_bytes(to.values + Block + i * kLanes, high);
      } else {
        store_bytes(to.values + i * kLanes, rounded);
      }
      total = total + rounded;
    }
    const float whole = sum(total);
    const bool finite = whole == whole;  // a NaN input must reach the outputs
    to.scale = finite ? scale : whole;
    to.total = scale * whole;
    to.correction = finite ? -kZeroPoint * int32_t(whole) : 0;
  }

  // Writes [block][row].
  static void prepare(const Matrix& matrix, Rows tile, uint8_t* prepared) {
    Inputs* to = reinterpret_cast<Inputs*>(prepared);
    for (int input = 0; input < matrix.padded_inputs; input += Block) {
      for (int row = 0; row < tile.count; ++row) {
        round_block(tile[row] + input, matrix.inputs - input, *to++);
      }
    }
  }

  static void tile(const Matrix& matrix, const Inputs* x, int panel, int step, Rows out) {
    Floats sums[kTileRows][kPanels];
    for (int r = 0; r < out.count; ++r) {
      UNROLL for (int p = 0; p < kPanels; ++p) sums[r][p] = Floats{};
    }
    const uint8_t* block = matrix.data + panel * matrix.panel_bytes;
    const size_t apart = step * matrix.panel_bytes;
    for (int input = 0; input < matrix.padded_inputs; input += Block, block += kBlockBytes) {
      Weights codes[kPanels];
      Floats scales[kPanels], offsets[kPanels];
      UNROLL for (int p = 0; p < kPanels; ++p) {
        const uint8_t* at = block + p * apart;
        prefetch_after<kBlockBytes>(at);
        scales[p] = load(reinterpret_cast<const Scale*>(at));
        if constexpr (HasOffset) offsets[p] = load(reinterpret_cast<const Scale*>(at) + kLanes);
        if constexpr (kUnsigned) offsets[p] = fma(scales[p], splat(kZeroPoint), offsets[p]);
        codes[p].load(at + kHeaderBytes);
      }
      for (int first = 0; first < out.count; first += Weights::kRows) {
        with_constant<Weights::kRows>(out.count - first, [&]<int R>() __attribute__((always_inline)) {
          UNROLL for (int p = 0; p < kPanels; ++p) {
            Floats products[R];
            codes[p].template dot<R>(x, products);
            UNROLL for (int r = 0; r < R; ++r) {
              Floats total = fma(products[r], scales[p] * splat(x[r].scale), sums[first + r][p]);
              if constexpr (HasOffset) total = fma(offsets[p], splat(x[r].total), total);
              sums[first + r][p] = total;
            }
          }
          x += R;
        });
      }
    }
    for (int r = 0; r < out.count; ++r) {
      UNROLL for (int p = 0; p < kPanels; ++p) store_panel(matrix, panel + p * step, sums[r][p], out[r]);
    }
  }

  static void multiply(const Matrix& matrix, const uint8_t* prepared, int panel, int step, Rows out) {
    for (int p = 0; p < kStripPanels; p += kPanels) {
      tile(matrix, reinterpret_cast<const Inputs*>(prepared), panel + p * step, step, out);
    }
  }

  static void read_channel(const Matrix& matrix, int channel, float* out) {
    const uint8_t* block = matrix.data + channel / kLanes * matrix.panel_bytes;
    const int lane = channel % kLanes;
    for (int input = 0; input < matrix.inputs; input += Block, block += kBlockBytes) {
      const Scale* header = reinterpret_cast<const Scale*>(block);
      const float scale = lane_of(load(header), lane);
      const float offset = HasOffset ? lane_of(load(header + kLanes), lane) : 0;
      for (int i = 0; i < smaller(Block, matrix.inputs - input); ++i) {
        out[input + i] = scale * (code_at<Bits>(block + kHeaderBytes, lane, i) - (kUnsigned ? 0 : kZeroPoint)) + offset;
      }
    }
  }
};
