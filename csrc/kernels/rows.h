// The ops that see one row at a time.
#pragma once

void add(const float* a, const float* b, float* out, int width) {
  for (int i = 0; i < width; ++i) out[i] = a[i] + b[i];
}

void norm(const float* x, const float* weight, float eps, float* out, int width) {
  Floats squares = {};
  for (int i = 0; i < width; i += kLanes) {
    const Floats values = load_some(x + i, width - i);
    squares = fma(values, values, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum(squares) / width + eps);
  for (int i = 0; i < width; ++i) out[i] = x[i] * scale * weight[i];
}

void gate(const float* gate_up, float* out, int width) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats g = load_some(gate_up + i, width - i);
    const Floats up = load_some(gate_up + width + i, width - i);
    store_some(out + i, g / (splat(1) + exp(Floats{} - g)) * up, width - i);
  }
}

float largest_of(const float* x, int count) {
  Floats peak = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) peak = max(load_some(x + i, count - i, -kInfinity), peak);
  return largest(peak);
}

// Grows as needed and keeps its memory. Kernels hold one for each thread.
class Scratch {
 public:
  ~Scratch() { __builtin_free(data_); }
  float* reserve(size_t count) {
    if (count > capacity_) {
      __builtin_free(data_);
      capacity_ = 2 * count;
      data_ = static_cast<float*>(__builtin_malloc(capacity_ * sizeof(float)));
      if (!data_) __builtin_abort();
    }
    return data_;
  }

 private:
  float* data_ = nullptr;
  size_t capacity_ = 0;
};
