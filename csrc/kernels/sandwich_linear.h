// A GEMM between the end of the previous block and an elementwise multiplication.
#pragma once

#include "elementwise.h"
#include "linear.h"

// Computes a SandwichLinear.
template <class T>
void sandwich_linear(const SandwichLinear& p, int num_threads) {
  add_norm<T>(p.sum, num_threads);
  linear<T>(p.product, num_threads);
  if (!p.multiplier.data) return;
  const Index n = p.product.n;
  for (Index token = 0; token < p.product.m; ++token) {
    const T* multiplier = get_row<T>(p.multiplier, token);
    T* out = static_cast<T*>(p.product.out) + token * n;
    for (Index i = 0; i < n; i += kLanes) {
      store(out + i, load(out + i, n - i) * load(multiplier + i, n - i), n - i);
    }
  }
}
