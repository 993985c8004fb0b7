// Products with weights in super-blocks of 256, as in the K and IQ types. A super-block has one float scale, and each
// of its blocks a small whole factor of that. Offsets, if there are any, are built in the same way.
//
// The multipliers are the bottleneck, and a scale for each block of inputs would cost one more multiplication in nine.
// So a row's inputs also have one scale for each super-block. A block whose inputs are small gets up to three more
// bits, by a power of two that comes free with the conversion of its sum to a float.
#pragma once

constexpr int kSuperInputs = 256;

template <Encoding E>
struct SuperBlocks {
  using Weights = Codes<E>;
  static constexpr int kPieces = kSuperInputs / kPieceInputs, kBlocks = kSuperInputs / E.block;
  // With one more, a block's total would not fit 16 bits.
  static constexpr int kMostExtraBits = 3;
  static constexpr int kRowsInFirstCache = 8;
  static constexpr int kScaleBytes = kLanes * bytes_of(E.number);
  static constexpr int kFactorsAt = (E.has_offset ? 2 : 1) * kScaleBytes;
  static constexpr int kFactorGroups = (E.has_offset ? 2 : 1) * kBlocks / 4;
  static constexpr int kHeaderBytes = kFactorsAt + kFactorGroups * E.factor_bits / 8 * kVectorBytes;

  using Products = typename Weights::Products;
  // Where the instructions allow, and no zero point has to be taken out, the worth of a step goes into the integer sum.
  static constexpr bool kSumsTakeWorth = Weights::kZero == 0 && requires { Products::kHasFreeFactor; };

  struct Inputs {
    typename Weights::Values values[kPieces];
    // A block's origin is kRounder times the worth of one of its steps. Adding an integer to the bits of that float,
    // and then subtracting the float, gives the integer times that worth.
    float origins[kBlocks];
    int32_t starts[kBlocks];  // the origin's bits, plus the correction; or the worth, in both halves
    int16_t totals[kBlocks];  // for the offsets; each four come in the order 0, 2, 1, 3
    float scale;              // of the finest step
  };

  static constexpr int kTileRows = kQuantizedTileRows, kStepInputs = kSuperInputs;
  static constexpr int kPreparedBytes = sizeof(Inputs), kWeightBytes = kHeaderBytes + kPieces * Weights::kBytes;

