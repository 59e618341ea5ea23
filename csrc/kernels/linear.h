// GEMM with a norm prologue, and a bias, activation, gate and residual epilogue.
//
// The arithmetic of an output does not depend on the block that contains it, so block sizes can
// follow the number of threads without changing results.
#pragma once

#include "linear_dot.h"
#include "linear_panel.h"

// The largest m for the dot-product path. It wastes no lanes on a partial panel, but overlaps less
// with loading the weights, which matters at a smaller m for 32-bit weights.
template <class T>
constexpr Index kMaxDotTokens = sizeof(T) == 2 ? 28 : 13;
// Threads divide the weight's rows in multiples of this, which both microkernels' heights divide.
constexpr Index kRowUnit = 12;
constexpr Index kDotBlockRows = 64 * kRowUnit;
constexpr Index kPanelBlockRows = 8 * kRowUnit;
// The most tokens whose panels, over one strip's k, fit in L2.
constexpr Index kBlockTokens = 128;
// The tokens that are packed at a time, which bounds the scratch memory.
constexpr Index kPackTokens = 4 * kBlockTokens;

// Writes outputs [first, first + count) of `token` from `acc`. `up` is read only if p.gated.
template <class T>
void apply_epilogue(const Linear& p, Index token, Index first, Index count, const float* acc,
                    const float* up) {
  const T* bias = p.bias ? static_cast<const T*>(p.bias) + first : nullptr;
  const T* residual = p.residual.data ? get_row<T>(p.residual, token) + first : nullptr;
  T* out = static_cast<T*>(p.out) + token * p.n + first;
  for (Index i = 0; i < count; i += kLanes) {
    const Index remaining = count - i;
    Vec y = load(acc + i, remaining);
    if (bias) y += load(bias + i, remaining);
    y = activate(y, p.activation);
    if (p.gated) {
      Vec up_value = load(up + i, remaining);
      if (bias) up_value += load(bias + p.n + i, remaining);
      y *= up_value;
    }
    if (residual) y = y * p.scale + load(residual + i, remaining);
    store(out + i, y, remaining);
  }
}

// Returns the weight rows of outputs [first, first + count). If p.gated, `half` is 0 for the gate
// and 1 for the up projection.
template <class T>
WeightBlock<T> get_weight_block(const Linear& p, Index first, Index count, int half) {
  const T* gate = static_cast<const T*>(p.weight) + first * p.k;
  const T* up = gate + (p.gated ? p.n * p.k : 0);
  return {half == 0 ? gate : up, count, p.k, p.gated && half == 0 ? up : gate + count * p.k};
}

// Computes a Linear with a small m by dot products, in parallel over n.
template <class T>
void linear_dot(const Linear& p, int num_threads) {
  const Index padded_k = round_up(p.k, kChunk), half_floats = p.m * kDotBlockRows;
  float* x = get_shared_scratch(p.m * padded_k);
  for (Index token = 0; token < p.m; ++token) pack_input<T>(p, token, x + token * padded_k);

  const Index num_units = ceil_div(p.n, kRowUnit);
  for_each_range(num_threads, num_units, 2 * half_floats, [&](Index begin, Index end, float* acc) {
    const Index last = std::min(end * kRowUnit, p.n);
    for (Index first = begin * kRowUnit; first < last; first += kDotBlockRows) {
      const Index count = std::min(kDotBlockRows, last - first);
      for (int half = 0; half <= p.gated; ++half) {
        multiply_by_dots(get_weight_block<T>(p, first, count, half), x, p.m,
                         acc + half * half_floats, kDotBlockRows);
      }
      for (Index token = 0; token < p.m; ++token) {
        const float* row = acc + token * kDotBlockRows;
        apply_epilogue<T>(p, token, first, count, row, row + half_floats);
      }
    }
  });
}

