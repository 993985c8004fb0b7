#include "experts.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace saguaro {

// Takes the best experts in order. Ties go to the lower index.
void Mixture::route(const Routing& routing, float* scores, int count, Choice* chosen) {
  const float peak = *std::max_element(scores, scores + count);
  float total = 0;
  for (int e = 0; e < count; ++e) {
    scores[e] = routing.is_sigmoid ? 1 / (1 + std::exp(-scores[e])) : std::exp(scores[e] - peak);
    total += scores[e];
  }
  const auto merit = [&](int e) { return scores[e] + (routing.selection_bias ? routing.selection_bias[e] : 0); };
  float kept = 0;
  for (int rank = 0; rank < routing.chosen; ++rank) {
    int best = 0;
    for (int e = 1; e < count; ++e) best = merit(e) > merit(best) ? e : best;
    chosen[rank] = {best, scores[best], 0};
    kept += scores[best];
    scores[best] = -INFINITY;
  }
  // Sigmoids may all be near zero, so their sum is given a floor.
  const float whole = routing.is_sigmoid ? 1 : total, part = routing.is_sigmoid ? kept + 1e-6f : kept;
  for (int rank = 0; rank < routing.chosen; ++rank) {
    const float own = routing.expert_scales ? routing.expert_scales[chosen[rank].expert] : 1;
    chosen[rank].weight *= routing.scale * own / (routing.renormalizes ? part : whole);
  }
}

void Mixture::sort_by_expert(int experts, int chosen) {
  starts_.assign(experts + 1, 0);
  for (const Choice& choice : choices_) ++starts_[choice.expert];
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  sources_.resize(choices_.size());
  for (int index = choices_.size() - 1; index >= 0; --index) {
    choices_[index].place = --starts_[choices_[index].expert];
    sources_[choices_[index].place] = index / chosen;
  }
}

std::span<const Group> Mixture::groups_of(const Bank& bank) {
  groups_.clear();
  for (size_t e = 0; e < bank.size(); ++e) {
    if (starts_[e + 1] > starts_[e]) groups_.push_back({&bank[e], starts_[e], starts_[e + 1] - starts_[e]});
  }
  // The longest work goes first, so that the threads finish together.
  std::sort(groups_.begin(), groups_.end(), [](const Group& a, const Group& b) { return a.count > b.count; });
  return groups_;
}

int Mixture::expert_at(int place) const { return std::ranges::upper_bound(starts_, place) - starts_.begin() - 1; }

// Each expert takes its inputs in an order of its own, and so prepares its own rows.
void Mixture::multiply_reordered(const Product& product, Pool& pool, const Bank& bank, Rows x, Rows out) {
  const Rows copies = rows_in(copies_, out.count, bank[0].inputs);
  const auto prepare = [&](int first, int count, uint8_t* to) {
    for (int place = first; place < first + count; ++place)
      std::copy_n(x[sources_[place]], bank[0].inputs, copies[place]);
    product.prepare(bank[expert_at(first)], {copies.data, copies.stride, first, count}, to);
  };
  products_.multiply(pool, product, groups_of(bank), prepare, out);
}

// Each row is prepared once, and then copied into the tiles of the experts that it chose.
void Mixture::multiply_inputs(const Kernels& kernels, Pool& pool, const Bank& bank, Rows x, Rows out) {
  const Product product = kernels.product(bank[0].encoding);
  if (bank[0].order) return multiply_reordered(product, pool, bank, x, out);
  const size_t row_bytes = product.row_bytes(bank[0]), step_bytes = product.prepared_bytes;
  uint8_t* inputs = aligned(inputs_, x.count * row_bytes);
  each_row(pool, x, bank[0].inputs,
           [&](int row, float*) { product.prepare(bank[0], {x.data, x.stride, row, 1}, inputs + row * row_bytes); });
  const auto gather = [&](int first, int count, uint8_t* to) {
    for (size_t step = 0; step < row_bytes; step += step_bytes) {
      for (int place = first; place < first + count; ++place, to += step_bytes) {
        std::memcpy(to, inputs + sources_[place] * row_bytes + step, step_bytes);
      }
    }
  };
  products_.multiply(pool, product, groups_of(bank), gather, out);
}

void Mixture::run(const Kernels& kernels, Pool& pool, const Experts& experts, Rows x, Rows scores, Rows out) {
  const Matrix& down = experts.down[0];
  const int count = experts.down.size(), chosen = experts.routing.chosen, places = x.count * chosen;
  choices_.resize(places);
  each_row(pool, scores, count * chosen,
           [&](int row, float* own) { route(experts.routing, own, count, &choices_[row * chosen]); });
  sort_by_expert(count, chosen);

  const Rows gate_ups = rows_in(gate_ups_, places, 2 * down.inputs);
  Rows columns = gate_ups;
  for (const Bank& bank : experts.gate_up) {
    multiply_inputs(kernels, pool, bank, x, columns);
    columns.data += bank[0].outputs;
  }

  const Product product = kernels.product(down.encoding);
  const Rows results = rows_in(results_, places, down.outputs);
  const auto gate = [&](int first, int rows, uint8_t* to) {
    for (int place = first; place < first + rows; ++place) {
      kernels.gate(experts.activation, gate_ups[place], gate_ups[place], down.inputs);
    }
    product.prepare(experts.down[expert_at(first)], {gate_ups.data, gate_ups.stride, first, rows}, to);
  };
  products_.multiply(pool, product, groups_of(experts.down), gate, results);

  each_row(pool, out, down.outputs * chosen, [&](int row, float* sums) {
    std::fill_n(sums, down.outputs, 0.0f);
    for (const Choice& choice : std::span(choices_).subspan(row * chosen, chosen)) {
      kernels.add_weighted(results[choice.place], choice.weight, sums, down.outputs);
    }
  });
}

}  // namespace saguaro
