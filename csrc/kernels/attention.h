// Paged attention, in which rows that share a page table read it once.
//
// A score is one lane's sum over the head's dimensions. Scores are laid out by position, the
// softmax reduces them in a fixed shape, and values are added in order of position. None of this
// depends on which slots hold the keys or on the other rows. A position that has left a row's window
// has the weight zero, which changes no sum.
#pragma once

// Consecutive positions in consecutive slots of one group of kLanes.
struct Run {
  int position, slot, count;
  int later_slot;  // one that will be read soon
};

// Runs whose values are added in one go. They stay in the first cache meanwhile.
struct Runs {
  static constexpr int kMost = 4;
  Run all[kMost];
  int count = 0;

  const Run* begin() const { return all; }
  const Run* end() const { return all + count; }
};

template <typename Visit>
INLINE void each_shared_run(const Batch& batch, const Row& row, int from, int to, Visit visit) {
  const int32_t* pages = batch.pages + row.pages_at;
  const int size = batch.page_size;
  for (int position = from; position < to;) {
    const int within = position % size, slot = pages[position / size] * size + within;
    const int count = smaller(to - position, smaller(size - within, kLanes - slot % kLanes));
    const int later = smaller(position + Runs::kMost * kLanes, to - 1);
    visit(Run{position, slot, count, pages[later / size] * size + later % size});
    position += count;
  }
}

template <typename Visit>
INLINE void each_private_run(const Batch& batch, const Row& row, int from, int to, Visit visit) {
  const int32_t* slots = batch.slots + row.private_at;
  for (int i = larger(0, from - row.shared), total = to - row.shared; i < total;) {
    int count = 1;
    while (i + count < total && slots[i + count] == slots[i] + count && slots[i + count] % kLanes) ++count;
    visit(Run{row.shared + i, slots[i], count, slots[i]});
    i += count;
  }
}

// The queries of one KV head. Each has a row in `queries`, `scores` and `mixed`.
template <typename T>
struct Attention {
  // A score has two accumulators, for even and odd dimensions, to halve its chain of additions.
  static constexpr int kScoreQueries = kAccumulators >= 16 ? 8 : kAccumulators / 2;
  static constexpr int kMixVectors = kAccumulators >= 16 ? 4 : 2;
  static constexpr int kMixQueries = kAccumulators / kMixVectors;

  const Cache& cache;
  int kv_head;
  int origin;  // the position of the first score
  Rows queries, scores, mixed;

  template <int Q>
  void score_tile(int query, Run run) const {
    const T* keys = keys_of<T>(cache, run.slot, kv_head);
    const T* later = keys_of<T>(cache, run.later_slot, kv_head);
    if constexpr (kHasScales<T>) __builtin_prefetch(key_scales_of(cache, run.later_slot, kv_head), 0, 2);
    Floats sums[Q][2] = {};
    for (int d = 0; d < cache.head_dim; d += 2) {
      UNROLL for (int odd = 0; odd < 2; ++odd) {
        if (!odd || sizeof(T) == 4) __builtin_prefetch(later + (d + odd) * kLanes, 0, 2);
        const Floats key = load(keys + (d + odd) * kLanes);
        UNROLL for (int q = 0; q < Q; ++q) {
          sums[q][odd] = fma(key, splat(queries[query + q][d + odd]), sums[q][odd]);
        }
      }
    }
    UNROLL for (int q = 0; q < Q; ++q) {
      float* to = scores[query + q] + (run.position - origin);
      float lanes[2 * kLanes] = {};
      Floats total = sums[q][0] + sums[q][1];
      if constexpr (kHasScales<T>) total = total * load(key_scales_of(cache, run.slot, kv_head));
      store(run.count == kLanes ? to : lanes, total);
      // Lanes past the run land on later positions, which are written afterwards or never read.
      if (run.count < kLanes) store(to, load(lanes + run.slot % kLanes));
    }
  }

  void score(int first, int count, Run run) const {
    for (int q = first; q < first + count; q += kScoreQueries) {
      with_constant<kScoreQueries>(first + count - q, [&]<int Q>() { score_tile<Q>(q, run); });
    }
  }

  template <int Q, int V>
  void mix_tile(int query, int d, const Runs& runs) const {
    const int dim = cache.padded_dim;
    Floats sums[Q][V];
    UNROLL for (int q = 0; q < Q; ++q) {
      UNROLL for (int v = 0; v < V; ++v) sums[q][v] = load(mixed[query + q] + d + v * kLanes);
    }
    for (const Run& run : runs) {
      const T* values = values_of<T>(cache, run.slot, kv_head) + d;
      const T* later = values_of<T>(cache, run.later_slot / kLanes * kLanes, kv_head) + d;
      if constexpr (kHasScales<T>) __builtin_prefetch(value_scale_of(cache, run.later_slot, kv_head), 0, 2);
      const float* weights = scores[query] + (run.position - origin);
      for (int i = 0; i < run.count; ++i, values += dim, later += dim) {
        Floats value[V];
        UNROLL for (int v = 0; v < V; ++v) {
          if (v * kLanes * sizeof(T) % kCacheLineBytes == 0) __builtin_prefetch(later + v * kLanes, 0, 2);
          value[v] = load(values + v * kLanes);
          if constexpr (kHasScales<T>) value[v] = value[v] * splat(value_scale_of(cache, run.slot, kv_head)[i]);
        }
        UNROLL for (int q = 0; q < Q; ++q) {
          const Floats weight = splat(weights[q * scores.stride + i]);
          UNROLL for (int v = 0; v < V; ++v) sums[q][v] = fma(value[v], weight, sums[q][v]);
        }
      }
    }
    UNROLL for (int q = 0; q < Q; ++q) {
      UNROLL for (int v = 0; v < V; ++v) store(mixed[query + q] + d + v * kLanes, sums[q][v]);
    }
  }

