// The two products of LoRA adapters.
#pragma once

#include "vector_math.h"

// The weight rows that one task multiplies by all of its tokens, so that they stay in the cache.
constexpr Index kLoraRows = 4 * kLanes, kLoraTokens = 16;

// Returns the products of `x` with four rows that are `stride` elements apart.
template <class T>
SPLICE_INLINE Vec4 multiply_four_rows(const T* x, const T* rows, Index stride, Index width) {
  Vec sums[4] = {};
  for (Index i = 0; i < width; i += kLanes) {
    const Vec values = load(x + i, width - i);
    SPLICE_UNROLL
    for (int j = 0; j < 4; ++j) sums[j] = fma(values, load(rows + j * stride + i, width - i), sums[j]);
  }
  return reduce_sum(sums[0], sums[1], sums[2], sums[3]);
}

// Computes a LoraProduct, in parallel over tiles of tokens and rows.
template <class T>
void lora_product(const LoraProduct& p, int num_threads) {
  const Index row_tiles = (p.n + kLoraRows - 1) / kLoraRows;
  const Index num_tasks = (p.m + kLoraTokens - 1) / kLoraTokens * row_tiles;
  num_threads = limit_threads(p.m * p.n * p.k, num_threads);
  for_each_range(num_threads, num_tasks, 0, [&](Index begin, Index end, float*) {
    for (Index task = begin; task < end; ++task) {
      const Index first_token = task / row_tiles * kLoraTokens, first = task % row_tiles * kLoraRows;
      const Index num_rows = p.n - first < kLoraRows ? p.n - first : kLoraRows;
      for (Index token = first_token; token < first_token + kLoraTokens && token < p.m; ++token) {
        float sums[kLoraRows] = {};
        if (const Index slot = p.slots[token]; slot >= 0) {
          const T* x = get_row<T>(p.x, token);
          const T* rows = get_row<T>(p.weight, first) + slot * p.slot_stride;
          for (Index i = 0; i < num_rows;) {
            // A stride of 0 repeats a row, where fewer than four remain.
            const Index count = num_rows - i < 4 ? 1 : 4, stride = count == 1 ? 0 : p.weight.stride;
            const Vec4 products = multiply_four_rows(x, rows + i * p.weight.stride, stride, p.k);
            if (count == 1) sums[i] = products[0];
            else store_as(sums + i, products);
            i += count;
          }
        }
        const T* addend = p.addend.data ? get_row<T>(p.addend, token) + first : nullptr;
        T* out = static_cast<T*>(p.out) + token * p.out_stride + first;
        for (Index i = 0; i < num_rows; i += kLanes) {
          const Vec base = addend ? load(addend + i, num_rows - i) : Vec{};
          store(out + i, load(sums + i) + base, num_rows - i);
        }
      }
    }
  });
}
