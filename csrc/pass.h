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
  // For each strip of the last product, whether its logits are wanted. One of another length asks for all.
  std::span<const bool> shortlist = {};
};

// The sizes of the smallest caches that a program uses.
struct Limits {
  int64_t whole_slots = std::numeric_limits<int32_t>::max();
  int64_t recent_slots = std::numeric_limits<int32_t>::max();
  int64_t states = std::numeric_limits<int32_t>::max();
  // The narrowest and the widest block of any attention that has one; see Attending.
  int least_block = std::numeric_limits<int32_t>::max(), most_block = -1;
};

inline bool is_below(int64_t index, int64_t limit) { return index >= 0 && index < limit; }

template <typename Indices>
bool all_below(const Indices& indices, int64_t limit) {
  return std::all_of(indices.begin(), indices.end(), [&](int64_t index) { return is_below(index, limit); });
}

inline bool fits(const Tables& tables, int64_t slots, int64_t states) {
  const int64_t size = tables.page_size;
  const auto row_fits = [&](const Row& row) {
    const int64_t private_slots = std::max<int64_t>(0, int64_t(row.position) + 1 - row.shared);
    return row.position >= 0 && row.shared >= 0 && row.settled >= 0 && is_below(row.slot, slots) &&
           is_below(row.pages_at, int64_t(tables.pages.size()) - (row.shared + size - 1) / size + 1) &&
           is_below(row.private_at, int64_t(tables.slots.size()) - private_slots + 1) && is_below(row.state, states) &&
           row.save < states;
  };
  return size > 0 && all_below(tables.pages, slots / size) && all_below(tables.slots, slots) &&
         std::all_of(tables.rows.begin(), tables.rows.end(), row_fits);
}

// A row that sees a block must lie in it or just after it, and have a slot for each of its positions.
inline bool fits_blocks(const Tables& tables, const Limits& limits) {
  return std::all_of(tables.rows.begin(), tables.rows.end(), [&](const Row& row) {
    const int64_t least_horizon = int64_t(row.settled) + limits.least_block;
    const int64_t private_slots = int64_t(row.settled) + limits.most_block - row.shared;
    return least_horizon >= std::max({1, row.position, row.shared}) &&
           row.private_at + private_slots <= int64_t(tables.slots.size());
  });
}

inline void check(const Pass& pass, const Limits& limits) {
  const size_t rows = pass.whole.rows.size();
  const bool has_blocks = limits.most_block >= 0;
  if (!fits(pass.whole, limits.whole_slots, limits.states) || !fits(pass.recent, limits.recent_slots, limits.states) ||
      (has_blocks && !(fits_blocks(pass.whole, limits) && fits_blocks(pass.recent, limits))) ||
      pass.recent.rows.size() != rows || !all_below(pass.outputs, rows)) {
    throw std::out_of_range("the batch names a row, slot, page or state that does not exist");
  }
}

}  // namespace saguaro
