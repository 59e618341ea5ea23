// GEMM for a large m: a strip of weight rows is converted once, then multiplied by every panel.
#pragma once

#include "linear_operands.h"

// A strip of kStripRows x kStripK stays in L1 while panels stream from L2. Bfloat16 pairs take half
// the memory, and their higher latency needs more accumulators, so they get twice the rows.
constexpr int kStripRows = kTileRows * kPerWord;
constexpr Index kStripK = 576, kStripStride = kStripK / kPerWord;
constexpr Index kStripFloats = kStripRows * kStripStride;
static_assert(kStripK % kChunk == 0);

// out (+)= strip @ panel over `k`. It prefetches the strip at `next` during the arithmetic.
template <int NumVecs, class T>
void multiply_strip(const float* strip, const float* panel, Index k, float* out, bool accumulate,
                    const T* next, Index next_stride) {
  PanelTile<kStripRows, NumVecs> tile;
  tile.load_acc(out, accumulate);
  for (Index chunk = 0; chunk < k; chunk += kChunk) {
    SPLICE_UNROLL
    for (int row = 0; row < kStripRows; ++row) {
      prefetch(next, (row * next_stride + chunk) * sizeof(T));
    }
    _Pragma("GCC unroll 4")
    for (Index i = chunk / kPerWord; i < (chunk + kChunk) / kPerWord; ++i) {
      tile.add_outer(strip + i, kStripStride, panel + i * kPanel);
    }
  }
  tile.store_acc(out);
}

// acc[panel][row][token] = x[panel][:][token] . block[row]. The panels of `acc` are `panel_rows`
// rows apart, which is at least the block's rows rounded up to whole strips.
template <class T>
void multiply_by_panels(const WeightBlock<T>& block, const float* x, Index m, float* strip,
                        float* acc, Index panel_rows) {
  const Index k = block.k, padded_k = round_up(k, kChunk);
  const Index step = round_up(ceil_div(k, ceil_div(k, kStripK)), kChunk);
  for (Index begin = 0; begin < k; begin += step) {
    const Index count = std::min(step, k - begin);
    for (Index row = 0; row < block.num_rows; row += kStripRows) {
      for (Index i = 0; i < kStripRows; ++i) {
        const Index source = std::min(row + i, block.num_rows - 1);
        unpack_row(block.data + source * k + begin, count, strip + i * kStripStride);
      }
      const Index next_row = row + kStripRows;
      const T* next = next_row < block.num_rows ? block.data + next_row * k + begin
                      : begin + step < k        ? block.data + begin + step
                                                : block.next;
      for (Index token = 0; token < m; token += kPanel) {
        const auto multiply = m - token > kLanes ? multiply_strip<2, T> : multiply_strip<1, T>;
        multiply(strip, x + token * padded_k + begin / kPerWord * kPanel, round_up(count, kChunk),
                 acc + token * panel_rows + row * kPanel, begin > 0, next, k);
      }
    }
  }
}