  static INLINE void round_inputs(const float* from, int /* count */, Inputs& to) {
    constexpr int kVectors = E.block / kLanes;
    float peaks[kLanes] = {};
    for (int block = 0; block < kBlocks; ++block) {
      const float* own = from + block * E.block;
      peaks[block] = largest(max(abs(load(own)), abs(load(own + E.block - kLanes))));
    }
    const float peak = largest(load(peaks)), inverse = inverse_of(peak / 127);
    to.scale = peak / 127 / (1 << kMostExtraBits);
    for (int block = 0; block < kBlocks; ++block) {
      int extra_bits = 0;
      UNROLL for (int bits = 1; bits <= kMostExtraBits; ++bits) extra_bits += peaks[block] * (1 << bits) <= peak;
      Floats totals = {};
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int input = block * E.block + v * kLanes;
        const Floats rounded = round(load(from + input) * splat(inverse * (1 << extra_bits)));
        store(to.values[input / kPieceInputs] + input % kPieceInputs, rounded);
        totals = totals + rounded;
      }
      const float total = sum(totals);
      const bool is_finite = total == total;
      if (!is_finite) to.scale = total;  // a NaN must reach the outputs
      const int32_t whole = is_finite ? total : 0, worth = 1 << (kMostExtraBits - extra_bits);
      to.origins[block] = kRounder * worth;
      to.starts[block] =
          kSumsTakeWorth ? worth * 0x10001 : read<int32_t>(&to.origins[block]) + Weights::correction(whole);
      to.totals[(block & ~3) + block % 2 * 2 + block / 2 % 2] = whole * worth;
    }
  }

  static INLINE Words factors(const Strip& strip, int column, int group) {
    return unpack<E.factor_bits, kFactorGroups>(strip.of(column, kFactorsAt), group);
  }

  static INLINE void read_scales(const Matrix& matrix, const Strip& strip, Columns<Reg>* scales) {
    UNROLL for (int c = 0; c < kColumns; ++c) {
      const Reg scale = strip.numbers<E.number>(c, 0);
      const Reg step = scale * matrix.factor_step, first = scale * matrix.factor_first;
      UNROLL for (int block = 0; block < kBlocks; ++block) {
        scales[block][c] = fused(byte_of(factors(strip, c, block / 4), block % 4), step, first);
      }
    }
  }

  // Each row's sum over a super-block starts as what the offsets add to it.
  static INLINE void start(const Strip& strip, const Inputs* x, int rows, Columns<Reg>* parts) {
    if constexpr (!E.has_offset) {
      for (int r = 0; r < rows; ++r) {
        UNROLL for (int c = 0; c < kColumns; ++c) parts[r][c] = Reg{};
      }
    } else {
      Columns<Words> pairs[kBlocks / 2];
      Columns<Reg> offset;
      UNROLL for (int c = 0; c < kColumns; ++c) {
        offset[c] = strip.numbers<E.number>(c, kScaleBytes);
        UNROLL for (int pair = 0; pair < kBlocks / 2; ++pair) {
          pairs[pair][c] = factors(strip, c, kBlocks / 4 + pair / 2) >> 8 * (pair % 2) & 0x00ff00ff;
        }
      }
      for (int r = 0; r < rows; ++r) {
        UNROLL for (int c = 0; c < kColumns; ++c) {
          Ints total = {};
          UNROLL for (int pair = 0; pair < kBlocks / 2; ++pair) {
            total = add_pairs(total, pairs[pair][c], x[r].totals + 2 * pair);
          }
          parts[r][c] = to_floats(total) * offset[c];
        }
      }
    }
  }

  template <int R>
  static INLINE void add_piece(const auto& codes, const Columns<Reg>* scales, const Inputs* x, int piece,
                               Columns<Reg>* parts) {
    UNROLL for (int within = 0; within < Weights::kBlocks; ++within) {
      const int block = piece * Weights::kBlocks + within;
      Columns<Ints> products[R] = {};
      if constexpr (kSumsTakeWorth) {
        const auto worth = [&](int r) ALWAYS { return Products::factor(x[r].starts[block]); };
        Weights::template add_times<R>(codes, within, x->values[piece], sizeof(Inputs), products, worth);
      } else {
        UNROLL for (int r = 0; r < R; ++r) {
          UNROLL for (int c = 0; c < kColumns; ++c) products[r][c] = x[r].starts[block] + Ints{};
        }
        Weights::template add<R>(codes, within, x->values[piece], sizeof(Inputs), products);
      }
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int c = 0; c < kColumns; ++c) {
          const Reg product = kSumsTakeWorth ? to_floats(products[r][c]) : Reg(products[r][c]) - x[r].origins[block];
          parts[r][c] = fused(product, scales[block][c], parts[r][c]);
        }
      }
    }
  }

  // A piece takes a little of each row, a pattern that the processor does not foresee.
  static INLINE void prefetch_part(const Inputs* next, int rows, int piece) {
    const size_t bytes = rows * sizeof(Inputs) / kPieces;
    const char* part = reinterpret_cast<const char*>(next) + piece * bytes;
    for (size_t line = 0; line < bytes; line += kCacheLineBytes) __builtin_prefetch(part + line);
  }

  static INLINE void add_products(const Matrix& matrix, Strip strip, const Inputs* x, auto rows, Columns<Reg>* sums) {
    Columns<Reg> scales[kBlocks], parts[kTileRows];
    for (int input = 0; input < matrix.inputs; input += kStepInputs, strip.at += kWeightBytes, x += rows) {
      read_scales(matrix, strip, scales);
      start(strip, x, rows, parts);
      _Pragma("GCC unroll 1") for (int piece = 0; piece < kPieces; ++piece) {
        strip.prefetch<kWeightBytes / kPieces>(piece * (kWeightBytes / kPieces));
        if (rows > kRowsInFirstCache) prefetch_part(x + rows, rows, piece);
        const Weights weights{matrix, strip, kHeaderBytes + piece * Weights::kBytes};
        weights.each_run(rows, [&]<int R>(const auto& codes, int first)
                                   ALWAYS { add_piece<R>(codes, scales, x + first, piece, parts + first); });
      }
      for (int r = 0; r < rows; ++r) {
        UNROLL for (int c = 0; c < kColumns; ++c) sums[r][c] = fused(parts[r][c], repeated(x[r].scale), sums[r][c]);
      }
    }
  }

  static void read_channel(const Matrix& matrix, int channel, float* out) {
    Strip strip(matrix, channel / kLanes, 0);
    for (int input = 0; input < matrix.inputs; input += kStepInputs, strip.at += kWeightBytes) {
      Columns<Reg> scales[kBlocks], offsets[kBlocks];
      read_scales(matrix, strip, scales);
      for (int block = 0; E.has_offset && block < kBlocks; ++block) {
        for (int c = 0; c < kColumns; ++c) {
          const Reg factor = byte_of(factors(strip, c, (kBlocks + block) / 4), block % 4);
          offsets[block][c] = factor * strip.numbers<E.number>(c, kScaleBytes);
        }
      }
      for (int piece = 0; piece < kPieces; ++piece) {
        const int block = piece * Weights::kBlocks;
        const Weights weights{matrix, strip, kHeaderBytes + piece * Weights::kBytes};
        weights.read(channel % kLanes, scales + block, offsets + block, kPieceInputs,
                     out + input + piece * kPieceInputs);
      }
    }
  }
};
