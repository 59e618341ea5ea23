// RoPE and writes to the paged KV cache.
#pragma once

#include "norm.h"

// Copies `key` and the token's value, for all heads, to the token's slot. Returns the first head's
// cache entry, or null if the token has no slot.
template <class T>
T* store_token(const KvWrite& p, Index token, const T* key) {
  if (token >= p.num_slots || p.slot_mapping[token] < 0) return nullptr;
  const KvCache& cache = p.cache;
  const Index slot = p.slot_mapping[token], dim = cache.head_size;
  const T* value = get_row<T>(p.value, token);
  T* entry = static_cast<T*>(cache.data) + slot / cache.block_size * cache.block_stride +
             slot % cache.block_size * cache.token_stride;
  for (Index head = 0; head < cache.num_heads; ++head) {
    T* target = entry + head * cache.head_stride;
    std::memcpy(target, key + head * dim, dim * sizeof(T));
    std::memcpy(target + dim, value + head * p.value_head_stride, dim * sizeof(T));
  }
  return entry;
}

// Applies an RMSNorm without a weight to each head's value in the cache `entry`. `row` is scratch
// for one head.
template <class T>
void normalize_values(const KvCache& cache, float eps, T* entry, float* row) {
  const Index dim = cache.head_size;
  for (Index head = 0; head < cache.num_heads; ++head) {
    T* value = entry + head * cache.head_stride + dim;
    load_row(value, dim, row);
    Vec squares{};
    for (Index i = 0; i < dim; i += kLanes) squares = fma(load(row + i), load(row + i), squares);
    const float mean_square = reduce_sum(squares) / static_cast<float>(dim);
    store_row(row, 1.0f / std::sqrt(mean_square + eps), dim, value);
  }
}

// Computes a KvWrite, in parallel over tokens.
template <class T>
void kv_write(const KvWrite& p, int num_threads) {
  num_threads = limit_threads(4 * p.num_slots * p.cache.num_heads * p.cache.head_size, num_threads);
  for_each_range(num_threads, p.num_slots, 0, [&](Index begin, Index end, float*) {
    for (Index token = begin; token < end; ++token) store_token(p, token, get_row<T>(p.key, token));
  });
}

// One token's cosines and sines in float32. Those for the pairs' second elements start at `offset`.
struct CosSin {
  const float *cos, *sin;
  Index num_pairs, offset;
};

// Rotates each pair (first[i * Step], second[i * Step]) in place.
template <int Step>
SPLICE_INLINE void rotate_pairs(const CosSin& cos_sin, float* __restrict first,
                                float* __restrict second) {
  const float *cos = cos_sin.cos, *sin = cos_sin.sin;
  for (Index i = 0; i < cos_sin.num_pairs; ++i) {
    const float a = first[i * Step], b = second[i * Step];
    first[i * Step] = a * cos[i] - b * sin[i];
    second[i * Step] = b * cos[cos_sin.offset + i] + a * sin[cos_sin.offset + i];
  }
}

// Writes the normalised and rotated heads of one token's `x` to `out`. `row` is scratch for the
// heads that one norm spans.
template <class T>
void rotate_heads(const RopeKvWrite& p, const CosSin& cos_sin, const T* x, Index num_heads,
                  Index head_stride, const Norm& norm, float* row, T* out) {
  const Index dim = p.write.cache.head_size, span = p.norm_spans_heads ? num_heads : 1;
  for (Index head = 0; head < num_heads; head += span) {
    load_row(x + head * head_stride, span * dim, row);
    normalize<T>(norm, span * dim, row);
    for (float* first = row; first < row + span * dim; first += dim) {
      if (p.interleaved) {
        rotate_pairs<2>(cos_sin, first, first + 1);
      } else {
        rotate_pairs<1>(cos_sin, first, first + cos_sin.num_pairs);
      }
    }
    store_row(row, 1.0f, span * dim, out + head * dim);
  }
}

// Converts row `position` of the cos or sin `table` to float32 at `target`.
template <class T>
void load_table_row(const RopeKvWrite& p, const RowView& table, Index position, float* target) {
  if (p.has_float32_tables) return load_row(get_row<float>(table, position), p.table_width, target);
  load_row(get_row<T>(table, position), p.table_width, target);
}

// Computes a RopeKvWrite, in parallel over tokens.
template <class T>
void rope_kv_write(const RopeKvWrite& p, int num_threads) {
  const Index dim = p.write.cache.head_size, num_kv_heads = p.write.cache.num_heads;
  const Index padded = round_up(dim, kLanes), num_pairs = p.rotary_dim / 2;
  num_threads = limit_threads(8 * p.num_tokens * (p.num_q_heads + num_kv_heads) * dim, num_threads);
  const Index scratch = (2 + (p.norm_spans_heads ? p.num_q_heads + num_kv_heads : 1)) * padded;
  for_each_range(num_threads, p.num_tokens, scratch, [&](Index begin, Index end, float* cos) {
    float *sin = cos + padded, *row = sin + padded;
    const CosSin cos_sin{cos, sin, num_pairs, p.table_width - num_pairs};
    for (Index token = begin; token < end; ++token) {
      const Index position = p.positions ? p.positions[token] : token;
      load_table_row<T>(p, p.cos, position, cos);
      load_table_row<T>(p, p.sin, position, sin);
      T* query = static_cast<T*>(p.query_out) + token * p.num_q_heads * dim;
      T* key = static_cast<T*>(p.key_out) + token * num_kv_heads * dim;
      rotate_heads(p, cos_sin, get_row<T>(p.query, token), p.num_q_heads, p.query_head_stride,
                   p.query_norm, row, query);
      rotate_heads(p, cos_sin, get_row<T>(p.write.key, token), num_kv_heads, p.key_head_stride,
                   p.key_norm, row, key);
      T* entry = store_token(p.write, token, key);
      if (entry && p.normalizes_value) normalize_values(p.write.cache, p.key_norm.eps, entry, row);
    }
  });
}
