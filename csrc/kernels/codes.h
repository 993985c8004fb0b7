// What the two kinds of quantised product share: unpacking codes, and storing inputs that have been rounded to int8.
//
// Both unpack the codes of 32 inputs once, and then let every row of a tile go by. The rows' running sums lie in
// the first cache. ops/cpu_layout.py describes the layout.
#pragma once

// Enough rows to hide the unpacking, few enough that their inputs stay in the second cache.
constexpr int kQuantizedTileRows = 32;
// A 32-bit word of a lane holds a field for each input of a group of four.
constexpr int kPieceGroups = kPieceInputs / 4;
constexpr int kVectorBytes = 4 * kLanes;
// Whether the unpacked codes of a piece leave half of the registers for the sums.
constexpr bool kCodesFitRegisters = kPieceGroups * kColumns <= kRegisters / 2;

// Where codes do not fit the registers, the compiler would move them in and out many times. This makes it store
// them once, and load each when it is needed.
template <typename T>
INLINE void leave_in_memory(T& codes) {
  if constexpr (!kCodesFitRegisters) asm volatile("" : "+m"(codes));
}

// One group of a run of packed fields, a byte each, moved up by `Place` bits.
template <int Bits, int Groups, int Place = 0>
INLINE Words unpack(const uint8_t* run, int group) {
  if constexpr (8 % Bits) {
    constexpr int kLow = Bits > 4 ? 4 : 2;
    const uint8_t* high = run + Groups * kLow / 8 * kVectorBytes;
    return unpack<kLow, Groups>(run, group) | unpack<Bits - kLow, Groups, kLow>(high, group);
  } else {
    const Words words = read<Words>(run + group * Bits / 8 * kVectorBytes);
    const int shift = group * Bits % 8 - Place;
    return (shift < 0 ? words << -shift : words >> shift) & (((1u << Bits) - 1) << Place) * 0x01010101u;
  }
}

INLINE Reg to_floats(Ints x) { return __builtin_convertvector(x, Reg); }
INLINE Reg byte_of(Words x, int index) { return to_floats(Ints(x >> 8 * index & 255)); }
INLINE Reg repeated(float x) { return x - Reg{}; }

// The panels that a product reads side by side, as columns of one register each.
struct Strip {
  const uint8_t* at;
  size_t apart;

  static constexpr int kPanels = kColumns / kParts;

  Strip(const Matrix& matrix, int panel, int step)
      : at(matrix.data + panel * matrix.panel_bytes), apart(step * matrix.panel_bytes) {}

  // A column's part of the vector that starts `offset` bytes on, in which a lane has `lane_bytes`.
  INLINE const uint8_t* of(int column, int offset, int lane_bytes = 4) const {
    return at + column / kParts * apart + offset + column % kParts * kRegisterLanes * lane_bytes;
  }

  template <int Bytes>
  INLINE void prefetch(int offset) const {
    UNROLL for (int panel = 0; panel < kPanels; ++panel) prefetch_after<Bytes>(at + panel * apart + offset);
  }

  template <Number N>
  INLINE Reg numbers(int column, int offset) const {
    const uint8_t* from = of(column, offset, bytes_of(N));
    if constexpr (N == Number::kFloat32) return read<Reg>(from);
    if constexpr (N == Number::kFloat16) return widen(reinterpret_cast<const Half*>(from));
    if constexpr (N == Number::kBFloat16) {
      using Shorts = uint16_t __attribute__((vector_size(2 * kRegisterLanes)));
      return Reg(__builtin_convertvector(read<Shorts>(from), Words) << 16);
    }
    const Ints byte = widen(reinterpret_cast<const int8_t*>(from)) & 255;
    // A scale in FP8 is never negative. The lowest eight are subnormal.
    if constexpr (N == Number::kFloat8) return byte < 8 ? to_floats(byte) * 0x1p-9f : Reg((byte << 20) + (120 << 23));
    // Two to the power of the byte less 128. The lowest two are subnormal.
    return Reg(byte < 2 ? (byte + 1) << 21 : (byte - 1) << 23);
  }
};

// A count of rows that is known to the compiler.
template <int R>
using Exactly = std::integral_constant<int, R>;

// The integer weights of one piece of a strip, as they are stored.
template <Encoding E>
struct Codes {
  static constexpr int kValueBits = E.level_bits ? E.level_bits : E.bits;
  // Weights are unsigned here, and this one stands for zero.
  static constexpr int kZero = E.has_offset && kValueBits < 8 ? 0 : 1 << (kValueBits - 1);
  static constexpr int kBytes = kPieceGroups * E.bits / 8 * kVectorBytes;
  static constexpr int kBlocks = kPieceInputs / E.block, kBlockGroups = E.block / 4;
  using Products = Dot<kValueBits>;
  using Operand = decltype(Products::operand(Words{}));
  // One row's inputs.
  using Values = int8_t[kPieceInputs];

  // What takes the zero point out of a block's sum, given the total of its values.
  static INLINE int32_t correction(int32_t total) { return (Products::kBias - kZero) * total; }

  const Matrix& matrix;
  Strip strip;
  int offset;

  INLINE Words word(int group, int column) const {
    const Words codes = unpack<E.bits, kPieceGroups>(strip.of(column, offset), group);
    if constexpr (E.level_bits > 0) return look_up(matrix.levels, codes);
    return codes;
  }

