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

Row prompt_row(int position) { return {position, position, position, 0, position + 1, 0, 0, kRows, -1}; }

// Every kind of layer over kRows rows, `chunk` at a time.
std::vector<float> run(const Kernels& kernels, const Weights& weights, bool half, int chunk, int threads) {
  constexpr int kSlots = 48, kExperts = 4, kTaps = 4, kKeyDim = 16, kValueDim = 31;
  const Weights angles(Storage::kFloat16, 0, false, 64, kHeadDim), down(Storage::kFloat16, 0, false, kWidth, kWidth);
  const std::vector<float> ones(kTaps * kWidth, 1.0f), rates(1, -0.5f);
  std::vector<float> kv(kSlots * 2 * kHeadDim), out(kRows * kWidth);
  Memory memory{nullptr, nullptr, 1, kSlots, 2 * kKeyDim + kValueDim, kTaps, 1, kKeyDim, kValueDim};
  std::vector<float> states(memory.state_floats()), logs(kSlots * memory.log_floats());
  memory.states = states.data();
  memory.logs = logs.data();

  Pool pool(threads, std::vector<int>{});
  Program program(kernels);
  int buffers = 0;
  const auto value = [&](int width) { return Value{buffers++, width, false}; };
  const Value x = value(kWidth), cos_sin = value(kHeadDim), product = value(kWidth), normed = value(kWidth);
  const Value recalled = value(kValueDim), scores = value(kExperts), chosen = value(kWidth), mixed = value(kHeadDim);
  const Value gated = value(kHeadDim / 2), some = value(kWidth - kValueDim - kHeadDim / 2);
  const Value both = value(kValueDim + kHeadDim / 2), result = value(kWidth);
  const Activation silu{Curve::kSilu, 1, INFINITY, 0};
  const Bank bank(kExperts, weights.matrix);
  program.embed(weights.matrix, 0, x);
  program.embed(angles.matrix, 0, cos_sin);
  program.linear(x, weights.matrix, product);
  program.norm(product, ones.data(), kWidth, 1e-12f, normed);
  program.delta_net(normed, memory, {ones.data(), rates.data(), ones.data(), ones.data(), 1e-2f, 1, false}, recalled);
  program.columns(x, 0, scores);
  program.experts(x, scores, {{bank, bank}, Bank(kExperts, down.matrix), {2, false, true, 1}, silu}, product);
  program.norm(product, ones.data(), kWidth, 1e-12f, chosen);
  program.attention(normed, cos_sin, {reinterpret_cast<uint8_t*>(kv.data()), half, kSlots, 1, kHeadDim, kHeadDim},
                    {1, 0.2f, 20, true, ones.data(), ones.data(), nullptr, 1e-6f, ones.data()}, mixed);
  program.gate(mixed, silu, gated);
  program.join(recalled, gated, both);
  program.columns(chosen, 0, some);
  program.join(both, some, result);

  const int32_t pages[] = {0, 1, 2};
  std::vector<Row> rows;
  for (int position = 0; position < kRows; ++position) rows.push_back(prompt_row(position));
  for (int first = 0; first < kRows; first += chunk) {
    const Tables tables{std::span(rows).subspan(first, std::min(chunk, kRows - first)), pages, {}, 16};
    program.run(pool, {tables, tables, {}}, result, &out[first * result.width]);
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
