// A recorded pass: ops are appended once, then replayed for any batch in a single call.
#pragma once

#include <functional>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace saguaro {

// An array of activations. Values whose lifetimes do not overlap may name the same buffer.
struct Value {
  int buffer, width;
  bool outputs_only;  // it has a row for each row that wants logits, not for each row of the batch
};

// The caller keeps alive whatever it passes by pointer.
class Program {
 public:
  explicit Program(const Kernels& kernels) : kernels_(kernels) {}

  // The table holds the tokens from `first` on. Any other token gives zeros.
  void embed(const Matrix& table, int first, Value out);
  void rotary(const float* frequencies, float scale, Value out);
  void add(Value a, Value b, Value out);
  void join(Value a, Value b, Value out);
  void norm(Value x, const float* weight, float eps, Value out);
  void linear(Value x, const Matrix& matrix, Value out);
  void gate(Value gate_up, Value out);
  // Overwrites the queries and keys in `qkv`.
  void attention(Value qkv, Value cos_sin, const Cache& cache, const HeadNorm& norms, Value out);
  void outputs(Value x, Value out);
  // Hands a value to the caller in mid-pass, who may change it or throw.
  void visit(Value x, std::function<void(Rows)> visitor);

  // Runs every op. `result` is the last op's output, and is written to `destination`.
  void run(Pool& pool, const Batch& batch, int rows, const int32_t* outputs, int output_count, Value result,
           float* destination);

 private:
  void append(Value out, std::function<void()> step);
  Rows rows_of(Value value);
  template <typename Body>
  void each_row(Value value, Body body);
  void multiply(const Matrix& matrix, const Product& product, Rows x, Rows out);
  void attend(const Cache& cache, int heads, Rows qkv, Rows out);

  const Kernels& kernels_;
  std::vector<std::function<void()>> steps_;
  std::vector<std::vector<float>> buffers_;
  std::vector<uint8_t> prepared_;
  std::vector<int> bounds_;
  // The run in progress.
  Pool* pool_ = nullptr;
  Batch batch_{};
  const int32_t* outputs_ = nullptr;
  int row_count_ = 0, output_count_ = 0;
  int result_buffer_ = -1;
  float* destination_ = nullptr;
};

}  // namespace saguaro
