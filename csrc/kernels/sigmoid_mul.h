// The output gate of gated attention.
#pragma once

#include "vector_math.h"

// Computes a SigmoidMul, in parallel over the heads of all tokens.
template <class T>
void sigmoid_mul(const SigmoidMul& p, int num_threads) {
  const Index size = p.head_size, num_rows = p.num_tokens * p.num_heads;
  num_threads = limit_threads(16 * num_rows * size, num_threads);
  for_each_range(num_threads, num_rows, 0, [&](Index begin, Index end, float*) {
    for (Index row = begin; row < end; ++row) {
      const Index token = row / p.num_heads, head = row % p.num_heads;
      const T* x = get_row<T>(p.x, token) + head * size;
      const T* gate = get_row<T>(p.gate, token) + head * p.gate_head_stride;
      T* out = static_cast<T*>(p.out) + row * size;
      for (Index i = 0; i < size; i += kLanes) {
        store(out + i, load(x + i, size - i) / (1.0f + exp(-load(gate + i, size - i))), size - i);
      }
    }
  });
}
