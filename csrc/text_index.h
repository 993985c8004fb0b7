// Finds where a text has ended as a given context does, and what came next. drafters/ngram uses it.
//
// As in LZ77, each position is chained to the last one whose n-gram has the same hash. Adding a token takes constant
// time, and so does a search, since it follows each chain only so far.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

namespace saguaro {

class TextIndex {
 public:
  // A match of this length is as good as any longer one.
  static constexpr int kLongest = 32;

  struct Match {
    int32_t token;  // that followed it
    int length;
  };

  size_t size() const { return tokens_.size(); }

  // A negative token parts two texts, and is never offered.
  void extend(std::span<const int32_t> tokens) {
    size_t first = tokens_.size();
    tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
    if (tokens_.size() > chains_[0].heads.size()) {
      for (Chain& chain : chains_) chain.heads.assign(2 * tokens_.size(), kNone);
      first = 0;
    }
    for (size_t order = 0; order < kOrders.size(); ++order) {
      Chain& chain = chains_[order];
      chain.earlier.resize(tokens_.size(), kNone);
      for (size_t next = std::max<size_t>(first, kOrders[order]); next < tokens_.size(); ++next) {
        int32_t& head = chain.heads[hash(std::span(tokens_).first(next).last(kOrders[order])) % chain.heads.size()];
        chain.earlier[next] = std::exchange(head, next);
      }
    }
  }

  // Each token that has followed an end of the context, with its longest match. The longest come first, and of equals
  // the latest.
  std::vector<Match> continuations(std::span<const int32_t> context) const {
    std::vector<Match> found;
    for (size_t order = 0; order < kOrders.size() && !tokens_.empty(); ++order) {
      if (context.size() < kOrders[order]) continue;
      const Chain& chain = chains_[order];
      int32_t next = chain.heads[hash(context.last(kOrders[order])) % chain.heads.size()];
      for (int step = 0; step < kMostSteps && next != kNone; ++step, next = chain.earlier[next]) {
        const Match match{tokens_[next], match_length(context, next)};
        if (match.token < 0 || match.length < int(kOrders[order])) continue;
        const auto known = std::ranges::find(found, match.token, &Match::token);
        if (known != found.end() && known->length >= match.length) continue;
        if (known != found.end()) found.erase(known);
        found.push_back(match);
      }
    }
    std::ranges::stable_sort(found, std::greater{}, &Match::length);
    return found;
  }

 private:
  // Short n-grams find any match. Long ones find a long match that lies behind many short ones.
  static constexpr std::array<size_t, 3> kOrders = {12, 3, 1};
  static constexpr int kMostSteps = 24;
  static constexpr int32_t kNone = -1;

  // Both hold the position after an n-gram.
  struct Chain {
    std::vector<int32_t> heads, earlier;
  };

  static uint64_t hash(std::span<const int32_t> ngram) {
    uint64_t value = 0;
    for (const int32_t token : ngram) value = (value + uint32_t(token) + 1) * 0x9e3779b97f4a7c15;
    return value >> 32;
  }

  int match_length(std::span<const int32_t> context, int next) const {
    const int most = std::min({kLongest, next, int(context.size())});
    int length = 0;
    while (length < most && tokens_[next - 1 - length] == context[context.size() - 1 - length]) ++length;
    return length;
  }

  std::vector<int32_t> tokens_;
  std::array<Chain, kOrders.size()> chains_;
};

}  // namespace saguaro
