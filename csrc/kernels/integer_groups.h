// Products with integer weights whose scale and zero point serve a group of many pieces, as in GPTQ and AWQ.
//
// Each piece is multiplied as in blocks.h, as if its zero point were the middle code. What the real one adds is
// taken in once for the group, from the total of its inputs.
#pragma once

template <int Bits>
struct IntegerGroups : Blocks<Encoding{.bits = Bits}> {
  using Base = Blocks<Encoding{.bits = Bits}>;
  using typename Base::Inputs;
  using typename Base::Scales;
  using typename Base::Weights;
  static constexpr int kWeightBytes = Weights::kBytes;

  // Reads a group's header, and moves past it.
  static INLINE Scales take_header(const Matrix& matrix, Strip& strip) {
    const Number number = matrix.group_number;
    Scales own;
    UNROLL for (int c = 0; c < kColumns; ++c) {
      own.scales[0][c] = number == Number::kFloat16    ? strip.numbers<Number::kFloat16>(c, 0)
                         : number == Number::kBFloat16 ? strip.numbers<Number::kBFloat16>(c, 0)
                                                       : strip.numbers<Number::kFloat32>(c, 0);
      const uint8_t* zero_points = strip.of(c, kLanes * bytes_of(number), 1);
      const Ints shift = Weights::kZero - (widen(reinterpret_cast<const int8_t*>(zero_points)) & 255);
      own.offsets[0][c] = own.scales[0][c] * to_floats(shift);
    }
    strip.prefetch<kCacheLineBytes>(0);
    strip.at += matrix.group_header_bytes();
    return own;
  }

  static INLINE void add_products(const Matrix& matrix, Strip strip, const Inputs* x, auto rows, Columns<Reg>* sums) {
    for (int input = 0; input < matrix.stored_inputs;) {
      const Scales own = take_header(matrix, strip);
      for (int r = 0; r < rows; ++r) {
        UNROLL for (int c = 0; c < kColumns; ++c) sums[r][c] =
            fused(own.offsets[0][c], repeated(x[r].totals[0]), sums[r][c]);
      }
      const int end = smaller(input + matrix.group_inputs, matrix.stored_inputs);
      for (; input < end; input += kPieceInputs, strip.at += kWeightBytes, x += rows) {
        strip.prefetch<kWeightBytes>(0);
        const Weights weights{matrix, strip, 0};
        weights.each_run(rows, [&]<int R>(const auto& codes, int first)
                                   ALWAYS { Base::template add_piece<R>(codes, own, x + first, sums + first); });
      }
    }
  }

  static void read_channel(const Matrix& matrix, int channel, float* out) {
    Strip strip(matrix, channel / kLanes, 0);
    const int lane = channel % kLanes;
    Scales own{};
    for (int input = 0; input < matrix.stored_inputs; input += kPieceInputs, strip.at += kWeightBytes) {
      if (input % matrix.group_inputs == 0) own = take_header(matrix, strip);
      float piece[kPieceInputs];
      Weights{matrix, strip, 0}.read(lane, own.scales, own.offsets, kPieceInputs, piece);
      const float offset = own.offsets[0][lane / kRegisterLanes][lane % kRegisterLanes];
      for (int i = 0; i < smaller(kPieceInputs, matrix.stored_inputs - input); ++i) {
        put_weight(matrix, input + i, piece[i] + offset, out);
      }
    }
  }
};

template <int Bits>
struct QuantizedGroups : Quantized<IntegerGroups<Bits>> {
  using Inputs = typename IntegerGroups<Bits>::Inputs;

  // Writes [piece][row]. The first piece of a group gets the total of all.
  static void prepare(const Matrix& matrix, Rows tile, uint8_t* prepared) {
    Inputs* to = reinterpret_cast<Inputs*>(prepared);
    for (int input = 0; input < matrix.stored_inputs; input += kPieceInputs) {
      const int earlier_pieces = input % matrix.group_inputs / kPieceInputs;
      for (int row = 0; row < tile.count; ++row, ++to) {
        float gathered[kPieceInputs];
        const float* from = inputs_in_order(matrix, tile[row], input, kPieceInputs, gathered);
        IntegerGroups<Bits>::round_inputs(from, matrix.stored_inputs - input, *to);
        if (earlier_pieces) to[-earlier_pieces * tile.count].totals[0] += to->totals[0];
      }
    }
  }
};
