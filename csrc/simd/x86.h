// What the x86 instruction sets share. Each names its intrinsics through X86, at its own width.
#pragma once

INLINE Reg fused(Reg a, Reg b, Reg c) { return X86(fmadd_ps)(a, b, c); }

INLINE Words look_up(const uint8_t* table, Words indices) {
  return Words(X86(shuffle_epi8)(repeat_16_bytes(table), Integers(indices)));
}

INLINE Integers four_inputs(const int8_t* values) { return X86(set1_epi32)(read<int32_t>(values)); }

#if defined(__AVX512VNNI__)

INLINE Ints add_pairs(Ints sums, Words pairs, const int16_t* two) {
  return Ints(X86(dpwssd_epi32)(Integers(sums), Integers(pairs), X86(set1_epi32)(read<int32_t>(two))));
}

template <int Bits>
struct Dot {
  // With more rows the registers run out, which costs more than the longer chains.
  static constexpr int kRows = 2, kBias = 0;

  static INLINE Words operand(Words codes) { return codes; }

  // A sum is a chain of dependent instructions, so those of all the rows and columns advance together.
  template <int Groups, int R>
  static INLINE void add(auto codes, const int8_t* values, size_t row_bytes, Columns<Ints>* sums) {
    UNROLL for (int group = 0; group < Groups; ++group) {
      UNROLL for (int r = 0; r < R; ++r) {
        const Integers x = four_inputs(values + r * row_bytes + 4 * group);
        UNROLL for (int c = 0; c < kColumns; ++c) {
          // Around the intrinsic, GCC copies the sum to another register and back.
          Ints sum = sums[r][c];
          asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes(group, c)), "v"(x));
          sums[r][c] = sum;
        }
      }
    }
  }
};

#else

INLINE Ints add_pairs(Ints sums, Words pairs, const int16_t* two) {
  return sums + Ints(X86(madd_epi16)(Integers(pairs), X86(set1_epi32)(read<int32_t>(two))));
}

// Without VNNI, products are summed in 16 bits for as long as those cannot overflow.
template <int Bits>
struct Dot {
  static constexpr int kRows = narrow_sum_rows(Bits), kBias = 0;
  static constexpr int kSafeGroups = 32767 / (2 * ((1 << Bits) - 1) * 127);

  static INLINE Words operand(Words codes) { return codes; }

  template <int Groups, int R>
  static INLINE void add(auto codes, const int8_t* values, size_t row_bytes, Columns<Ints>* sums) {
    add_times<Groups, R>(codes, values, row_bytes, sums, [](int) ALWAYS { return X86(set1_epi16)(1); });
  }

  // Widening a sum is a multiplication, so a small factor for each row comes free with it.
  static constexpr bool kHasFreeFactor = true;
  static INLINE Integers factor(int32_t in_both_halves) { return X86(set1_epi32)(in_both_halves); }

  template <int Groups, int R>
  static INLINE void add_times(auto codes, const int8_t* values, size_t row_bytes, Columns<Ints>* sums,
                               auto factor_of) {
    constexpr int kRun = kSafeGroups < Groups ? kSafeGroups : Groups;
    UNROLL for (int first = 0; first < Groups; first += kRun) {
      Integers narrow[R][kColumns] = {};
      UNROLL for (int group = first; group < first + kRun; ++group) {
        Columns<Words> own;
        UNROLL for (int c = 0; c < kColumns; ++c) own[c] = codes(group, c);
        UNROLL for (int r = 0; r < R; ++r) {
          const Integers x = four_inputs(values + r * row_bytes + 4 * group);
          UNROLL for (int c = 0; c < kColumns; ++c) {
            Integers sum = X86(add_epi16)(narrow[r][c], X86(maddubs_epi16)(Integers(own[c]), x));
            // This keeps the compiler from working ahead, for which it has no registers.
            asm volatile("" : "+v"(sum));
            narrow[r][c] = sum;
          }
        }
      }
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int c = 0; c < kColumns; ++c) sums[r][c] += Ints(X86(madd_epi16)(narrow[r][c], factor_of(r)));
      }
    }
  }
};

// Not even two products with an unsigned byte fit 16 bits. With a magnitude of at most 128 they do, so each weight's
// sign moves to the input.
template <>
struct Dot<8> {
  static constexpr int kRows = 4, kBias = 128;

  struct Operand {
    Integers weights, magnitudes;
  };

  static INLINE Operand operand(Words codes) {
    const Integers weights = Integers(codes ^ kBias * 0x01010101u);
    return {weights, X86(abs_epi8)(weights)};
  }

  template <int Groups, int R>
  static INLINE void add(auto codes, const int8_t* values, size_t row_bytes, Columns<Ints>* sums) {
    UNROLL for (int group = 0; group < Groups; ++group) {
      Columns<Operand> own;
      UNROLL for (int c = 0; c < kColumns; ++c) own[c] = codes(group, c);
      UNROLL for (int r = 0; r < R; ++r) {
        const Integers x = four_inputs(values + r * row_bytes + 4 * group);
        UNROLL for (int c = 0; c < kColumns; ++c) {
          const Integers pairs = X86(maddubs_epi16)(own[c].magnitudes, times_signs(x, own[c].weights));
          Ints sum = sums[r][c] + Ints(X86(madd_epi16)(pairs, X86(set1_epi16)(1)));
          // As above, the compiler must not work ahead.
          asm volatile("" : "+v"(sum));
          sums[r][c] = sum;
        }
      }
    }
  }
};

#endif
