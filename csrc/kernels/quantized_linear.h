// GEMMs on 4-bit and 8-bit weights, with the prologue and the epilogue of linear.h.
//
// Each lane is one output, so one microkernel serves any m and unpacks the weight in registers. An
// output depends on neither the other tokens nor the number of threads.
#pragma once

#include "linear.h"
#include "quantized_formats.h"

// The tokens and outputs whose results a thread holds at a time.
constexpr Index kQuantizedBlockTokens = 48, kQuantizedBlockTiles = 24;
constexpr Index kQuantizedBlockOutputs = kQuantizedBlockTiles * kTileOutputs;
constexpr Index kQuantizedBlockFloats = kQuantizedBlockTokens * kQuantizedBlockOutputs;
constexpr int kTileVecs = kTileOutputs / kLanes;
// A microkernel's accumulators and operands must fit in 16 registers, or with AVX-512 in 32.
constexpr int kMaxGroupTokens = kLanes == 4 ? 2 : 6;
constexpr int kMaxTiles = 4;

// Returns the number of tiles that the microkernel for `num_tokens` multiplies at a time.
template <class Format>
constexpr int get_tile_count(Index num_tokens) {
  // 8-bit weights are then bound by memory, and more streams achieve more bandwidth.
  if (kLanes == 8 && num_tokens == 1 && Format::kWordInputs == 4) return kMaxTiles;
  return (kLanes == 8 && num_tokens > 2 ? 2 : 4) / kTileVecs;
}

// Quantised rows of x. Each has its blocks, then its words.
struct QuantizedRows {
  float* data;
  Index stride;
  BlockLayout layout;

  InputBlock* get_blocks(Index token) const {
    return reinterpret_cast<InputBlock*>(data + token * stride);
  }
  float* get_words(Index token) const { return data + token * stride + 2 * layout.num_blocks; }
  QuantizedRows skip_tokens(Index count) const { return {data + count * stride, stride, layout}; }
};

// The microkernel: multiplies the NumTiles `tiles` of the weight by NumTokens rows of x. The
// columns of `out` begin with those of `first_tile`.
template <class Format, int NumTokens, int NumTiles>
__attribute__((noinline)) void multiply_tiles(const typename Format::Problem& p,
                                              const QuantizedRows& x, const Index* tiles,
                                              Index first_tile, float* out) {
  constexpr int kNumVecs = NumTiles * kTileVecs;
  constexpr Index kPrefetchBytes = 256 * Format::kWordInputs;  // Measured.
  const auto [num_blocks, block_words, group_blocks] = x.layout;
  const Index num_groups = num_blocks / group_blocks;
  const std::uint32_t* weights[NumTiles];
  for (int tile = 0; tile < NumTiles; ++tile) {
    weights[tile] = static_cast<const std::uint32_t*>(p.weight) +
                    tiles[tile] * num_blocks * block_words * kTileOutputs;
  }
  const float* inputs = x.get_words(0);
  const Index stride = x.stride;
  Vec sums[NumTokens][kNumVecs] = {};
  for (Index block = 0, group = 0, word = 0; block < num_blocks; ++block) {
    VecU32 acc[NumTokens][kNumVecs] = {};
    for (const Index end = word + block_words; word < end; ++word) {
      SPLICE_UNROLL
      for (int tile = 0; tile < NumTiles; ++tile) {
        prefetch(weights[tile] + word * kTileOutputs, kPrefetchBytes);
      }
      SPLICE_UNROLL
      for (int part = 0; part < Format::kParts; ++part) {
        // A large tile has no registers to keep the packed words in, so it loads them again. The
        // operand stops GCC from giving each token and part an address register of its own.
        if (NumTokens * kNumVecs > 4) asm("" : "+r"(inputs)::"memory");
        VecU32 w[kNumVecs];
        SPLICE_UNROLL
        for (int v = 0; v < kNumVecs; ++v) {
          const Index offset = word * kTileOutputs + v % kTileVecs * kLanes;
          w[v] = Format::extract_part(load_as<VecU32>(weights[v / kTileVecs] + offset), part);
        }
        SPLICE_UNROLL
        for (int token = 0; token < NumTokens; ++token) {
          const VecU32 input = VecU32{} + load_as<std::uint32_t>(inputs + token * stride);
          SPLICE_UNROLL
          for (int v = 0; v < kNumVecs; ++v) {
            acc[token][v] = Format::add_products(acc[token][v], w[v], input);
          }
        }
        ++inputs;
      }
    }
    if (block == (group + 1) * group_blocks) ++group;
    SPLICE_UNROLL
    for (int v = 0; v < kNumVecs; ++v) {
      const Index index =
          (tiles[v / kTileVecs] * num_groups + group) * kTileOutputs + v % kTileVecs * kLanes;
      SPLICE_UNROLL
      for (int token = 0; token < NumTokens; ++token) {
        sums[token][v] += Format::dequantize(p, index, acc[token][v], x.get_blocks(token)[block]);
      }
    }
  }
  for (int token = 0; token < NumTokens; ++token) {
    for (int v = 0; v < kNumVecs; ++v) {
      const Index column = (tiles[v / kTileVecs] - first_tile) * kTileOutputs;
      store(out + token * kQuantizedBlockOutputs + column + v % kTileVecs * kLanes, sums[token][v]);
    }
  }
}

