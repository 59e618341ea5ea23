// Multi-head latent attention (MLA), and the norm, RoPE and cache write before it.
#pragma once

#include "attention.h"
#include "linear_dot.h"
#include "rope.h"

// The tokens of one task of a per-head projection, which reuse that head's weights in the cache.
constexpr Index kProjectionTokens = 16;

// Writes the `cache.head_size` elements of `row` to `slot`.
template <class T>
void store_entry(const KvCache& cache, Index slot, const T* row) {
  T* block = static_cast<T*>(cache.data) + slot / cache.block_size * cache.block_stride;
  std::copy_n(row, cache.head_size, block + slot % cache.block_size * cache.token_stride);
}

// Computes a LatentRopeKvWrite, in parallel over tokens.
template <class T>
void latent_rope_kv_write(const LatentRopeKvWrite& p, int num_threads) {
  const Index latent_dim = p.latents.head_size, rotary_dim = p.keys.head_size;
  const Index query_width = p.num_heads * p.head_size, table_floats = round_up(rotary_dim, kLanes);
  const Index num_floats = 2 * table_floats + round_up(latent_dim, kLanes);
  num_threads = limit_threads(8 * p.num_tokens * query_width, num_threads);
  for_each_range(num_threads, p.num_tokens, num_floats, [&](Index begin, Index end, float* cos) {
    const CosSin cos_sin{cos, cos + rotary_dim / 2, rotary_dim / 2, 0};
    float* row = cos + table_floats;
    const auto rotate = [&](const T* source, T* target) {
      load_row(source, rotary_dim, row);
      rotate_pairs<2>(cos_sin, row, row + 1);
      store_row(row, 1.0f, rotary_dim, target);
    };
    for (Index token = begin; token < end; ++token) {
      load_row(get_row<T>(p.cos_sin, p.positions[token]), rotary_dim, cos);
      T* query = static_cast<T*>(p.query_out) + token * query_width;
      T* latent = static_cast<T*>(p.latent_out) + token * latent_dim;
      T* key = static_cast<T*>(p.key_out) + token * rotary_dim;
      std::copy_n(get_row<T>(p.query, token), query_width, query);
      for (Index i = p.head_size - rotary_dim; i < query_width; i += p.head_size) {
        rotate(query + i, query + i);
      }
      rotate(get_row<T>(p.key, token), key);
      load_row(get_row<T>(p.latent, token), latent_dim, row);
      normalize<T>(p.norm, latent_dim, row);
      store_row(row, 1.0f, latent_dim, latent);
      if (token < p.num_slots && p.slot_mapping[token] >= 0) {
        store_entry(p.latents, p.slot_mapping[token], latent);
        store_entry(p.keys, p.slot_mapping[token], key);
      }
    }
  });
}

// Adds NumRows consecutive rows of `weight`, each times its entry of `factors`, to `acc`.
template <int NumRows, class T>
SPLICE_INLINE void add_scaled_rows(const T* weight, Index width, const float* factors, float* acc) {
  Vec scales[NumRows];
  SPLICE_UNROLL
  for (int row = 0; row < NumRows; ++row) scales[row] = splat(factors[row]);
  const auto add = [&](Index i, Index remaining) __attribute__((always_inline)) {
    Vec sum = load(acc + i);
    SPLICE_UNROLL
    for (int row = 0; row < NumRows; ++row) {
      prefetch(weight + row * width + i, NumRows * width * sizeof(T));
      sum = fma(load(weight + row * width + i, remaining), scales[row], sum);
    }
    store(acc + i, sum);
  };
  Index i = 0;
  for (; i + kLanes <= width; i += kLanes) add(i, kLanes);
  if (i < width) add(i, width - i);
}