// Packs tokens [first, first + m) into panels at `x`, padded with zero columns.
template <class T>
void pack_panels(const Linear& p, Index first, Index m, float* x, int num_threads) {
  const Index padded_k = round_up(p.k, kChunk), num_panels = ceil_div(m, kPanel);
  num_threads = limit_threads(8 * m * padded_k, num_threads);
  for_each_range(num_threads, num_panels, 4 * padded_k, [&](Index begin, Index end, float* rows) {
    for (Index token = begin * kPanel; token < end * kPanel; token += 4) {
      for (Index i = 0; i < 4; ++i) {
        if (token + i < m) {
          pack_input<T>(p, first + token + i, rows + i * padded_k);
        } else {
          std::fill_n(rows + i * padded_k, padded_k, 0.0f);
        }
      }
      const Index col = token % kPanel;
      transpose(rows, padded_k, 4, padded_k / kPerWord, x + (token - col) * padded_k + col, kPanel);
    }
  });
}

constexpr Index kAccFloats = kBlockTokens * kPanelBlockRows;
constexpr Index kRowsFloats = kPanel * kPanelBlockRows;
constexpr Index kPanelScratch = kStripFloats + 2 * kAccFloats + 2 * kRowsFloats;

// Computes outputs [first, first + count) of the m tokens from `first_token` on, packed at `x`.
template <class T>
void compute_block(const Linear& p, const float* x, Index first_token, Index m, Index first,
                   Index count, float* scratch) {
  float *acc = scratch + kStripFloats, *rows = acc + 2 * kAccFloats;
  for (int half = 0; half <= p.gated; ++half) {
    multiply_by_panels(get_weight_block<T>(p, first, count, half), x, m, scratch,
                       acc + half * kAccFloats, kPanelBlockRows);
  }
  for (Index token = 0; token < m; token += kPanel) {
    const Index columns = std::min(kPanel, m - token);
    for (int half = 0; half <= p.gated; ++half) {
      transpose(acc + half * kAccFloats + token * kPanelBlockRows, kPanel, count, columns,
                rows + half * kRowsFloats, kPanelBlockRows);
    }
    for (Index i = 0; i < columns; ++i) {
      const float* row = rows + i * kPanelBlockRows;
      apply_epilogue<T>(p, first_token + token + i, first, count, row, row + kRowsFloats);
    }
  }
}

// Computes a Linear with a large m on packed panels, in parallel over blocks of m and n.
template <class T>
void linear_panel(const Linear& p, int num_threads) {
  const Index padded_k = round_up(p.k, kChunk);
  float* x = get_shared_scratch(round_up(std::min(p.m, kPackTokens), kPanel) * padded_k);
  for (Index base = 0; base < p.m; base += kPackTokens) {
    const Index m = std::min(kPackTokens, p.m - base);
    pack_panels<T>(p, base, m, x, num_threads);

    // Token blocks have equal sizes, because each thread gets the same number of tasks.
    const Index step = round_up(ceil_div(m, ceil_div(m, kBlockTokens)), kPanel);
    const Index num_units = ceil_div(p.n, kRowUnit), total = ceil_div(m, step) * num_units;
    for_each_range(num_threads, total, kPanelScratch, [&](Index task, Index end, float* scratch) {
      while (task < end) {
        const Index token = task / num_units * step, first = task % num_units * kRowUnit;
        const Index count = std::min({kPanelBlockRows, (end - task) * kRowUnit, p.n - first});
        compute_block<T>(p, x + token * padded_k, base + token, std::min(step, m - token), first,
                         count, scratch);
        task += ceil_div(count, kRowUnit);
      }
    });
  }
}

// Computes a Linear with the path that suits its m.
template <class T>
void linear(const Linear& p, int num_threads) {
  if (p.m == 0) return;
  // Even for one token, reading a weight costs as much as several multiply-adds.
  num_threads = limit_threads((p.m + 4) * p.n * p.k, num_threads);
  if (p.m <= kMaxDotTokens<T> || p.k == 0) {
    linear_dot<T>(p, num_threads);
  } else {
    linear_panel<T>(p, num_threads);
  }
}
