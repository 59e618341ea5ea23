// The outer-product microkernel of the large-m GEMM and of prefill attention.
//
// A panel is a matrix of 32-bit words, kPanel wide, with one token (or query) in each column. The
// other operand is broadcast one word at a time, so weights, keys and values need no transpose.
#pragma once

#include "vector_memory.h"

// kPerWord is the number of elements in a 32-bit word of an operand: one float32, or two bfloat16.
#ifdef SPLICE_HAS_BF16_DOT
constexpr Index kPerWord = 2;
#else
constexpr Index kPerWord = 1;
SPLICE_INLINE Vec multiply_add(Vec a, Vec b, Vec acc) { return fma(a, b, acc); }
#endif

constexpr Index kPanel = 2 * kLanes;
// 6 x 2 accumulators and their operands just fit in 16 registers.
constexpr int kTileRows = 6;

// A register tile of NumRows x NumVecs accumulators.
template <int NumRows, int NumVecs>
struct PanelTile {
  Vec acc[NumRows][NumVecs];

  // Initialises the accumulators from `out` if `accumulate`, and otherwise to zero.
  SPLICE_INLINE void load_acc(const float* out, bool accumulate) {
    SPLICE_UNROLL
    for (int row = 0; row < NumRows; ++row) {
      SPLICE_UNROLL
      for (int v = 0; v < NumVecs; ++v) {
        acc[row][v] = accumulate ? load(out + row * kPanel + v * kLanes) : Vec{};
      }
    }
  }

  // Adds the outer product of a strided column and one row of a panel.
  SPLICE_INLINE void add_outer(const float* column, Index stride, const float* panel_row) {
    Vec x[NumVecs];
    SPLICE_UNROLL
    for (int v = 0; v < NumVecs; ++v) x[v] = load(panel_row + v * kLanes);
    SPLICE_UNROLL
    for (int row = 0; row < NumRows; ++row) {
      const Vec broadcast = splat(column[row * stride]);
      SPLICE_UNROLL
      for (int v = 0; v < NumVecs; ++v) acc[row][v] = multiply_add(broadcast, x[v], acc[row][v]);
    }
  }

  SPLICE_INLINE void store_acc(float* out) const {
    SPLICE_UNROLL
    for (int row = 0; row < NumRows; ++row) {
      SPLICE_UNROLL
      for (int v = 0; v < NumVecs; ++v) store(out + row * kPanel + v * kLanes, acc[row][v]);
    }
  }
};