// Calls the microkernel for `num_tokens`, which is at most MaxTokens.
template <class Format, int MaxTokens = kMaxGroupTokens, class... Arguments>
SPLICE_INLINE void multiply_group(Index num_tokens, const Arguments&... arguments) {
  if constexpr (MaxTokens > 1) {
    if (num_tokens < MaxTokens) {
      return multiply_group<Format, MaxTokens - 1>(num_tokens, arguments...);
    }
  }
  multiply_tiles<Format, MaxTokens, get_tile_count<Format>(MaxTokens)>(arguments...);
}

// Multiplies tiles [first_tile, first_tile + num_tiles) of the weight by m rows of x.
template <class Format>
void multiply_block(const typename Format::Problem& p, const QuantizedRows& x, Index m,
                    Index first_tile, Index num_tiles, float* out) {
  // The sizes of the groups differ by at most one token, and have the same get_tile_count.
  const Index num_groups = ceil_div(m, kMaxGroupTokens);
  const int tile_count = get_tile_count<Format>(m / num_groups);
  // As in linear_dot.h, the tiles of one call are far apart, so that each is a sequential stream.
  const Index spacing = ceil_div(num_tiles, tile_count);
  for (Index step = 0; step < spacing; ++step) {
    Index tiles[kMaxTiles];
    for (int i = 0; i < tile_count; ++i) {
      tiles[i] = first_tile + std::min(step + i * spacing, num_tiles - 1);
    }
    for (Index group = 0, token = 0; group < num_groups; ++group) {
      const Index count = (m - token) / (num_groups - group);
      multiply_group<Format>(count, p, x.skip_tokens(token), +tiles, first_tile,
                             out + token * kQuantizedBlockOutputs);
      token += count;
    }
  }
}

// Normalises and quantises tokens [first, first + m) into `x`.
template <class T, class Format>
void quantize_rows(const typename Format::Problem& p, Index first, Index m, const QuantizedRows& x,
                   int num_threads) {
  const Index weight_k = x.layout.num_blocks * x.layout.block_words * Format::kWordInputs;
  num_threads = limit_threads(8 * m * weight_k, num_threads);
  for_each_range(num_threads, m, p.k + weight_k + kLanes, [&](Index token, Index end, float* row) {
    for (; token < end; ++token) {
      load_row(get_row<T>(p.x, first + token), p.k, row);
      normalize<T>(p.norm, p.k, row);
      Format::quantize_row(p, row, x.get_words(token), x.get_blocks(token));
    }
  });
}

// Computes a quantised Linear, in parallel over blocks of m and n.
template <class T, class Format>
void quantized_linear(const typename Format::Problem& p, int num_threads) {
  num_threads = limit_threads((p.m + 1) * p.n * p.k, num_threads);
  const BlockLayout layout = Format::get_layout(p);
  // The extra vector is for the zeros that quantize_block writes after a row.
  const Index stride = layout.num_blocks * (2 + layout.block_words * Format::kParts) + kLanes;
  const QuantizedRows x{get_shared_scratch(std::min(p.m, kPackTokens) * stride), stride, layout};
  const Index num_tiles = p.n / kTileOutputs;
  for (Index base = 0; base < p.m; base += kPackTokens) {
    const Index m = std::min(kPackTokens, p.m - base);
    quantize_rows<T, Format>(p, base, m, x, num_threads);

    // Token blocks have equal sizes, because each thread gets the same number of tasks.
    const Index step = round_up(ceil_div(m, ceil_div(m, kQuantizedBlockTokens)), kMaxGroupTokens);
    const auto compute_tasks = [&](Index task, Index end, float* acc) {
      while (task < end) {
        const Index token = task / num_tiles * step, rows = std::min(step, m - token);
        const Index tile = task % num_tiles, first = tile * kTileOutputs;
        const Index block_tiles = std::min({kQuantizedBlockTiles, end - task, num_tiles - tile});
        const Index count = block_tiles * kTileOutputs;
        for (int half = 0; half <= p.gated; ++half) {
          multiply_block<Format>(p, x.skip_tokens(token), rows, half * num_tiles + tile,
                                 block_tiles, acc + half * kQuantizedBlockFloats);
        }
        for (Index i = 0; i < rows; ++i) {
          const float* row = acc + i * kQuantizedBlockOutputs;
          apply_epilogue<T>(p, base + token + i, first, count, row, row + kQuantizedBlockFloats);
        }
        task += block_tiles;
      }
    };
    const Index num_tasks = ceil_div(m, step) * num_tiles;
    for_each_range(num_threads, num_tasks, 2 * kQuantizedBlockFloats, compute_tasks);
  }
}

// Computes an Int4Linear.
template <class T>
void int4_linear(const Int4Linear& p, int num_threads) {
  quantized_linear<T, Int4Format<T>>(p, num_threads);
}

// Computes an Int8Linear.
template <class T>
void int8_linear(const Int8Linear& p, int num_threads) {
  if (p.is_symmetric) return quantized_linear<T, Int8ByteFormat>(p, num_threads);
  quantized_linear<T, Int8Format>(p, num_threads);
}
