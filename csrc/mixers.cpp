// The ops in which a row sees earlier positions, split into items for the pool.
#include <numeric>

#include "program.h"

namespace saguaro {
namespace {

// Queries that read a KV head together. Their scores should stay in the second cache.
constexpr int kQueriesPerItem = 48;
constexpr int kChannelsPerItem = 1024;

}  // namespace

Batch Program::batch_for(const Tables& tables, Value value) {
  Batch batch = tables.batch();
  if (value.outputs_only) {
    output_rows_.clear();
    for (const int32_t row : pass_.outputs) output_rows_.push_back(tables.rows[row]);
    batch.rows = output_rows_.data();
  }
  return batch;
}

void Program::store(Value qkv, Value cos_sin, const Cache& cache, const Attending& rule) {
  int64_t& slots = rule.window ? limits_.recent_slots : limits_.whole_slots;
  slots = std::min<int64_t>(slots, cache.slots);
  append(qkv, [=, this] {
    const Batch batch = batch_for(rule.window ? pass_.recent : pass_.whole, qkv);
    const Rows angles = rows_of(cos_sin);
    each_row(qkv, [&](int row, float* x) {
      kernels_.rotate_and_store(cache, rule, angles[row], cos_sin.width / 2, batch.rows[row].slot, x);
    });
  });
}

void Program::attention(Value qkv, Value cos_sin, const Cache& cache, const Attending& rule, Value out) {
  if (rule.block >= 0) {
    limits_.least_block = std::min(limits_.least_block, rule.block);
    limits_.most_block = std::max(limits_.most_block, rule.block);
  }
  store(qkv, cos_sin, cache, rule);
  append(out, [=, this] {
    attend(cache, batch_for(rule.window ? pass_.recent : pass_.whole, qkv), rule, rows_of(qkv), rows_of(out));
  });
}

void Program::attend(const Cache& cache, const Batch& batch, const Attending& rule, Rows qkv, Rows out) {
  // Fewer rows an item where the KV heads alone would not go round the threads.
  const int spread = ceil_div(qkv.count * cache.kv_heads, pool_->threads());
  const int most = std::min(spread, ceil_div(kQueriesPerItem, rule.heads / cache.kv_heads));
  bounds_.assign(1, 0);
  for (int row = 1; row <= qkv.count; ++row) {
    if (row == qkv.count || row - bounds_.back() == most || batch.rows[row].pages_at != batch.rows[row - 1].pages_at) {
      bounds_.push_back(row);
    }
  }
  const int tiles = bounds_.size() - 1;
  pool_->for_each(tiles * cache.kv_heads, [&](int item) {
    const int first = bounds_[item % tiles], count = bounds_[item % tiles + 1] - first;
    kernels_.attend(cache, batch, rule, item / tiles, {qkv.data, qkv.stride, first, count},
                    {out.data, out.stride, first, count});
  });
}

void Program::limit_to(const Memory& memory) {
  limits_.recent_slots = std::min<int64_t>(limits_.recent_slots, memory.slots);
  limits_.states = std::min<int64_t>(limits_.states, memory.state_count);
}

// The rows of each state. They are found once a run.
const std::vector<Sequence>& Program::sequences() {
  if (!sequences_.empty()) return sequences_;
  const std::span<const Row> rows = pass_.recent.rows;
  by_sequence_.resize(rows.size());
  std::iota(by_sequence_.begin(), by_sequence_.end(), 0);
  std::stable_sort(by_sequence_.begin(), by_sequence_.end(),
                   [&](int a, int b) { return rows[a].state < rows[b].state; });
  for (const int& row : by_sequence_) {
    if (sequences_.empty() || rows[row].state != rows[*sequences_.back().rows].state) sequences_.push_back({&row, 0});
    ++sequences_.back().count;
  }
  return sequences_;
}

void Program::convolve(const Memory& memory, const float* taps, Rows x, Rows out) {
  const std::vector<Sequence>& all = sequences();
  const int parts = ceil_div(memory.channels, kChannelsPerItem);
  pool_->for_each(all.size() * parts, [&](int item) {
    const int first = item % parts * kChannelsPerItem, end = std::min(memory.channels, first + kChannelsPerItem);
    kernels_.convolve(memory, pass_.recent.batch(), all[item / parts], taps, first, end, x, out);
  });
}

void Program::convolve(Value x, const Memory& memory, const float* taps, const float* bias, Value out) {
  limit_to(memory);
  append(out, [=, this] {
    convolve(memory, taps, rows_of(x), rows_of(out));
    if (bias) each_row(out, [&](int, float* to) { kernels_.add(to, bias, to, out.width); });
  });
}

void Program::convolve_block(Value x, Value changes, const float* taps, int tap_count, Value out) {
  append(out, [=, this] {
    const Rows from = rows_of(x), changed = rows_of(changes);
    const int groups = changes.width / tap_count, group_size = x.width / groups;
    each_row(out, [&](int row, float* to) {
      const Row& own = pass_.whole.rows[row];
      const int reach = std::min({tap_count - 1, own.position - own.settled, row});
      std::fill_n(to, out.width, 0.0f);
      for (int back = 0; back <= reach; ++back) {
        const float *earlier = from[row - back], *tap = taps + back * x.width;
        for (int group = 0; group < groups; ++group) {
          const float change = changed[row][back * groups + group];
          for (int i = group * group_size; i < (group + 1) * group_size; ++i) to[i] += (tap[i] + change) * earlier[i];
        }
      }
    });
  });
}

void Program::delta_net(Value x, const Memory& memory, const DeltaRule& rule, Value out) {
  limit_to(memory);
  append(out, [=, this] {
    const Rows from = rows_of(x), to = rows_of(out), convolved = rows_in(convolved_, from.count, memory.channels);
    convolve(memory, rule.taps, from, convolved);
    const std::vector<Sequence>& all = sequences();
    pool_->for_each(all.size() * memory.heads, [&](int item) {
      const Sequence sequence = all[item / memory.heads];
      kernels_.delta_head(memory, pass_.recent.batch(), sequence, rule, item % memory.heads, from, convolved, to);
    });
  });
}

}  // namespace saguaro
