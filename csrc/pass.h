// What one run of a program is given, checked so that no kernel reads outside a cache.
#pragma once

#include <algorithm>
#include <limits>
#include <span>
#include <stdexcept>

#include "kernels.h"

namespace saguaro {

// A batch's arrays, with their lengths.
struct Tables {
  std::span<const Row> rows;
  std::span<const int32_t> pages, slots;
  int page_size;

  Batch batch() const { return {rows.data(), pages.data(), slots.data(), page_size}; }
};

struct Pass {
  Tables whole;   // for layers that keep every position
  Tables recent;  // the same rows, with the slots of windows and logs
  std::span<const int32_t> outputs;
};

// The sizes of the smallest caches that a program uses.
struct Limits {
  int64_t whole_slots = std::numeric_limits<int32_t>::max();
  int64_t recent_slots = std::numeric_limits<int32_t>::max();
  int64_t states = std::numeric_limits<int32_t>::max();
};

inline bool is_below(int64_t index, int64_t limit) { return index >= 0 && index < limit; }

template <typename Indices>
bool all_below(const Indices& indices, int64_t limit) {
  return std::all_of(indices.begin(), indices.end(), [&](int64_t index) { return is_below(index, limit); });
}

inline bool fits(const Tables& tables, int64_t slots, int64_t states) {
  const int64_t size = tables.page_size;
  const auto row_fits = [&](const Row& row) {
    const int64_t private_slots = int64_t(row.position) + 1 - row.shared;
    return row.position >= 0 && row.shared >= 0 && row.settled >= 0 && private_slots >= 0 &&
           is_below(row.slot, slots) &&
           is_below(row.pages_at, int64_t(tables.pages.size()) - (row.shared + size - 1) / size + 1) &&
           is_below(row.private_at, int64_t(tables.slots.size()) - private_slots + 1) && is_below(row.state, states) &&
           row.save < states;
  };
  return size > 0 && all_below(tables.pages, slots / size) && all_below(tables.slots, slots) &&
         std::all_of(tables.rows.begin(), tables.rows.end(), row_fits);
}

inline void check(const Pass& pass, const Limits& limits) {
  const size_t rows = pass.whole.rows.size();
  if (!fits(pass.whole, limits.whole_slots, limits.states) || !fits(pass.recent, limits.recent_slots, limits.states) ||
      pass.recent.rows.size() != rows || !all_below(pass.outputs, rows)) {
    throw std::out_of_range("the batch names a row, slot, page or state that does not exist");
  }
}

}  // namespace saguaro
