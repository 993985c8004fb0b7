// The bookkeeping ops of branches. They gain nothing from vectors, so all instruction sets share them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numeric>
#include <span>
#include <stdexcept>
#include <vector>

namespace saguaro {

// Marks the best `quotas[g]` positive scores of each group g. Ties go to the lower index.
inline void choose(std::span<const double> scores, const int64_t* groups, std::span<const int64_t> quotas,
                   bool* chosen) {
  std::vector<int> ends(quotas.size() + 1);
  for (size_t i = 0; i < scores.size(); ++i) {
    chosen[i] = false;
    if (!(scores[i] > 0)) continue;
    if (size_t(groups[i]) >= quotas.size()) throw std::out_of_range("a score is in a group that does not exist");
    ++ends[groups[i] + 1];
  }
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  // Filling moves each group's start along to its end.
  std::vector<int> members(ends.back());
  for (size_t i = 0; i < scores.size(); ++i) {
    if (scores[i] > 0) members[ends[groups[i]]++] = i;
  }
  const auto is_better = [&](int a, int b) { return scores[a] > scores[b] || (scores[a] == scores[b] && a < b); };
  auto first = members.begin();
  for (size_t group = 0; group < quotas.size(); ++group) {
    const auto end = members.begin() + ends[group];
    const auto cut = first + std::clamp<int64_t>(quotas[group], 0, end - first);
    std::nth_element(first, cut, end, is_better);
    for (; first != cut; ++first) chosen[*first] = true;
    first = end;
  }
}

// Gives each token the highest of the logits that stand for it. An id outside the vocabulary is dropped.
inline void spread(std::span<const float> logits, const int64_t* tokens, std::span<float> out) {
  std::fill(out.begin(), out.end(), -std::numeric_limits<float>::infinity());
  for (size_t i = 0; i < logits.size(); ++i) {
    if (size_t(tokens[i]) < out.size()) out[tokens[i]] = std::max(out[tokens[i]], logits[i]);
  }
}

struct Penalty {
  float repetition, frequency, presence;

  float applied(float logit, float count) const {
    const float scaled = logit > 0 ? logit / repetition : logit * repetition;
    return scaled - frequency * count - presence * float(count > 0);
  }
};

// Penalises one row for its sequence's `tokens`, generated `counts` times each, and for the tokens of its
// own `path`. An id outside the vocabulary is padding.
inline void penalize(std::span<float> logits, const Penalty& penalty, std::span<const int32_t> tokens,
                     const float* counts, std::span<const int64_t> path) {
  // How often each token is on the path. It is all zeros between calls.
  static thread_local std::vector<float> scratch;
  if (scratch.size() < logits.size()) scratch.resize(logits.size());
  float* on_path = scratch.data();
  const auto apply = [&](size_t token, float count) {
    logits[token] = penalty.applied(logits[token], count + on_path[token]);
    on_path[token] = 0;
  };
  for (const size_t token : path) {
    if (token < logits.size()) ++on_path[token];
  }
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (size_t(tokens[i]) < logits.size()) apply(tokens[i], counts[i]);
  }
  for (const size_t token : path) {
    if (token < logits.size() && on_path[token] > 0) apply(token, 0);
  }
}

}  // namespace saguaro
