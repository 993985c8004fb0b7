// Checks the CPU's best instruction set against the portable kernels, and for batch invariance,
// without Python, so that it can run under an emulator. It prints the set's name.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>

#include "dispatch.h"
#include "program.h"

using namespace saguaro;

namespace {

constexpr int kWidth = 96, kRows = 37, kHeadDim = 32;

struct Weights {
  std::vector<uint16_t> memory;
  Matrix matrix;

  // Any bits are valid codes, extremes included. Floats and scales get a moderate exponent.
  Weights(Storage storage, int block, bool offset, int outputs, int inputs, bool wide = false) {
    const bool dense = storage < Storage::kInt8;
    const int header = dense ? 0 : (offset ? 2 : 1) * (wide ? 2 : 1) * kLanes;
    const int words = dense ? 1 : header + kLanes * block / (storage == Storage::kInt8 ? 2 : 4);
    const size_t panel_words =
        dense ? inputs * kLanes * (storage == Storage::kFloat32 ? 2 : 1) : inputs / block * words;
    std::mt19937 random(outputs + inputs);
    for (size_t i = 0; i < panel_words * outputs / kLanes; ++i) {
      const uint16_t bits = random(), exponent = dense ? 0x3c00 : wide ? 0x3a00 : 0x1800;
      memory.push_back(dense || int(i % words) < header ? (bits & 0x81ff) | exponent : bits);
    }
    matrix = {reinterpret_cast<uint8_t*>(memory.data()),
              nullptr,
              storage,
              block,
              offset,
              wide,
              outputs,
              inputs,
              outputs / kLanes,
              inputs,
              2 * panel_words};
  }
};

// A layer's ops over kRows rows, `chunk` at a time.
std::vector<float> run(const Kernels& kernels, const Weights& weights, bool half, int chunk, int threads) {
  const Weights angles(Storage::kFloat16, 0, false, 64, kHeadDim);
  const std::vector<float> ones(kWidth, 1.0f);
  std::vector<float> kv(48 * 2 * kHeadDim), out(kRows * kHeadDim / 2);
  Pool pool(threads, std::vector<int>{});
  Program program(kernels);
  const Value x{0, kWidth, false}, product{1, kWidth, false}, qkv{2, kWidth, false}, cos_sin{3, kHeadDim, false};
  const Value mixed{4, kHeadDim, false}, result{5, kHeadDim / 2, false};
  program.embed(weights.matrix, 0, x);
  program.embed(angles.matrix, 0, cos_sin);
  program.linear(x, weights.matrix, product);
  program.norm(product, ones.data(), 1e-12f, qkv);
  program.attention(qkv, cos_sin, {reinterpret_cast<uint8_t*>(kv.data()), half, 1, kHeadDim, kHeadDim},
                    {ones.data(), ones.data(), 1e-6f}, mixed);
  program.gate(mixed, result);

  const int32_t pages[] = {0, 1, 2};
  std::vector<Row> rows;
  for (int i = 0; i < kRows; ++i) rows.push_back({i, i, i, 0, i + 1, 0});
  for (int first = 0; first < kRows; first += chunk) {
    program.run(pool, {&rows[first], pages, pages, 16}, std::min(chunk, kRows - first), nullptr, 0, result,
                &out[first * result.width]);
  }
  return out;
}

bool agrees(const Kernels& kernels, const Weights& weights, bool half) {
  const std::vector<float> expected = run(kernels_portable, weights, half, kRows, 1);
  const std::vector<float> actual = run(kernels, weights, half, kRows, 1);
  float peak = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!(std::fabs(actual[i] - expected[i]) < (half ? 1e-2f : 1e-4f))) return false;
    peak = std::max(peak, std::fabs(actual[i]));
  }
  for (const int chunk : {1, 2, 3, 4, 5, 13}) {
    if (run(kernels, weights, half, chunk, 2) != actual) return false;
  }
  int64_t tokens[2][4];
  float scores[4];
  for (int i = 0; i < 2; ++i) {
    const Kernels& own = i ? kernels : kernels_portable;
    const float floor = own.cutoff(expected.data(), expected.size(), {0.5, 0.8, 0.01, 300});
    own.draw(expected.data(), expected.size(), {0.5, floor, 7}, 4, tokens[i], scores);
  }
  return peak > 0.1f && std::memcmp(tokens[0], tokens[1], sizeof(tokens[0])) == 0;
}

}  // namespace

int main() {
  const auto [name, kernels] = supported_kernels().front();
  for (int storage = 0; storage <= int(Storage::kInt4); ++storage) {
    for (int variant = 0; variant < 8; ++variant) {
      const Weights weights(Storage(storage), variant & 2 ? 16 : 32, variant & 1, kWidth, kWidth, variant & 4);
      if (agrees(*kernels, weights, variant % 3 == 0)) continue;
      std::printf("%s differs for storage %d, variant %d\n", name.c_str(), storage, variant);
      return 1;
    }
  }
  std::puts(name.c_str());
}
