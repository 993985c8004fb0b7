// Writing keys and values into the cache, and finding them there.
#pragma once

template <typename T>
constexpr bool kHasScales = sizeof(T) == 1;

// Calls body.template operator()<T>() with the type that the cache holds.
template <typename Body>
INLINE void with_type_of(const Cache& cache, Body body) {
  if (cache.number == Number::kFloat16) return body.template operator()<Half>();
  if (cache.number == Number::kInt8) return body.template operator()<int8_t>();
  body.template operator()<float>();
}

// These two are for all the slots of a group.
template <typename T>
INLINE T* keys_of(const Cache& cache, int slot, int kv_head) {
  return reinterpret_cast<T*>(cache.head_at(slot, kv_head));
}

INLINE float* key_scales_of(const Cache& cache, int slot, int kv_head) {
  return reinterpret_cast<float*>(cache.head_at(slot, kv_head) + 2 * kLanes * cache.padded_dim);
}

INLINE float* value_scale_of(const Cache& cache, int slot, int kv_head) {
  return key_scales_of(cache, slot, kv_head) + kLanes + slot % kLanes;
}

template <typename T>
INLINE T* values_of(const Cache& cache, int slot, int kv_head) {
  return keys_of<T>(cache, slot, kv_head) + (kLanes + slot % kLanes) * cache.padded_dim;
}

// Turns x into whole numbers from -127 to 127, and returns their scale.
INLINE float round_to_bytes(float* x, int count) {
  Floats peak = {}, total = {};
  for (int i = 0; i < count; i += kLanes) peak = max(abs(load_some(x + i, count - i)), peak);
  const float scale = largest(peak) / 127;
  for (int i = 0; i < count; i += kLanes) {
    const Floats rounded = round(load_some(x + i, count - i) * splat(inverse_of(scale)));
    store_some(x + i, rounded, count - i);
    total = total + rounded;
  }
  return scale + 0 * sum(total);  // a NaN must reach the scale
}

// It may change `key` and `value`.
template <typename T>
void store_head(const Cache& cache, int slot, int kv_head, float* key, float* value) {
  if constexpr (kHasScales<T>) {
    key_scales_of(cache, slot, kv_head)[slot % kLanes] = round_to_bytes(key, cache.head_dim);
    *value_scale_of(cache, slot, kv_head) = round_to_bytes(value, cache.head_dim);
  }
  T* keys = keys_of<T>(cache, slot, kv_head) + slot % kLanes;
  T* values = values_of<T>(cache, slot, kv_head);
  for (int d = 0; d < cache.head_dim; d += kLanes) {
    T rounded[kLanes];
    store(rounded, load_some(key + d, cache.head_dim - d));
    for (int i = 0; i < kLanes; ++i) keys[(d + i) * kLanes] = rounded[i];
    store(values + d, load_some(value + d, cache.head_dim - d));
  }
}

// Turns the first `pairs` dimensions of a head together with the next `pairs`.
INLINE void rotate(float* x, const float* cos_sin, int pairs) {
  for (int i = 0; i < pairs; ++i) {
    const float a = x[i], b = x[pairs + i], cos = cos_sin[i], sin = cos_sin[pairs + i];
    x[i] = a * cos - b * sin;
    x[pairs + i] = b * cos + a * sin;
  }
}

void rotate_and_store(const Cache& cache, const Attending& rule, const float* cos_sin, int pairs, int slot,
                      float* qkv) {
  const int dim = cache.head_dim;
  for (int head = 0; head < rule.heads; ++head) {
    float* query = qkv + head * dim;
    if (rule.query_norm) norm(query, rule.query_norm, rule.eps, query, dim);
    rotate(query, cos_sin, pairs);
  }
  if (!rule.stores) return;
  for (int head = 0; head < cache.kv_heads; ++head) {
    float* key = qkv + (rule.heads + head) * dim;
    float* value = key + cache.kv_heads * dim;
    if (rule.key_norm) norm(key, rule.key_norm, rule.eps, key, dim);
    if (rule.value_norm) norm(value, rule.value_norm, rule.eps, value, dim);
    rotate(key, cos_sin, pairs);
    with_type_of(cache, [&]<typename T>() { store_head<T>(cache, slot, head, key, value); });
  }
}

template <typename T>
void copy_slot_as(const Cache& cache, int from, int to) {
  for (int head = 0; head < cache.kv_heads; ++head) {
    const T* source = keys_of<T>(cache, from, head) + from % kLanes;
    T* keys = keys_of<T>(cache, to, head) + to % kLanes;
    for (int d = 0; d < cache.head_dim; ++d) keys[d * kLanes] = source[d * kLanes];
    __builtin_memmove(values_of<T>(cache, to, head), values_of<T>(cache, from, head), cache.padded_dim * sizeof(T));
    if constexpr (kHasScales<T>) {
      key_scales_of(cache, to, head)[to % kLanes] = key_scales_of(cache, from, head)[from % kLanes];
      *value_scale_of(cache, to, head) = *value_scale_of(cache, from, head);
    }
  }
}

void copy_slot(const Cache& cache, int from, int to) {
  with_type_of(cache, [&]<typename T>() { copy_slot_as<T>(cache, from, to); });
}
