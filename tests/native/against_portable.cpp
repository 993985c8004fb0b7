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

constexpr int kWidth = 256, kRows = 21, kHeadDim = 32;

struct Weights {
  std::vector<uint8_t> memory;
  Matrix matrix;

  // Any bits are valid codes and factors, extremes included. Floats get a moderate exponent.
  Weights(Encoding encoding, int outputs, int inputs)
      : matrix{nullptr, nullptr, encoding, outputs, inputs, outputs / kLanes, 0, {}, 1.0f / 64, -0.25f} {
    const Product product = kernels_portable.product(encoding);
    const bool has_groups = encoding.grouping != Grouping::kNone;
    matrix.stored_inputs = inputs;
    matrix.group_inputs = has_groups ? 2 * kPieceInputs : 0;
    matrix.group_number = Number::kFloat32;
    const int size = has_groups ? 4 : bytes_of(encoding.number),
              blocks = encoding.factor_bits ? 1 : kPieceInputs / encoding.block;
    const int header_bytes = encoding.bits ? (1 + encoding.has_offset) * blocks * kLanes * size : product.weight_bytes;
    std::mt19937 random(outputs + inputs);
    matrix.panel_bytes = product.panel_bytes(matrix);
    const int period = has_groups ? matrix.panel_bytes * matrix.group_inputs / inputs : product.weight_bytes;
    for (size_t i = 0; i < matrix.panel_bytes * matrix.panels; ++i) {
      const uint8_t bits = random();
      const bool is_top_of_float = int(i % period) < header_bytes && int(i % size) == size - 1;
      const uint8_t top = size == 1 ? 120 + bits % 2 : (bits & 0x80) | (encoding.bits && size == 2 ? 0x18 : 0x3c);
      memory.push_back(is_top_of_float ? top : bits);
    }
    for (uint8_t& level : matrix.levels) level = random() % (1 << encoding.level_bits);
    matrix.data = memory.data();
  }
};

Row prompt_row(int position) { return {position, position, position, 0, position + 1, 0, 0, kRows, -1}; }

// Every kind of layer over kRows rows, `chunk` at a time.
std::vector<float> run(const Kernels& kernels, const Weights& weights, Number kv_number, int chunk, int threads) {
  constexpr int kSlots = 48, kExperts = 4, kTaps = 4, kKeyDim = 16, kValueDim = 111, kOutputs = 32;
  const Weights angles({}, 64, kHeadDim), down({}, kOutputs, kWidth);
  const std::vector<float> ones(kTaps * kWidth, 1.0f), rates(1, -0.5f);
  std::vector<float> kv(kSlots * 2 * kHeadDim), out(kRows * (kValueDim + kHeadDim / 2 + kOutputs));
  Memory memory{nullptr, nullptr, 1, kSlots, 2 * kKeyDim + kValueDim, kTaps, 1, kKeyDim, kValueDim};
  std::vector<float> states(memory.state_floats()), logs(kSlots * memory.log_floats());
  memory.states = states.data();
  memory.logs = logs.data();

  Pool pool(threads, std::vector<int>{});
  Program program(kernels);
  int buffers = 0;
  const auto value = [&](int width) { return Value{buffers++, width, false}; };
  const Value x = value(kWidth), cos_sin = value(kHeadDim), product = value(kWidth), normed = value(kWidth);
  const Value recalled = value(kValueDim), scores = value(kExperts), weighed = value(kOutputs),
              chosen = value(kOutputs);
  const Value mixed = value(kHeadDim), gated = value(kHeadDim / 2), both = value(recalled.width + gated.width);
  const Value result = value(both.width + chosen.width);
  const Activation silu{Curve::kSilu, 1, INFINITY, 0};
  const Bank bank(kExperts, weights.matrix);
  program.embed(weights.matrix, 0, x);
  program.embed(angles.matrix, 0, cos_sin);
  program.linear(x, weights.matrix, product);
  program.norm(product, ones.data(), kWidth, 1e-12f, normed);
  program.delta_net(normed, memory, {ones.data(), rates.data(), ones.data(), ones.data(), 1e-2f, 1, false}, recalled);
  program.columns(x, 0, scores);
  program.experts(x, scores, {{bank, bank}, Bank(kExperts, down.matrix), {2, false, true, 1}, silu}, weighed);
  program.norm(weighed, ones.data(), kOutputs, 1e-12f, chosen);
  const Attending attending{.heads = 1,
                            .scale = 0.2f,
                            .window = 20,
                            .stores = true,
                            .query_norm = ones.data(),
                            .key_norm = ones.data(),
                            .eps = 1e-6f,
                            .sinks = ones.data(),
                            .block = -1};
  program.attention(normed, cos_sin, {reinterpret_cast<uint8_t*>(kv.data()), kv_number, kSlots, 1, kHeadDim, kHeadDim},
                    attending, mixed);
  program.gate(mixed, silu, gated);
  program.join(recalled, gated, both);
  program.join(both, chosen, result);

  const int32_t pages[] = {0, 1, 2};
  std::vector<Row> rows;
  for (int position = 0; position < kRows; ++position) rows.push_back(prompt_row(position));
  for (int first = 0; first < kRows; first += chunk) {
    const Tables tables{std::span(rows).subspan(first, std::min(chunk, kRows - first)), pages, {}, 16};
    program.run(pool, {tables, tables, {}}, result, &out[first * result.width]);
  }
  return out;
}

bool agrees(const Kernels& kernels, const Weights& weights, Number kv_number) {
  const std::vector<float> expected = run(kernels_portable, weights, kv_number, kRows, 1);
  const std::vector<float> actual = run(kernels, weights, kv_number, kRows, 1);
  float peak = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!(std::fabs(actual[i] - expected[i]) < (kv_number == Number::kFloat32 ? 1e-3f : 3e-2f))) return false;
    peak = std::max(peak, std::fabs(actual[i]));
  }
  for (const int chunk : {1, 3, 6}) {
    if (run(kernels, weights, kv_number, chunk, 2) != actual) return false;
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
  const Number kv_numbers[] = {Number::kFloat32, Number::kFloat16, Number::kInt8};
  for (size_t index = 0; index < std::size(kEncodings); ++index) {
    if (agrees(*kernels, Weights(kEncodings[index], kWidth, kWidth), kv_numbers[index % 3])) continue;
    std::printf("%s differs for encoding %zu\n", name.c_str(), index);
    return 1;
  }
  std::puts(name.c_str());
}
