// Conversion of GEMM operands to 32-bit words: float32, or bfloat16 pairs with AVX-512 BF16.
//
// A dot product may sum its terms in any order that both operands share, so rows are read in chunks
// of 2 * kLanes elements. A bfloat16 chunk becomes one float32 vector of its even elements and one
// of its odd elements, which takes one shift or mask instead of a shuffle and a shift.
#pragma once

#include "norm.h"
#include "panel.h"

constexpr Index kChunk = 2 * kLanes;
constexpr int kChunkVectors = 2 / kPerWord;

// Volatile so that it is reloaded from memory: the largest tile leaves no register for it.
constexpr volatile VecU32 kOddMask = VecU32{} + 0xffff0000;

// Returns vector `half` of the kChunkVectors that `chunk` converts to.
template <class T>
SPLICE_INLINE Vec load_from_chunk(const T* chunk, int half) {
  if constexpr (kPerWord == 2) {
    return load_as<Vec>(chunk);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const VecU32 pairs = load_as<VecU32>(chunk);
    return (Vec)(half == 0 ? pairs << 16 : pairs & kOddMask);
  } else {
    return load(chunk + half * kLanes);
  }
}

// Converts one chunk to words at `target`.
template <class T>
SPLICE_INLINE void unpack_chunk(const T* chunk, float* target) {
  Vec vectors[kChunkVectors];
  for (int v = 0; v < kChunkVectors; ++v) vectors[v] = load_from_chunk(chunk, v);
  for (int v = 0; v < kChunkVectors; ++v) store(target + v * kLanes, vectors[v]);
}

// Converts `count` elements to words at `target`, zero-padded to whole chunks.
template <class T>
SPLICE_INLINE void unpack_row(const T* source, Index count, float* target) {
  Index i = 0;
  for (; i + kChunk <= count; i += kChunk) unpack_chunk(source + i, target + i / kPerWord);
  if (i < count) {
    T padded[kChunk] = {};
    copy_tail(padded, source + i, count - i);
    unpack_chunk(padded, target + i / kPerWord);
  }
}

// Writes one token's input to `row` in chunk order, after the norm if there is one. `row` must hold
// the padded input as float32.
template <class T>
void pack_input(const Linear& p, Index token, float* row) {
  if (!p.norm.weight) return unpack_row(get_row<T>(p.x, token), p.k, row);
  const Index padded_k = round_up(p.k, kChunk);
  load_row(get_row<T>(p.x, token), p.k, row);
  std::fill(row + p.k, row + padded_k, 0.0f);
  normalize<T>(p.norm, p.k, row);
  if constexpr (kPerWord == 2) {
    store_row(row, 1.0f, padded_k, reinterpret_cast<T*>(row));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    for (Index i = 0; i < padded_k; i += kChunk) {
      float chunk[kChunk];
      std::copy_n(row + i, kChunk, chunk);
      for (Index j = 0; j < kLanes; ++j) {
        row[i + j] = chunk[2 * j];
        row[i + kLanes + j] = chunk[2 * j + 1];
      }
    }
  }
}

// Consecutive rows of the weight, of k elements each.
template <class T>
struct WeightBlock {
  const T* data;
  Index num_rows, k;
  const T* next;  // The block that this thread reads next, to prefetch.
};
