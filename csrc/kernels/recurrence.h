// Layers with a recurrent state: the short convolution and the gated delta net.
//
// A state holds verified positions only. An unverified row leaves it alone, and logs in its slot what it
// would add. It sees the state with its ancestors' entries applied on the fly, and a commit later folds
// the accepted entries in. All three apply an entry with the same operations, one position at a time,
// so a row gets the same bits in a prompt, in a tree and on its own.
#pragma once

constexpr int kTileVectors = kTileValues / kLanes;

INLINE bool is_settled(const Row& row) { return row.position < row.settled; }

// Whether nothing has gone into the state before this row, so that it holds another sequence's remains.
INLINE bool starts_afresh(const Row& row) { return row.position == 0; }

INLINE void copy_floats(const float* from, float* to, size_t count) {
  __builtin_memcpy(to, from, count * sizeof(float));
}

void convolve(const Memory& memory, const Batch& batch, Sequence sequence, const float* taps, int first, int end,
              Rows x, Rows out) {
  const int width = end - first;
  for (int index = 0; index < sequence.count; ++index) {
    const int r = sequence.rows[index];
    const Row& row = batch.rows[r];
    float* own = is_settled(row) ? memory.input_in_state(row.state, row.position) : memory.input_in_log(row.slot);
    copy_floats(x[r] + first, own + first, width);

    const int oldest = larger(0, memory.taps - 1 - row.position);
    const float* inputs[kMostTaps];
    for (int tap = oldest; tap < memory.taps; ++tap) {
      const int position = row.position + 1 - memory.taps + tap;
      inputs[tap] = position < row.settled ? memory.input_in_state(row.state, position)
                                           : memory.input_in_log(batch.slot_at(row, position));
    }
    for (int channel = first; channel < end; channel += kLanes) {
      Floats sums = {};
      for (int tap = oldest; tap < memory.taps; ++tap) {
        sums = fma(load_some(taps + tap * memory.channels + channel, end - channel), load(inputs[tap] + channel), sums);
      }
      store_some(out[r] + channel, sums, end - channel);
    }
    for (int tap = 0; row.save >= 0 && tap < memory.taps; ++tap) {
      copy_floats(memory.input_in_state(row.state, tap) + first, memory.input_in_state(row.save, tap) + first, width);
    }
  }
}

// What one position does to one head's state S: it becomes decay * S + key * correction.
struct Entry {
  float *key, *correction, *decay;

  Entry() = default;
  Entry(const Memory& memory, float* at)
      : key(at),
        correction(key + Memory::padded(memory.key_dim)),
        decay(correction + Memory::padded(memory.value_dim)) {}

  // `state` has the values from `value` on, of one key dimension.
  INLINE Floats applied(Floats state, int key_index, int value) const {
    return fma(splat(key[key_index]), load(correction + value), state * splat(*decay));
  }
};

INLINE void fold_tile(float* __restrict tile, int key_dim, int value, const Entry* entries, int count) {
  for (int i = 0; i < key_dim; ++i, tile += kTileValues) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      Floats state = load(tile + v * kLanes);
      for (int e = 0; e < count; ++e) state = entries[e].applied(state, i, value + v * kLanes);
      store(tile + v * kLanes, state);
    }
  }
}

// One row's work on one head.
struct Step {
  Entry entry;
  float *query, *values, *mixed;
  float size;     // beta: how far the state moves towards the values
  float overlap;  // of the query and the key
};

// Finds a tile's share of the step's correction and output, from the state before it.
INLINE void read_tile(const float* tile, int key_dim, int value, const Entry* ancestors, int count, const Step& step) {
  Floats by_key[kTileVectors] = {}, by_query[kTileVectors] = {};
  for (int i = 0; i < key_dim; ++i, tile += kTileValues) {
    prefetch_after<kTileValues * sizeof(float)>(reinterpret_cast<const uint8_t*>(tile));
    Floats state[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) state[v] = load(tile + v * kLanes);
    for (int e = 0; e < count; ++e) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) state[v] = ancestors[e].applied(state[v], i, value + v * kLanes);
    }
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      by_key[v] = fma(state[v], splat(step.entry.key[i]), by_key[v]);
      by_query[v] = fma(state[v], splat(step.query[i]), by_query[v]);
    }
  }
  const Floats decay = splat(*step.entry.decay);
  UNROLL for (int v = 0; v < kTileVectors; ++v) {
    const int at = value + v * kLanes;
    const Floats correction = splat(step.size) * (load(step.values + at) - decay * by_key[v]);
    store(step.entry.correction + at, correction);
    // The query times the new state, without forming that state.
    store(step.mixed + at, fma(correction, splat(step.overlap), decay * by_query[v]));
  }
}

// Stores SiLU of the channels, padded with zeros, and returns their sum of squares.
INLINE float store_activated(const float* from, int count, float* to) {
  Floats squares = {};
  for (size_t i = 0; i < Memory::padded(count); i += kLanes) {
    const Floats x = load_some(from + smaller(i, count), count - int(i));
    const Floats activated = times_sigmoid(x, x);
    store(to + i, activated);
    squares = fma(activated, activated, squares);
  }
  return sum(squares);
}

