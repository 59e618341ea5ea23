// GEMM for a small m: dot products on the weights as they stream from memory, without packing.
#pragma once

#include "linear_operands.h"

// 3 rows x 4 tokens of accumulators and their operands just fit in 16 registers.
constexpr int kDotRows = 3, kDotTokens = 4;
constexpr Index kDotPrefetchBytes = 1024;

// Adds one chunk of k, for NumRows weight rows and NumTokens inputs, to `acc`.
template <int NumRows, int NumTokens, class T>
SPLICE_INLINE void add_chunk(const T* weight, Index weight_stride, const float* x, Index x_stride,
                             Vec* acc) {
  SPLICE_UNROLL
  for (int half = 0; half < kChunkVectors; ++half) {
    Vec w[NumRows];
    SPLICE_UNROLL
    for (int row = 0; row < NumRows; ++row) {
      w[row] = load_from_chunk(weight + row * weight_stride, half);
    }
    SPLICE_UNROLL
    for (int token = 0; token < NumTokens; ++token) {
      const Vec input = load(x + token * x_stride + half * kLanes);
      SPLICE_UNROLL
      for (int row = 0; row < NumRows; ++row) {
        acc[token * NumRows + row] = multiply_add(w[row], input, acc[token * NumRows + row]);
      }
    }
  }
}

// Adds the last `count` elements of one weight row, fewer than a chunk, to each token's output.
template <class T>
__attribute__((noinline)) void add_tail(const T* weight, Index count, const float* x,
                                        Index x_stride, Index m, float* out, Index out_stride) {
  float tail[kChunk] = {};
  unpack_row(weight, count, tail);
  for (Index token = 0; token < m; ++token, x += x_stride, out += out_stride) {
    Vec acc{};
    for (Index i = 0; i < kChunk / kPerWord; i += kLanes) {
      acc = multiply_add(load(tail + i), load(x + i), acc);
    }
    *out += reduce_sum(acc);
  }
}

// The microkernel: multiplies NumRows weight rows, `spacing` rows apart, by NumTokens packed
// inputs.
template <int NumRows, int NumTokens, class T>
void dot_tile(const T* weight, Index spacing, Index k, const float* x, float* out,
              Index out_stride) {
  constexpr int kNumAcc = NumRows * NumTokens;
  const Index x_stride = round_up(k, kChunk), weight_stride = spacing * k;
  Vec acc[round_up(kNumAcc, 4)] = {};
  Index i = 0;
  for (; i + kChunk <= k; i += kChunk) {
    SPLICE_UNROLL
    for (int row = 0; row < NumRows; ++row) {
      prefetch(weight + row * weight_stride + i, kDotPrefetchBytes);
    }
    add_chunk<NumRows, NumTokens>(weight + i, weight_stride, x + i / kPerWord, x_stride, acc);
  }
  SPLICE_UNROLL
  for (int first = 0; first < kNumAcc; first += 4) {
    const Vec4 results = reduce_sum(acc[first], acc[first + 1], acc[first + 2], acc[first + 3]);
    SPLICE_UNROLL
    for (int lane = 0; lane < 4; ++lane) {
      const int token = (first + lane) / NumRows, row = (first + lane) % NumRows;
      if (token < NumTokens) out[token * out_stride + row * spacing] = results[lane];
    }
  }
  for (int row = 0; i < k && row < NumRows; ++row) {
    add_tail(weight + row * weight_stride + i, k - i, x + i / kPerWord, x_stride, NumTokens,
             out + row * spacing, out_stride);
  }
}

// Multiplies NumRows weight rows by m packed inputs, in groups of at most kDotTokens.
template <int NumRows, class T>
void multiply_rows(const T* weight, Index spacing, Index k, const float* x, Index m, float* out,
                   Index out_stride) {
  static constexpr decltype(&dot_tile<NumRows, 1, T>) kByTokens[kDotTokens] = {
      dot_tile<NumRows, 1, T>, dot_tile<NumRows, 2, T>, dot_tile<NumRows, 3, T>,
      dot_tile<NumRows, 4, T>};
  while (m > 0) {
    // Groups have equal sizes, because a small one has too few accumulators to hide FMA latency.
    const Index group = ceil_div(m, ceil_div(m, kDotTokens));
    kByTokens[group - 1](weight, spacing, k, x, out, out_stride);
    m -= group;
    x += group * round_up(k, kChunk);
    out += group * out_stride;
  }
}

// out[token][row] = x[token] . block[row]
template <class T>
void multiply_by_dots(const WeightBlock<T>& block, const float* x, Index m, float* out,
                      Index out_stride) {
  // A tile's rows are far apart, so that each is one long sequential stream through memory. Several
  // streams achieve more bandwidth than one.
  const Index k = block.k, spacing = block.num_rows / kDotRows;
  for (Index row = 0; row < spacing; ++row) {
    multiply_rows<kDotRows>(block.data + row * k, spacing, k, x, m, out + row, out_stride);
  }
  for (Index row = kDotRows * spacing; row < block.num_rows; ++row) {
    multiply_rows<1>(block.data + row * k, 0, k, x, m, out + row, out_stride);
  }
}
