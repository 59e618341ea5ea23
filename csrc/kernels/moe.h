// The MoE kernel. Each expert's weights are read once, for all the tokens that are routed to it.
#pragma once

#include "linear.h"

// Writes gpt-oss's SwiGLU of `count` adjacent (gate, up) pairs to `out`.
template <class T>
void apply_clamped_swiglu(const T* pairs, Index count, T* out, int num_threads) {
  constexpr float kAlpha = 1.702f, kLimit = 7.0f;
  num_threads = limit_threads(16 * count, num_threads);
  for_each_range(num_threads, ceil_div(count, kLanes), 0, [&](Index begin, Index end, float*) {
    for (Index i = begin * kLanes; i < end * kLanes; i += kLanes) {
      float values[2 * kLanes] = {};
      load_row(pairs + 2 * i, 2 * std::min<Index>(kLanes, count - i), values);
      Vec gate{}, up{};
      for (int lane = 0; lane < kLanes; ++lane) {
        gate[lane] = std::min(values[2 * lane], kLimit);
        up[lane] = std::clamp(values[2 * lane + 1], -kLimit, kLimit);
      }
      store(out + i, gate / (1.0f + exp(-kAlpha * gate)) * (up + 1.0f), count - i);
    }
  });
}

// Computes a Moe: per expert, gathers its tokens, runs two GEMMs, and scatter-adds the result.
template <class T>
void moe(const Moe& p, int num_threads) {
  const Index k = p.k, n = p.n, padded = round_up(k, kLanes);
  // For each expert, its indices in topk_ids.
  std::vector<std::vector<Index>> assignments(p.num_experts);
  for (Index i = 0; i < p.m * p.top_k; ++i) {
    if (p.topk_ids[i] >= 0) assignments[p.topk_ids[i]].push_back(i);
  }
  Index max_count = 0;
  for (const auto& ids : assignments) max_count = std::max<Index>(max_count, ids.size());
  const bool is_clamped = p.activation == Activation::kClampedSwiglu;
  std::vector<T> rows(max_count * k), hidden(max_count * n), pairs(is_clamped * max_count * 2 * n);
  std::vector<float> acc(p.m * padded);

  for (Index expert = 0; expert < p.num_experts; ++expert) {
    const auto& ids = assignments[expert];
    const Index count = ids.size();
    for (Index i = 0; i < count; ++i) {
      std::copy_n(get_row<T>(p.x, ids[i] / p.top_k), k, rows.data() + i * k);
    }
    const T* gate_up = static_cast<const T*>(p.gate_up) + expert * 2 * n * k;
    const T* down = static_cast<const T*>(p.down) + expert * k * n;
    const T* gate_up_bias = p.gate_up_bias ? get_row<T>({p.gate_up_bias, 2 * n}, expert) : nullptr;
    const T* down_bias = p.down_bias ? get_row<T>({p.down_bias, k}, expert) : nullptr;
    if (is_clamped) {
      linear<T>({count, k, 2 * n, Activation::kNone, false, {rows.data(), k}, {}, gate_up,
                 gate_up_bias, 1.0f, {}, pairs.data()}, num_threads);
      apply_clamped_swiglu(pairs.data(), count * n, hidden.data(), num_threads);
    } else {
      linear<T>({count, k, n, p.activation, true, {rows.data(), k}, {}, gate_up, gate_up_bias, 1.0f,
                 {}, hidden.data()}, num_threads);
    }
    linear<T>({count, n, k, Activation::kNone, false, {hidden.data(), n}, {}, down, down_bias, 1.0f,
               {}, rows.data()}, num_threads);
    for (Index i = 0; i < count; ++i) {
      const T* result = rows.data() + i * k;
      float* sum = acc.data() + ids[i] / p.top_k * padded;
      for (Index j = 0; j < k; j += kLanes) {
        store(sum + j, fma(load(result + j, k - j), splat(p.topk_weights[ids[i]]), load(sum + j)));
      }
    }
  }
  for (Index token = 0; token < p.m; ++token) {
    store_row(acc.data() + token * padded, 1.0f, k, static_cast<T*>(p.out) + token * k);
  }
}
