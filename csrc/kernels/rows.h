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

// x times the sigmoid of `of`.
INLINE Floats times_sigmoid(Floats x, Floats of) { return x / (splat(1) + exp(Floats{} - of)); }

INLINE Floats activated(const Activation& rule, Floats x) {
  x = min(splat(rule.limit), x);
  switch (rule.curve) {
    case Curve::kSilu:
      return times_sigmoid(x, x * splat(rule.slope));
    case Curve::kGelu:
      // The tanh form, since (1 + tanh z) / 2 is the sigmoid of 2z.
      return times_sigmoid(x, splat(1.5957691216f) * fma(x * x * splat(0.044715f), x, x));
    case Curve::kSigmoid:
      return times_sigmoid(splat(1), x);
    case Curve::kTanh:
      return times_sigmoid(splat(2), x + x) - splat(1);
  }
  __builtin_unreachable();
}

void activate(const Activation& rule, const float* x, float* out, int width) {
  for (int i = 0; i < width; i += kLanes) store_some(out + i, activated(rule, load_some(x + i, width - i)), width - i);
}

void gate(const Activation& rule, const float* gate_up, float* out, int width) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats gates = activated(rule, load_some(gate_up + i, width - i));
    const Floats ups = max(splat(-rule.limit), min(splat(rule.limit), load_some(gate_up + width + i, width - i)));
    store_some(out + i, gates * (ups + splat(rule.shift)), width - i);
  }
}

void add_weighted(const float* x, float weight, float* sums, int width) {
  for (int i = 0; i < width; ++i) sums[i] += x[i] * weight;
}

float largest_of(const float* x, int count) {
  Floats peak = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) peak = max(load_some(x + i, count - i, -kInfinity), peak);
  return largest(peak);
}

// Grows as needed and keeps its memory. Kernels hold one for each thread.
template <typename T>
class Scratch {
 public:
  ~Scratch() { __builtin_free(data_); }
  T* reserve(size_t count) {
    if (count > capacity_) {
      __builtin_free(data_);
      capacity_ = 2 * count;
      // A vector then never straddles two cache lines.
      data_ = static_cast<T*>(aligned_alloc(64, (capacity_ * sizeof(T) / 64 + 1) * 64));
      if (!data_) __builtin_abort();
    }
    return data_;
  }

 private:
  T* data_ = nullptr;
  size_t capacity_ = 0;
};
