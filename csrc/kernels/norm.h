// RMSNorm and LayerNorm of one float32 row.
#pragma once

#include "vector_math.h"

// Applies `norm` to `row` in place. `row` is zero-padded to whole vectors, and the padding stays 0.
template <class T>
void normalize(const Norm& norm, Index width, float* row) {
  if (!norm.weight) return;
  const Index padded = round_up(width, kLanes);
  if (norm.kind == NormKind::kLayer) {
    Vec sums{};
    for (Index i = 0; i < padded; i += kLanes) sums += load(row + i);
    const float mean = reduce_sum(sums) / static_cast<float>(width);
    for (Index i = 0; i < padded; i += kLanes) store(row + i, load(row + i) - mean, width - i);
  }
  Vec squares{};
  for (Index i = 0; i < padded; i += kLanes) squares = fma(load(row + i), load(row + i), squares);
  const float rstd = 1.0f / std::sqrt(reduce_sum(squares) / static_cast<float>(width) + norm.eps);
  const T *weight = static_cast<const T*>(norm.weight), *bias = static_cast<const T*>(norm.bias);
  for (Index i = 0; i < padded; i += kLanes) {
    Vec gamma = load(weight + i, width - i);
    if (norm.kind == NormKind::kOffsetRms) gamma += 1.0f;
    Vec y = load(row + i) * rstd * gamma;
    if (bias) y += load(bias + i, width - i);
    store(row + i, y, width - i);
  }
}
