// The ops that run outside a model's pass: copies within the caches, and sampling. Each checks its arrays first.
#pragma once

#include <cstring>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "arrays.h"
#include "branches.h"
#include "dispatch.h"
#include "pass.h"
#include "pool.h"

namespace saguaro {

inline void check_copies(const std::vector<int>& from, const std::vector<int>& to, int limit) {
  if (from.size() != to.size() || !all_below(from, limit) || !all_below(to, limit)) {
    throw std::out_of_range("a copy names a slot or state that does not exist");
  }
}

// An instruction set and the threads that run it.
struct Machine {
  const Kernels* kernels = nullptr;
  std::unique_ptr<Pool> pool;

  Machine(const Machine&) = delete;
  Machine(const std::string& isa, int threads, std::vector<int> cores) {
    for (const auto& [name, table] : supported_kernels()) {
      if (name == isa) kernels = table;
    }
    if (!kernels) throw std::invalid_argument("this CPU does not run " + isa);
    pool = std::make_unique<Pool>(threads, std::move(cores));
  }

  template <typename Rows, typename Body>
  void each_row(const Rows& logits, size_t rules, Body body) {
    if (logits.shape(1) == 0 || logits.stride(1) != 1 || logits.shape(0) != rules)
      throw std::invalid_argument("bad logits");
    const Pool::Turn turn = pool->take_turn();
    pool->for_each(rules, [&](int row) { body(row, logits.data() + row * logits.stride(0)); });
  }

  void copy_slots(const std::vector<Cache>& layers, const std::vector<int>& from, const std::vector<int>& to) {
    for (const Cache& layer : layers) check_copies(from, to, layer.slots);
    const Pool::Turn turn = pool->take_turn();
    pool->for_each(layers.size(), [&](int layer) {
      for (size_t i = 0; i < from.size(); ++i) kernels->copy_slot(layers[layer], from[i], to[i]);
    });
  }

  void copy_states(const std::vector<Memory>& layers, const std::vector<int>& from, const std::vector<int>& to) {
    for (const Memory& layer : layers) check_copies(from, to, layer.state_count);
    const Pool::Turn turn = pool->take_turn();
    pool->for_each(layers.size(), [&](int layer) {
      float* states = layers[layer].states;
      const size_t size = layers[layer].state_floats();
      for (size_t i = 0; i < from.size(); ++i) std::memmove(states + to[i] * size, states + from[i] * size, 4 * size);
    });
  }

  void fold(const std::vector<Memory>& layers, int state, int position, const std::vector<int>& slots) {
    for (const Memory& layer : layers) {
      if (position < 0 || !is_below(state, layer.state_count) || !all_below(slots, layer.slots)) {
        throw std::out_of_range("the path names a slot or state that does not exist");
      }
    }
    const Pool::Turn turn = pool->take_turn();
    pool->for_each(layers.size(),
                   [&](int layer) { kernels->fold(layers[layer], state, position, slots.data(), slots.size()); });
  }

  void penalize(const WritableLogits& logits, const Array<const int64_t, 1>& owners,
                const Array<const int64_t, 2>& paths, const Array<const int32_t, 2>& tokens,
                const Array<const float, 2>& counts, const Array<const float, 2>& amounts) {
    const size_t depth = paths.shape(1), width = tokens.shape(1), sequences = tokens.shape(0);
    if (paths.shape(0) != owners.size() || counts.shape(0) != sequences || counts.shape(1) != width ||
        amounts.shape(0) != sequences || amounts.shape(1) != 3 ||
        !all_below(std::span(owners.data(), owners.size()), sequences)) {
      throw std::out_of_range("the penalties name a sequence that does not exist");
    }
    each_row(logits, owners.size(), [&](int row, float* x) {
      const int64_t owner = owners(row);
      saguaro::penalize({x, logits.shape(1)}, {amounts(owner, 0), amounts(owner, 1), amounts(owner, 2)},
                        {tokens.data() + owner * width, width}, counts.data() + owner * width,
                        {paths.data() + row * depth, depth});
    });
  }

  // `tokens` has a row for each row of the logits, or one for all.
  void spread(const Logits& logits, const Array<const int64_t, 2>& tokens, const Array<float, 2>& out) {
    const size_t width = logits.shape(1), vocab = out.shape(1);
    const bool is_shared = tokens.shape(0) == 1;
    if (tokens.shape(1) != width || !(is_shared || tokens.shape(0) == out.shape(0))) {
      throw std::invalid_argument("the tokens do not have the logits' shape");
    }
    each_row(logits, out.shape(0), [&](int row, const float* x) {
      saguaro::spread({x, width}, tokens.data() + (is_shared ? 0 : row * width), {out.data() + row * vocab, vocab});
    });
  }

  std::vector<float> cutoffs(const Logits& logits,
                             const std::vector<std::tuple<double, int, double, double>>& filters) {
    std::vector<float> floors(filters.size());
    each_row(logits, filters.size(), [&](int row, const float* x) {
      const auto [temperature, top_k, top_p, min_p] = filters[row];
      floors[row] = kernels->cutoff(x, logits.shape(1), {temperature, top_p, min_p, top_k});
    });
    return floors;
  }

  std::vector<double> normalizers(const Logits& logits, const std::vector<std::tuple<double, float>>& rules) {
    std::vector<double> found(rules.size());
    each_row(logits, rules.size(), [&](int row, const float* x) {
      const auto [temperature, floor] = rules[row];
      found[row] = kernels->normalizer(x, logits.shape(1), temperature, floor);
    });
    return found;
  }

  void draw(const Logits& logits, const Array<const double, 1>& temperatures, const Array<const double, 1>& floors,
            const Array<const uint64_t, 1>& keys, const Array<int64_t, 2>& tokens, const Array<float, 2>& scores) {
    const size_t rows = keys.size(), count = tokens.shape(1);
    if (temperatures.size() != rows || floors.size() != rows || tokens.shape(0) != rows || scores.shape(0) != rows ||
        scores.shape(1) != count || count == 0) {
      throw std::invalid_argument("the arrays of a draw differ in size");
    }
    each_row(logits, keys.size(), [&](int row, const float* x) {
      const Draw rule{temperatures(row), float(floors(row)), keys(row)};
      kernels->draw(x, logits.shape(1), rule, count, tokens.data() + row * count, scores.data() + row * count);
    });
  }
};

}  // namespace saguaro
