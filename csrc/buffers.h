// Arrays that keep their memory from pass to pass, and ways to share their rows among threads.
#pragma once

#include <vector>

#include "kernels.h"
#include "pool.h"

namespace saguaro {

inline int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <typename T>
T* aligned(std::vector<T>& memory, size_t count) {
  constexpr size_t kAlignment = 64;
  const size_t needed = count + kAlignment / sizeof(T);
  if (memory.size() < needed) memory.resize(needed);
  const auto address = reinterpret_cast<uintptr_t>(memory.data());
  return memory.data() + (-address % kAlignment) / sizeof(T);
}

inline Rows rows_in(std::vector<float>& memory, int count, int width) {
  // An odd number of cache lines, so that the same column of many rows shares no cache set.
  const size_t stride = (ceil_div(width, kLanes) | 1) * kLanes;
  return {aligned(memory, count * stride), stride, 0, count};
}

// Part `index` of `parts` nearly equal ones.
inline Rows part_of(Rows all, int index, int parts) {
  const int first = int64_t(all.count) * index / parts, end = int64_t(all.count) * (index + 1) / parts;
  return {all.data, all.stride, all.first + first, end - first};
}

// Calls body(index, row) for each row.
template <typename Body>
void each_row(Pool& pool, Rows all, int width, Body body) {
  // Less work than this is quicker done than handed to another thread.
  constexpr int kFloatsPerItem = 8192;
  const int items = ceil_div(all.count, ceil_div(kFloatsPerItem, width));
  pool.for_each(items, [&](int item) {
    const Rows part = part_of(all, item, items);
    for (int row = part.first; row < part.first + part.count; ++row) body(row, all[row]);
  });
}

}  // namespace saguaro