// Writes one head's query in the cache's space to `out`: its first `key_size` elements times the
// head's key rows `weight`, then its rotary elements.
template <class T>
void absorb_query(const LatentAttention& p, const T* query, const T* weight, float* scratch,
                  T* out) {
  float *acc = scratch, *factors = acc + round_up(p.latent_dim, kLanes);
  std::fill(acc, factors, 0.0f);
  load_row(query, p.key_size, factors);
  Index row = 0;
  for (; row + 4 <= p.key_size; row += 4) {
    add_scaled_rows<4>(weight + row * p.latent_dim, p.latent_dim, factors + row, acc);
  }
  for (; row < p.key_size; ++row) {
    add_scaled_rows<1>(weight + row * p.latent_dim, p.latent_dim, factors + row, acc);
  }
  store_row(acc, 1.0f, p.latent_dim, out);
  std::copy_n(query + p.key_size, p.attention.cache.head_size - p.latent_dim, out + p.latent_dim);
}

// Computes a LatentAttention without expanding the cache: projects each head's queries into the
// cache's space, runs multi-query attention there, and projects the results to the heads' values.
template <class T>
void latent_attention(const LatentAttention& p, int num_threads) {
  const Attention& outer = p.attention;
  const Index num_heads = outer.num_q_heads, dim = outer.cache.head_size, width = num_heads * dim;
  const Index head_size = p.key_size + dim - p.latent_dim;
  const Index padded = round_up(p.latent_dim, kChunk);
  const Index value_stride = round_up(p.value_size, kLanes);
  const Index scratch_floats =
      kProjectionTokens * (padded + value_stride) + round_up(p.key_size, kLanes);
  std::vector<T> queries(outer.num_tokens * width), attended(queries.size());

  // Calls body(head, key_rows, first_token, end_token, scratch) on all heads and tokens.
  const auto for_each_head = [&](const auto& body) {
    const Index num_blocks = ceil_div(outer.num_tokens, kProjectionTokens);
    const Index head_weights = (p.key_size + p.value_size) * p.latent_dim;
    const int threads = limit_threads(outer.num_tokens * num_heads * head_weights, num_threads);
    for_each_task(threads, num_heads * num_blocks, scratch_floats, [&](Index task, float* scratch) {
      const Index head = task / num_blocks, first = task % num_blocks * kProjectionTokens;
      body(head, static_cast<const T*>(p.up_weight) + head * head_weights, first,
           std::min(first + kProjectionTokens, outer.num_tokens), scratch);
    });
  };

  for_each_head([&](Index head, const T* key_rows, Index first, Index end, float* scratch) {
    for (Index token = first; token < end; ++token) {
      absorb_query(p, get_row<T>(outer.query, token) + head * head_size, key_rows, scratch,
                   queries.data() + token * width + head * dim);
    }
  });

  Attention inner = outer;
  inner.query = {queries.data(), width};
  inner.out = attended.data();
  inner.out_stride = width;
  inner.cache.values_are_keys = true;
  // Each group of heads that fits a decode task reads the cache as its own KV head.
  inner.cache.head_stride = 0;
  inner.cache.num_heads = ceil_div(num_heads, kDecodeRows);
  while (num_heads % inner.cache.num_heads) ++inner.cache.num_heads;
  attention<T>(inner, num_threads);

  for_each_head([&](Index head, const T* key_rows, Index first, Index end, float* x) {
    float* values = x + kProjectionTokens * padded;
    for (Index token = first; token < end; ++token) {
      unpack_row(attended.data() + token * width + head * dim, p.latent_dim,
                 x + (token - first) * padded);
    }
    const T* value_rows = key_rows + p.key_size * p.latent_dim;
    multiply_by_dots<T>({value_rows, p.value_size, p.latent_dim, value_rows}, x, end - first,
                        values, value_stride);
    for (Index token = first; token < end; ++token) {
      store_row(values + (token - first) * value_stride, 1.0f, p.value_size,
                static_cast<T*>(outer.out) + token * outer.out_stride + head * p.value_size);
    }
  });
}
