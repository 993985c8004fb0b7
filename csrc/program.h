// A recorded pass: ops are appended once, then replayed for any batch in a single call.
#pragma once

#include <functional>
#include <vector>

#include "experts.h"
#include "pass.h"

namespace saguaro {

// An array of activations. Values whose lifetimes do not overlap may name the same buffer.
struct Value {
  int buffer, width;
  bool outputs_only;  // it has a row for each row that wants logits, not for each row of the batch
};

// ops/backend.py says what each op means. The caller keeps alive whatever it passes by pointer.
class Program {
 public:
  explicit Program(const Kernels& kernels) : kernels_(kernels) {}

  void embed(const Matrix& table, int first, Value out);
  void rotary(const float* frequencies, float scale, Value out);
  void add(Value a, Value b, Value out);
  void multiply(Value a, Value b, Value out);
  void scale(Value x, float factor, Value out);
  void join(Value a, Value b, Value out);
  void columns(Value x, int first, Value out);
  void norm(Value x, const float* weight, int width, float eps, Value out);
  void linear(Value x, const Matrix& matrix, Value out);
  void activate(Value x, const Activation& rule, Value out);
  void gate(Value gate_up, const Activation& rule, Value out);
  // Overwrites `scores`.
  void experts(Value x, Value scores, const Experts& experts, Value out);
  void outputs(Value x, Value out);
  // Hands a value to the caller in mid-pass, who may change it or throw.
  void visit(Value x, std::function<void(Rows)> visitor);

  // In these a row sees others. They are in mixers.cpp. The first two overwrite `qkv`.
  void store(Value qkv, Value cos_sin, const Cache& cache, const Attending& rule);
  void attention(Value qkv, Value cos_sin, const Cache& cache, const Attending& rule, Value out);
  void convolve(Value x, const Memory& memory, const float* taps, const float* bias, Value out);
  void delta_net(Value x, const Memory& memory, const DeltaRule& rule, Value out);
  void convolve_block(Value x, Value changes, const float* taps, int tap_count, Value out);

  // Runs every op. `result` is the last op's output, and is written to `destination`.
  void run(Pool& pool, const Pass& pass, Value result, float* destination);

 private:
  void append(Value out, std::function<void()> step);
  Rows rows_of(Value value);
  template <typename Body>
  void each_row(Value value, Body body) {
    saguaro::each_row(*pool_, rows_of(value), value.width, body);
  }
  Batch batch_for(const Tables& tables, Value value);
  void attend(const Cache& cache, const Batch& batch, const Attending& rule, Rows qkv, Rows out);
  void limit_to(const Memory& memory);
  const std::vector<Sequence>& sequences();
  void convolve(const Memory& memory, const float* taps, Rows x, Rows out);

  const Kernels& kernels_;
  std::vector<std::function<void()>> steps_;
  Limits limits_;
  size_t last_product_ = 0;  // among the steps
  // Working memory.
  std::vector<std::vector<float>> buffers_;
  std::vector<float> convolved_;
  std::vector<Row> output_rows_;
  std::vector<int> bounds_, by_sequence_;
  std::vector<Sequence> sequences_;
  Products products_;
  Mixture mixture_;
  // The run in progress.
  Pool* pool_ = nullptr;
  Pass pass_{};
  int result_buffer_ = -1;
  float* destination_ = nullptr;
};

}  // namespace saguaro