// Fills in all of a step that does not depend on the state.
INLINE void prepare_step(const Memory& memory, const DeltaRule& rule, int head, const float* x, const float* convolved,
                         Step& step) {
  const int key_dim = memory.key_dim, keys = rule.key_heads * key_dim;
  const int key_head = rule.is_tiled ? head % rule.key_heads : head / (memory.heads / rule.key_heads);
  const float query_squares = store_activated(convolved + key_head * key_dim, key_dim, step.query);
  const float key_squares = store_activated(convolved + keys + key_head * key_dim, key_dim, step.entry.key);
  store_activated(convolved + 2 * keys + head * memory.value_dim, memory.value_dim, step.values);
  const Floats query_scale = splat(1 / __builtin_sqrtf((query_squares + 1e-6f) * key_dim));
  const Floats key_scale = splat(1 / __builtin_sqrtf(key_squares + 1e-6f));
  Floats overlap = {};
  for (int i = 0; i < key_dim; i += kLanes) {
    const Floats query = load(step.query + i) * query_scale, key = load(step.entry.key + i) * key_scale;
    store(step.query + i, query);
    store(step.entry.key + i, key);
    overlap = fma(query, key, overlap);
  }
  step.overlap = sum(overlap);

  const float* sizes = x + memory.channels + memory.heads * memory.value_dim;
  step.size = 1 / (1 + __builtin_expf(-sizes[head]));
  const float time = sizes[memory.heads + head] + rule.step_bias[head];
  const float exponent = rule.rates[head] * (time > 20 ? time : __builtin_log1pf(__builtin_expf(time)));
  // A smaller decay leaves nothing of the state either, and its products could be slow subnormals.
  *step.entry.decay = exponent < -40 ? 0 : __builtin_expf(exponent);
}

void delta_head(const Memory& memory, const Batch& batch, Sequence sequence, const DeltaRule& rule, int head, Rows x,
                Rows convolved, Rows out) {
  const int key_dim = memory.key_dim, value_dim = memory.value_dim;
  const size_t keys = Memory::padded(key_dim), values = Memory::padded(value_dim);
  const size_t step_floats = keys + 2 * values + memory.entry_floats();
  static thread_local Scratch<float> numbers;
  static thread_local Scratch<Step> all_steps;
  static thread_local Scratch<Entry> all_ancestors;
  float* spare = numbers.reserve(sequence.count * step_floats);
  Step* steps = all_steps.reserve(sequence.count);
  for (int index = 0; index < sequence.count; ++index, spare += step_floats) {
    const int r = sequence.rows[index];
    const Row& row = batch.rows[r];
    float* entry = is_settled(row) ? spare + keys + 2 * values : memory.entry_in_log(row.slot, head);
    steps[index] = {Entry(memory, entry), spare, spare + keys, spare + keys + values, 0, 0};
    prepare_step(memory, rule, head, x[r], convolved[r], steps[index]);
  }

  // Values do not depend on one another, so every row runs on one tile while that is in the cache.
  for (int value = 0; value < value_dim; value += kTileValues) {
    for (int index = 0; index < sequence.count; ++index) {
      const Row& row = batch.rows[sequence.rows[index]];
      float* tile = memory.head_in_state(row.state, head) + value * key_dim;
      if (starts_afresh(row)) __builtin_memset(tile, 0, key_dim * kTileValues * sizeof(float));
      if (is_settled(row)) {
        read_tile(tile, key_dim, value, nullptr, 0, steps[index]);
        fold_tile(tile, key_dim, value, &steps[index].entry, 1);
        if (row.save >= 0)
          copy_floats(tile, memory.head_in_state(row.save, head) + value * key_dim, key_dim * kTileValues);
        continue;
      }
      const int count = row.position - row.settled;
      Entry* ancestors = all_ancestors.reserve(count);
      for (int e = 0; e < count; ++e) {
        ancestors[e] = Entry(memory, memory.entry_in_log(batch.slot_at(row, row.settled + e), head));
      }
      read_tile(tile, key_dim, value, ancestors, count, steps[index]);
    }
  }

  for (int index = 0; index < sequence.count; ++index) {
    const int r = sequence.rows[index];
    float* mixed = steps[index].mixed;
    norm(mixed, rule.norm, rule.eps, mixed, value_dim);
    for (int i = 0; i < value_dim; i += kLanes) {
      const Floats gate = load_some(x[r] + memory.channels + head * value_dim + i, value_dim - i);
      store_some(out[r] + head * value_dim + i, load(mixed + i) * times_sigmoid(gate, gate), value_dim - i);
    }
  }
}

void fold(const Memory& memory, int state, int position, const int* slots, int count) {
  for (int e = 0; e < count; ++e) {
    copy_floats(memory.input_in_log(slots[e]), memory.input_in_state(state, position + e), memory.channels);
  }
  static thread_local Scratch<Entry> all_entries;
  Entry* entries = all_entries.reserve(count);
  for (int head = 0; head < memory.heads; ++head) {
    for (int e = 0; e < count; ++e) entries[e] = Entry(memory, memory.entry_in_log(slots[e], head));
    for (int value = 0; value < memory.value_dim; value += kTileValues) {
      fold_tile(memory.head_in_state(state, head) + value * memory.key_dim, memory.key_dim, value, entries, count);
    }
  }
}