  // Empties `runs`.
  void mix(int first, int count, Runs& runs) const {
    const int tiles = (count + kMixQueries - 1) / kMixQueries;
    for (int tile = 0; tile < tiles && runs.count > 0; ++tile) {
      const int q = first + count * tile / tiles;
      with_constant<kMixQueries>(first + count * (tile + 1) / tiles - q, [&]<int Q>() {
        int d = 0;
        for (; d + kMixVectors * kLanes <= cache.padded_dim; d += kMixVectors * kLanes) {
          mix_tile<Q, kMixVectors>(q, d, runs);
        }
        for (; d < cache.padded_dim; d += kLanes) mix_tile<Q, 1>(q, d, runs);
      });
    }
    runs.count = 0;
  }

  void mix_later(int first, int count, Runs& runs, Run run) const {
    runs.all[runs.count++] = run;
    if (runs.count == Runs::kMost) mix(first, count, runs);
  }
};

// Replaces scores by unnormalised weights, and returns their sum. A sink is one more score, with no value.
float soften(float* scores, int count, const float* sink) {
  store(scores + count, splat(-kInfinity));
  Floats peak = splat(largest_of(scores, (count + kLanes - 1) / kLanes * kLanes));
  if (sink) peak = max(splat(*sink), peak);
  Floats total = {};
  for (int i = 0; i < count; i += kLanes) {
    // Weights under e^-60 change no sum, and their products could be slow subnormals.
    const Floats x = load(scores + i) - peak;
    const Floats weights = exp(x);
    const Floats kept = weights - where_at_least(splat(-60), x, weights);
    store(scores + i, kept);
    total = total + kept;
  }
  return sum(total) + (sink ? lane_of(exp(splat(*sink) - peak), 0) : 0);
}

INLINE int first_seen(const Attending& rule, const Row& row) {
  return rule.window ? larger(0, row.position + 1 - rule.window) : 0;
}

INLINE float query_scale(const Attending& rule, const Row& row) {
  if (rule.growth == 0) return rule.scale;
  return rule.scale * (1 + rule.growth * __builtin_logf(1 + row.position / rule.growth_period));
}

template <typename T>
void attend_as(const Cache& cache, const Batch& batch, const Attending& rule, int kv_head, Rows qkv, Rows out) {
  const Row* rows = batch.rows + qkv.first;
  const int group = rule.heads / cache.kv_heads, count = qkv.count * group, dim = cache.head_dim;
  int first = first_seen(rule, rows[0]), common = rows[0].shared, widest = 0, longest = 0;
  for (int r = 0; r < qkv.count; ++r) {
    first = smaller(first, first_seen(rule, rows[r]));
    common = smaller(common, rows[r].shared);
    widest = larger(widest, rows[r].shared);
    longest = larger(longest, rule.horizon(rows[r]));
  }
  // A position keeps its lane, wherever the window starts.
  const int origin = first / kLanes * kLanes;
  // Room for one vector past the end, in an odd number of cache lines so that rows share no set.
  const size_t span = (((longest - origin) / kLanes + 2) | 1) * kLanes, padded = cache.padded_dim;
  static thread_local Scratch<float> scratch;
  float* memory = scratch.reserve(count * (2 * padded + span + 1));
  const Attention<T> head{cache,
                          kv_head,
                          origin,
                          {memory, padded, 0, count},
                          {memory + 2 * count * padded, span, 0, count},
                          {memory + count * padded, padded, 0, count}};
  float* totals = memory + count * (2 * padded + span);

  const auto head_of = [&](int q) { return kv_head * group + q % group; };
  const auto at = [&](Rows array, int q) { return array[q / group] + head_of(q) * dim; };
  for (int q = 0; q < count; ++q) {
    const float* query = at(qkv, q);
    const float scale = query_scale(rule, rows[q / group]);
    for (int d = 0; d < dim; ++d) head.queries[q][d] = query[d] * scale;
    __builtin_memset(head.mixed[q], 0, padded * sizeof(float));
  }
  each_shared_run(batch, rows[0], first, widest, [&](Run run) { head.score(0, count, run); });
  for (int r = 0; r < qkv.count; ++r) {
    each_private_run(batch, rows[r], first, rule.horizon(rows[r]), [&](Run run) { head.score(r * group, group, run); });
  }
  for (int q = 0; q < count; ++q) {
    const Row& row = rows[q / group];
    for (int i = 0; i < first_seen(rule, row) - origin; ++i) head.scores[q][i] = -kInfinity;
    totals[q] = soften(head.scores[q], rule.horizon(row) - origin, rule.sinks ? rule.sinks + head_of(q) : nullptr);
  }
  Runs runs;
  each_shared_run(batch, rows[0], first, common, [&](Run run) { head.mix_later(0, count, runs, run); });
  head.mix(0, count, runs);
  for (int r = 0; r < qkv.count; ++r) {
    const auto mix = [&](Run run) { head.mix_later(r * group, group, runs, run); };
    each_shared_run(batch, rows[r], larger(first, common), rows[r].shared, mix);
    each_private_run(batch, rows[r], first, rule.horizon(rows[r]), mix);
    head.mix(r * group, group, runs);
  }
  for (int q = 0; q < count; ++q) {
    float* to = at(out, q);
    for (int d = 0; d < dim; ++d) to[d] = head.mixed[q][d] / totals[q];
  }
}

void attend(const Cache& cache, const Batch& batch, const Attending& rule, int kv_head, Rows qkv, Rows out) {
  with_type_of(cache, [&]<typename T>() { attend_as<T>(cache, batch, rule, kv_head, qkv, out); });
}
