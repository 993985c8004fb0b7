// Filters and the draw over the vocabulary. ops/noise.py defines the noise.
#pragma once

INLINE uint64_t random_bits(uint64_t key, uint64_t token) {
  uint64_t z = key + (token + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

INLINE double gumbel(uint64_t bits) {
  const double uniform = (double(bits >> 12) + 0.5) * 0x1p-52;
  return -__builtin_log(-__builtin_log1p(-uniform));
}

// No score of the block is higher. The noise is at most -ln(uniform), which the leading zeros bound,
// so nearly all tokens are dismissed without a logarithm.
INLINE Floats score_bounds(Floats logits, const Draw& rule, int first) {
  float halvings[kLanes];
  _Pragma("GCC unroll 1") for (int i = 0; i < kLanes; ++i) {
    halvings[i] = float(__builtin_clzll(random_bits(rule.key, first + i) >> 12 << 12 | 1) + 1);
  }
  // A little over ln 2, to cover rounding.
  return fma(load(halvings), splat(float(rule.temperature * 0.7)), logits);
}

void draw(const float* logits, int vocab, const Draw& rule, int count, int64_t* tokens, float* scores) {
  static thread_local Scratch<float> scratch;
  double* best = reinterpret_cast<double*>(scratch.reserve(2 * count));  // descending
  for (int i = 0; i < count; ++i) best[i] = -kInfinity, tokens[i] = -1;
  const bool noisy = rule.temperature > 0;
  for (int first = 0; first < vocab; first += kLanes) {
    Floats bounds = load_some(logits + first, vocab - first, -kInfinity);
    if (!any_at_least(bounds, rule.floor)) continue;
    if (noisy) bounds = score_bounds(bounds, rule, first);
    const float needed = float(best[count - 1]);
    if (!any_at_least(bounds, needed)) continue;
    for (int token = first; token < smaller(first + kLanes, vocab); ++token) {
      if (!(logits[token] >= rule.floor && lane_of(bounds, token - first) >= needed)) continue;
      double score = logits[token];
      if (noisy) score += rule.temperature * gumbel(random_bits(rule.key, token));
      if (!(score > best[count - 1])) continue;
      int at = count - 1;
      for (; at > 0 && score > best[at - 1]; --at) best[at] = best[at - 1], tokens[at] = tokens[at - 1];
      best[at] = score;
      tokens[at] = token;
    }
  }
  for (int i = 0; i < count; ++i) scores[i] = float(best[i]);
}

// Copies the logits that reach `floor`, and returns how many there are.
int gather(const float* logits, int vocab, float floor, float* to) {
  int count = 0;
  for (int first = 0; first < vocab; first += kLanes) {
    if (!any_at_least(load_some(logits + first, vocab - first, -kInfinity), floor)) continue;
    for (int token = first; token < smaller(first + kLanes, vocab); ++token) {
      if (logits[token] >= floor) to[count++] = logits[token];
    }
  }
  return count;
}

// The sum of e^((logit - peak) / temperature) over the logits that reach `floor`.
double mass(const float* logits, int vocab, float peak, double temperature, float floor) {
  double total = 0;
  for (int first = 0; first < vocab; first += kLanes) {
    const Floats x = load_some(logits + first, vocab - first, -kInfinity);
    total += sum(where_at_least(x, splat(floor), exp((x - splat(peak)) / splat(float(temperature)))));
  }
  return total;
}

double normalizer(const float* logits, int vocab, double temperature, float floor) {
  const float peak = largest_of(logits, vocab);
  return peak + temperature * __builtin_log(mass(logits, vocab, peak, temperature, floor));
}

float cutoff(const float* logits, int vocab, const Filter& filter) {
  static thread_local Scratch<float> scratch;
  float* kept = scratch.reserve(vocab);
  const auto descending = [](float a, float b) { return a > b; };
  const float peak = largest_of(logits, vocab);
  float floor = float(peak + filter.temperature * __builtin_log(filter.min_p));
  if (filter.top_k > 0) {
    const int count = gather(logits, vocab, floor, kept);
    if (filter.top_k < count) {
      std::nth_element(kept, kept + filter.top_k - 1, kept + count, descending);
      floor = kept[filter.top_k - 1];
    }
  }
  if (filter.top_p >= 1) return floor;

  double missing = filter.top_p * mass(logits, vocab, peak, filter.temperature, floor);
  // Tokens below this weigh less than 1 - top_p all together, so they need no sorting.
  const float slight = float(peak + filter.temperature * __builtin_log((1 - filter.top_p) / vocab));
  const int count = gather(logits, vocab, slight > floor ? slight : floor, kept);
  std::sort(kept, kept + count, descending);
  for (int i = 0; i < count && missing > 0; ++i) {
    floor = kept[i];
    missing -= __builtin_exp((double(floor) - peak) / filter.temperature);
  }
  return floor;
}
