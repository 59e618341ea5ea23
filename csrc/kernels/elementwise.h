// Norm and activation kernels, for those that are not fused into a GEMM.
#pragma once

#include "norm.h"

// Computes an AddNorm, in parallel over tokens.
template <class T>
void add_norm(const AddNorm& p, int num_threads) {
  const Index width = p.width, padded = round_up(width, kLanes);
  num_threads = limit_threads(8 * p.num_tokens * width, num_threads);
  const float sum_scale = p.sum_scale ? load(static_cast<const T*>(p.sum_scale), 1)[0] : 1.0f;
  for_each_range(num_threads, p.num_tokens, padded, [&](Index begin, Index end, float* row) {
    for (Index token = begin; token < end; ++token) {
      load_row(get_row<T>(p.x, token), width, row);
      if (p.residual.data) {
        normalize<T>(p.inner_norm, width, row);
        const T* residual = get_row<T>(p.residual, token);
        const T* parallel = p.parallel.data ? get_row<T>(p.parallel, token) : nullptr;
        T* sum = static_cast<T*>(p.residual_out) + token * width;
        for (Index i = 0; i < width; i += kLanes) {
          Vec value = load(row + i) * p.scale + load(residual + i, width - i);
          if (parallel) value += load(parallel + i, width - i);
          store(sum + i, value * sum_scale, width - i);
        }
        // Normalise the sum after rounding to T, as the unfused ops do.
        load_row(sum, width, row);
      }
      if (!p.norm.weight) continue;
      normalize<T>(p.norm, width, row);
      store_row(row, 1.0f, width, static_cast<T*>(p.out) + token * width);
    }
  });
}

// Computes an Activate, in parallel over tokens.
template <class T>
void activate_rows(const Activate& p, int num_threads) {
  const Index width = p.width;
  num_threads = limit_threads(16 * p.num_tokens * width, num_threads);
  for_each_range(num_threads, p.num_tokens, 0, [&](Index begin, Index end, float*) {
    for (Index token = begin; token < end; ++token) {
      const T* x = get_row<T>(p.x, token);
      T* out = static_cast<T*>(p.out) + token * width;
      for (Index i = 0; i < width; i += kLanes) {
        const Vec y = activate(load(x + i, width - i), p.activation);
        store(out + i, p.gated ? y * load(x + width + i, width - i) : y, width - i);
      }
    }
  });
}
