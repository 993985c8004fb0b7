// Splits each op into items for the pool. The split decides who computes an output, never how.
#include "program.h"

#include <algorithm>
#include <cmath>

namespace saguaro {
namespace {

constexpr size_t kAlignment = 64;
// Less work than this is quicker done than handed to another thread.
constexpr int kFloatsPerItem = 8192;
// Queries that read a KV head together. Their scores should stay in the second cache.
constexpr int kQueriesPerItem = 48;

int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <typename T>
T* aligned(std::vector<T>& memory, size_t count) {
  const size_t needed = count + kAlignment / sizeof(T);
  if (memory.size() < needed) memory.resize(needed);
  const auto address = reinterpret_cast<uintptr_t>(memory.data());
  return memory.data() + (-address % kAlignment) / sizeof(T);
}

// Part `index` of `parts` nearly equal ones.
Rows part_of(Rows all, int index, int parts) {
  const int first = int64_t(all.count) * index / parts, end = int64_t(all.count) * (index + 1) / parts;
  return {all.data, all.stride, first, end - first};
}

}  // namespace

void Program::append(Value out, std::function<void()> step) {
  if (out.buffer >= int(buffers_.size())) buffers_.resize(out.buffer + 1);
  steps_.push_back(std::move(step));
}

Rows Program::rows_of(Value value) {
  const int count = value.outputs_only ? output_count_ : row_count_;
  if (value.buffer == result_buffer_) return {destination_, size_t(value.width), 0, count};
  // An odd number of cache lines, so that the same column of many rows shares no cache set.
  const size_t stride = (ceil_div(value.width, kLanes) | 1) * kLanes;
  return {aligned(buffers_[value.buffer], count * stride), stride, 0, count};
}

template <typename Body>
void Program::each_row(Value value, Body body) {
  const Rows all = rows_of(value);
  const int items = ceil_div(all.count, ceil_div(kFloatsPerItem, value.width));
  pool_->for_each(items, [&](int item) {
    const Rows part = part_of(all, item, items);
    for (int row = part.first; row < part.first + part.count; ++row) body(row, all[row]);
  });
}

void Program::embed(const Matrix& table, int first, Value out) {
  append(out, [=, this, product = kernels_.product(table)] {
    each_row(out, [&](int row, float* to) {
      const int channel = batch_.rows[row].token - first;
      if (channel >= 0 && channel < table.outputs) {
        product.read_channel(table, channel, to);
      } else {
        std::fill_n(to, out.width, 0.0f);
      }
    });
  });
}

void Program::rotary(const float* frequencies, float scale, Value out) {
  append(out, [=, this] {
    each_row(out, [&](int row, float* to) {
      const int half = out.width / 2;
      for (int i = 0; i < half; ++i) {
        const float angle = float(batch_.rows[row].position) * frequencies[i];
        to[i] = std::cos(angle) * scale;
        to[half + i] = std::sin(angle) * scale;
      }
    });
  });
}

void Program::add(Value a, Value b, Value out) {
  append(out, [=, this] {
    const Rows left = rows_of(a), right = rows_of(b);
    each_row(out, [&](int row, float* to) { kernels_.add(left[row], right[row], to, out.width); });
  });
}

void Program::join(Value a, Value b, Value out) {
  append(out, [=, this] {
    const Rows left = rows_of(a), right = rows_of(b);
    each_row(out, [&](int row, float* to) { std::copy_n(right[row], b.width, std::copy_n(left[row], a.width, to)); });
  });
}

void Program::norm(Value x, const float* weight, float eps, Value out) {
  append(out, [=, this] {
    const Rows from = rows_of(x);
    each_row(out, [&](int row, float* to) { kernels_.norm(from[row], weight, eps, to, out.width); });
  });
}

void Program::gate(Value gate_up, Value out) {
  append(out, [=, this] {
    const Rows from = rows_of(gate_up);
    each_row(out, [&](int row, float* to) { kernels_.gate(from[row], to, out.width); });
  });
}

void Program::outputs(Value x, Value out) {
  append(out, [=, this] {
    const Rows from = rows_of(x);
    each_row(out, [&](int row, float* to) { std::copy_n(from[outputs_[row]], out.width, to); });
  });
}

void Program::visit(Value x, std::function<void(Rows)> visitor) {
  append(x, [=, this] { visitor(rows_of(x)); });
}

void Program::linear(Value x, const Matrix& matrix, Value out) {
  append(out, [=, this, product = kernels_.product(matrix)] { multiply(matrix, product, rows_of(x), rows_of(out)); });
}

void Program::multiply(const Matrix& matrix, const Product& product, Rows x, Rows out) {
  if (x.count == 0) return;
  const int tiles = ceil_div(x.count, product.tile_rows);
  const size_t row_bytes = product.row_bytes(matrix);
  uint8_t* prepared = aligned(prepared_, x.count * row_bytes);
  pool_->for_each(tiles, [&](int tile) {
    const Rows rows = part_of(x, tile, tiles);
    product.prepare(matrix, rows, prepared + rows.first * row_bytes);
  });

  // Items shrink: the first are long streams of memory, and the last even out the threads.
  const int strips = matrix.panels / kStripPanels, shares = 2 * pool_->threads() - 1;
  bounds_.assign(1, 0);
  while (bounds_.back() < strips) bounds_.push_back(bounds_.back() + ceil_div(strips - bounds_.back(), shares));
  pool_->for_each(bounds_.size() - 1, [&](int item) {
    // A strip takes its panels `length` apart, so that each follows on from the last strip's.
    const int first = bounds_[item] * kStripPanels, length = bounds_[item + 1] - bounds_[item];
    for (int panel = first; panel < first + length; ++panel) {
      for (int tile = 0; tile < tiles; ++tile) {
        const Rows rows = part_of(out, tile, tiles);
        product.multiply(matrix, prepared + rows.first * row_bytes, panel, length, rows);
      }
    }
  });
}

void Program::attention(Value qkv, Value cos_sin, const Cache& cache, const HeadNorm& norms, Value out) {
  append(out, [=, this] {
    const int heads = out.width / cache.head_dim;
    const Rows angles = rows_of(cos_sin);
    each_row(qkv, [&](int row, float* x) {
      kernels_.rotate_and_store(cache, norms, heads, angles[row], batch_.rows[row].slot, x);
    });
    attend(cache, heads, rows_of(qkv), rows_of(out));
  });
}

void Program::attend(const Cache& cache, int heads, Rows qkv, Rows out) {
  // Fewer rows an item where the KV heads alone would not go round the threads.
  const int spread = ceil_div(qkv.count * cache.kv_heads, pool_->threads());
  const int most = std::min(spread, ceil_div(kQueriesPerItem, heads / cache.kv_heads));
  bounds_.assign(1, 0);
  for (int row = 1; row <= qkv.count; ++row) {
    if (row == qkv.count || row - bounds_.back() == most ||
        batch_.rows[row].pages_at != batch_.rows[row - 1].pages_at) {
      bounds_.push_back(row);
    }
  }
  const int tiles = bounds_.size() - 1;
  pool_->for_each(tiles * cache.kv_heads, [&](int item) {
    const int first = bounds_[item % tiles], count = bounds_[item % tiles + 1] - first;
    kernels_.attend(cache, batch_, heads, item / tiles, {qkv.data, qkv.stride, first, count},
                    {out.data, out.stride, first, count});
  });
}

void Program::run(Pool& pool, const Batch& batch, int rows, const int32_t* outputs, int output_count, Value result,
                  float* destination) {
  const Pool::Turn turn = pool.take_turn();
  pool_ = &pool;
  batch_ = batch;
  row_count_ = rows;
  outputs_ = outputs;
  output_count_ = output_count;
  destination_ = destination;
  for (size_t step = 0; step < steps_.size(); ++step) {
    // Earlier values may have used the result's buffer.
    result_buffer_ = step + 1 == steps_.size() ? result.buffer : -1;
    steps_[step]();
  }
}

}  // namespace saguaro
