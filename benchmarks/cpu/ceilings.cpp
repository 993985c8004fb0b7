// The two ceilings of a pass: how fast one core reads memory, and how fast it multiplies.
// roofline.py compiles this for the CPU at hand and calls it from one thread for each core.
#include <cstddef>
#include <cstdint>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Floats = float __attribute__((vector_size(kBytes)));
using Ints = int32_t __attribute__((vector_size(kBytes)));
// Independent sums: enough to fill two pipes with a latency of five cycles.
constexpr int kChains = 12;

// Makes the compiler treat a register as read and changed.
#if defined(__x86_64__)
#define OPAQUE(x) asm volatile("" : "+v"(x))
#else
#define OPAQUE(x) asm volatile("" : "+w"(x))
#endif

static Ints dot_bytes(Ints sum, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#elif defined(__AVX512BW__)
  return sum + Ints(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return sum + Ints(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
#else
  return sum + a * b;
#endif
}

template <typename Vector, typename Step>
static void repeat(long rounds, Step step) {
  Vector sums[kChains] = {}, a = {}, b = {};
  for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (int chain = 0; chain < kChains; ++chain) {
      OPAQUE(a);
      OPAQUE(b);
      sums[chain] = step(sums[chain], a, b);
      OPAQUE(sums[chain]);
    }
  }
}

extern "C" {

// Reads `size` bytes as several forward streams, prefetching into the second cache `ahead` bytes on, as the kernels do.
void read_memory(const uint8_t* data, size_t size, int streams, int ahead) {
  constexpr size_t kRunBytes = 256;
  const size_t length = size / streams / kRunBytes * kRunBytes;
  Ints sum = {};
  for (size_t run = 0; run < length; run += kRunBytes) {
    for (int stream = 0; stream < streams; ++stream) {
      const uint8_t* start = data + stream * length + run;
#pragma GCC unroll 4
      for (const uint8_t* line = start; line < start + kRunBytes; line += 64) {
        if (ahead) __builtin_prefetch(line + ahead, 0, 2);
        sum ^= *reinterpret_cast<const Ints*>(line);
      }
    }
  }
  OPAQUE(sum);
}

// Each returns the number of multiply-adds that it did.
double multiply_floats(long rounds) {
  repeat<Floats>(rounds, [](Floats sum, Floats a, Floats b) { return a * b + sum; });
  return double(rounds) * kChains * kBytes / sizeof(float);
}

double multiply_bytes(long rounds) {
  repeat<Ints>(rounds, dot_bytes);
  return double(rounds) * kChains * kBytes;
}
}