  INLINE Operand operator()(int group, int column) const { return Products::operand(word(group, column)); }

  struct Unpacked {
    Columns<Operand> groups[kPieceGroups];

    INLINE explicit Unpacked(const Codes& codes) {
      UNROLL for (int group = 0; group < kPieceGroups; ++group) {
        UNROLL for (int c = 0; c < kColumns; ++c) groups[group][c] = codes(group, c);
        leave_in_memory(groups[group]);
      }
    }

    INLINE Operand operator()(int group, int column) const { return groups[group][column]; }
  };

  // Adds the products of one block of `codes`, unpacked or not, with R rows that lie `row_bytes` apart.
  template <int R>
  static INLINE void add(const auto& codes, int block, const Values& values, size_t row_bytes, Columns<Ints>* sums) {
    const auto own = [&](int group, int column) ALWAYS { return codes(block * kBlockGroups + group, column); };
    Products::template add<kBlockGroups, R>(own, values + block * E.block, row_bytes, sums);
  }

  // The same, with each row's products multiplied by factor_of(row).
  template <int R>
  static INLINE void add_times(const auto& codes, int block, const Values& values, size_t row_bytes,
                               Columns<Ints>* sums, auto factor_of) {
    const auto own = [&](int group, int column) ALWAYS { return codes(block * kBlockGroups + group, column); };
    Products::template add_times<kBlockGroups, R>(own, values + block * E.block, row_bytes, sums, factor_of);
  }

  // Calls body.template operator()<R>(codes, first) for runs of R rows.
  template <typename Body>
  INLINE void each_run(int rows, Body body) const {
    constexpr int kRows = Products::kRows;
    Unpacked unpacked(*this);
    const auto run = [&]<int R>(int first) ALWAYS {
      leave_in_memory(unpacked);
      body.template operator()<R>(unpacked, first);
    };
    int first = 0;
    for (; first + kRows <= rows; first += kRows) run.template operator()<kRows>(first);
    if constexpr (kRows > 1) {
      if (first < rows)
        with_constant<kRows - 1>(rows - first, [&]<int R>() ALWAYS { run.template operator()<R>(first); });
    }
  }

  // A single run needs each code once, so it unpacks them as it goes.
  template <int R, typename Body>
  INLINE void each_run(Exactly<R>, Body body) const {
    body.template operator()<R>(*this, 0);
  }

  // One lane's weights, for an embedding. The piece has `count` inputs that are not padding.
  void read(int lane, const Columns<Reg>* scales, const Columns<Reg>* offsets, int count, float* out) const {
    const int column = lane / kRegisterLanes, within = lane % kRegisterLanes;
    for (int i = 0; i < smaller(count, kPieceInputs); ++i) {
      const int code = word(i / 4, column)[within] >> 8 * (i % 4) & 255;
      out[i] = scales[i / E.block][column][within] * (code - kZero);
      if constexpr (E.has_offset) out[i] += offsets[i / E.block][column][within];
    }
  }
};

// Below this scale the reciprocal overflows, and the inputs count as zero.
INLINE float inverse_of(float scale) { return scale > 0x1p-120f ? 1 / scale : 0; }

// Makes a product of a format that rounds and multiplies kStepInputs inputs at a time.
template <typename Format>
struct Quantized : Format {
  using Inputs = typename Format::Inputs;

  // Writes [step][row].
  static void prepare(const Matrix& matrix, Rows tile, uint8_t* prepared) {
    Inputs* to = reinterpret_cast<Inputs*>(prepared);
    for (int input = 0; input < matrix.inputs; input += Format::kStepInputs) {
      for (int row = 0; row < tile.count; ++row) Format::round_inputs(tile[row] + input, matrix.inputs - input, *to++);
    }
  }

  // Where registers are scarce, each count of rows that makes a single run gets a loop of its own.
  static void multiply(const Matrix& matrix, const uint8_t* prepared, int panel, int step, Rows out) {
    constexpr int kRows = Format::Weights::Products::kRows;
    if constexpr (!kCodesFitRegisters) {
      const auto single_run = [&]<int R>() { multiply_rows(matrix, prepared, panel, step, out, Exactly<R>{}); };
      if (out.count <= kRows) return with_constant<kRows>(out.count, single_run);
    }
    multiply_rows(matrix, prepared, panel, step, out, out.count);
  }

  static NOT_INLINE void multiply_rows(const Matrix& matrix, const uint8_t* prepared, int first_panel, int step,
                                       Rows out, auto rows) {
    for (int panel = first_panel; panel < first_panel + kStripPanels * step; panel += Strip::kPanels * step) {
      Columns<Reg> sums[Format::kTileRows];
      for (int r = 0; r < rows; ++r) {
        UNROLL for (int c = 0; c < kColumns; ++c) sums[r][c] = Reg{};
        UNROLL for (int p = 0; p < Strip::kPanels; ++p) __builtin_prefetch(out[r] + (panel + p * step) * kLanes, 1, 2);
      }
      const Inputs* inputs = reinterpret_cast<const Inputs*>(prepared);
      Format::add_products(matrix, Strip(matrix, panel, step), inputs, rows, sums);
      for (int r = 0; r < rows; ++r) {
        UNROLL for (int p = 0; p < Strip::kPanels; ++p) {
          store_panel(matrix, panel + p * step, read<Floats>(&sums[r][p * kParts]), out[r]);
        }
      }
    }
  }
};
