// The operands of the quantised GEMMs, which multiply integers.
//
// A format quantises a row of x, in blocks that each have a scale, and splits a word of the weight
// into kParts vectors. Each part is multiplied by one broadcast word of the quantised row.
#pragma once

#include "vector_math.h"

// What converts the integer products of one block of a row to float32.
struct InputBlock {
  float scale;
  std::int32_t sum;  // Of the block's quantised values.
};

// The sizes of a quantised GEMM along k.
struct BlockLayout {
  Index num_blocks, block_words;  // The weight has num_blocks * block_words words for each output.
  Index group_blocks;             // The blocks that share a scale of the weight.
};

// Keeps the inverse of a scale finite for a row of zeros.
constexpr float kMinInputRange = 1e-30f;

// Returns the largest magnitude of `count` elements, or NaN if there is one.
inline float find_absmax(const float* row, Index count) {
  VecI32 largest = (VecI32)splat(kMinInputRange);
  for (Index i = 0; i < count; i += kLanes) {
    const VecI32 bits = (VecI32)load(row + i, count - i) & 0x7fffffff;
    largest = bits > largest ? bits : largest;
  }
  std::int32_t result = 0;
  for (int lane = 0; lane < kLanes; ++lane) result = std::max(result, largest[lane]);
  return load_as<float>(&result);
}

// Writes round(row / scale), clamped to [low, high], to `target`, and zeros up to a whole vector.
template <class Element>
InputBlock quantize_block(const float* row, Index count, float scale, float low, float high,
                          Element* target) {
  typedef Element Elements __attribute__((vector_size(kLanes * sizeof(Element))));
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const Vec rounder = splat(0x1.8p23f);
  VecU32 sums{};
  for (Index i = 0; i < count; i += kLanes) {
    const Vec x = maximum(load(row + i, count - i) / scale, splat(low));
    const VecU32 rounded = (VecU32)((x < high ? x : splat(high)) + rounder) - (VecU32)rounder;
    sums += rounded;
    store_as(target + i, __builtin_convertvector((VecI32)rounded, Elements));
  }
  std::uint32_t sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return {scale, static_cast<std::int32_t>(sum)};
}

// Reorders `count` values so that pair j of each 2 * NumParts has elements j and j + NumParts,
// which are at the same bit offset in the two halves of a word of the weight.
template <int NumParts>
void interleave_halves(std::int16_t* values, Index count) {
  for (Index i = 0; i < count; i += 2 * NumParts) {
    std::int16_t word[2 * NumParts];
    for (int j = 0; j < 2 * NumParts; ++j) word[j] = values[i + j / 2 + j % 2 * NumParts];
    std::memcpy(values + i, word, sizeof word);
  }
}

SPLICE_INLINE Vec to_float(VecU32 x) { return __builtin_convertvector((VecI32)x, Vec); }

// 4-bit weights. The input has 16 bits in blocks of at most 128, so it is rounded 128 times as
// finely as bfloat16 rounds the largest element of the block.
template <class T>
struct Int4Format {
  using Problem = Int4Linear;
  static constexpr int kParts = 4, kWordInputs = 8;

  static BlockLayout get_layout(const Problem& p) {
    const Index block_size = std::gcd(p.group_size, Index{128});
    return {p.weight_k / block_size, block_size / kWordInputs, p.group_size / block_size};
  }

  // `row` has the input, and after it space for weight_k more elements.
  static void quantize_row(const Problem& p, float* row, void* target, InputBlock* blocks) {
    if (p.input_order) {
      for (Index i = 0; i < p.weight_k; ++i) row[p.k + i] = row[p.input_order[i]];
      row += p.k;
    }
    std::int16_t* values = static_cast<std::int16_t*>(target);
    const Index size = get_layout(p).block_words * kWordInputs;
    for (Index i = 0; i < p.weight_k; i += size) {
      const float scale = find_absmax(row + i, size) / 32767;
      *blocks++ = quantize_block(row + i, size, scale, -32767, 32767, values + i);
    }
    interleave_halves<kParts>(values, p.weight_k);
  }

  static SPLICE_INLINE VecU32 extract_part(VecU32 words, int part) {
    const VecU16Pairs shifted = (VecU16Pairs)words >> (4 * part);
    return (VecU32)(part == kParts - 1 ? shifted : shifted & 15);
  }

  static SPLICE_INLINE VecU32 add_products(VecU32 acc, VecU32 weights, VecU32 inputs) {
    return add_pair_products(acc, weights, inputs);
  }

  // Returns a block's share of the outputs whose scales begin at `index`.
  static SPLICE_INLINE Vec dequantize(const Problem& p, Index index, VecU32 acc, InputBlock block) {
    const Vec zero =
        p.zero_points ? to_float((VecU32)widen_bytes(p.zero_points + index)) : splat(8);
    const Vec product = fma(zero, splat(-static_cast<float>(block.sum)), to_float(acc));
    return product * load(static_cast<const T*>(p.scales) + index) * block.scale;
  }
};

// 8-bit weights and inputs. The input has its zero point subtracted, so it takes 16 bits.
struct Int8Format {
  using Problem = Int8Linear;
  static constexpr int kParts = 2, kWordInputs = 4;

  static BlockLayout get_layout(const Problem& p) { return {1, ceil_div(p.k, kWordInputs), 1}; }

  // Writes the quantised `row`, minus its zero point, to `target`.
  template <class Element>
  static InputBlock quantize_values(const Problem& p, const float* row, Element* target) {
    const float absmax = find_absmax(row, p.k);
    float scale = absmax / 127, zero_point = 0;
    if (p.input_scale) {
      scale = *p.input_scale;
      if (p.input_zero_point) zero_point = static_cast<float>(*p.input_zero_point);
    } else if (!p.is_symmetric) {
      Vec negated_low{}, high = splat(kMinInputRange);
      for (Index i = 0; i < p.k; i += kLanes) {
        negated_low = maximum(negated_low, -load(row + i));
        high = maximum(high, load(row + i));
      }
      scale = (reduce_max(high) + reduce_max(negated_low)) / 255;
      zero_point = std::nearbyint(reduce_max(negated_low) / scale) - 128;
    }
    InputBlock block = quantize_block(row, p.k, scale, -128 - zero_point, 127 - zero_point, target);
    if (std::isnan(absmax)) block.scale = absmax;
    return block;
  }

  static void quantize_row(const Problem& p, float* row, void* target, InputBlock* blocks) {
    *blocks = quantize_values(p, row, static_cast<std::int16_t*>(target));
    interleave_halves<kParts>(static_cast<std::int16_t*>(target), p.k);
  }

  static SPLICE_INLINE VecU32 extract_part(VecU32 words, int part) {
    return (VecU32)((VecI16Pairs)((VecU16Pairs)words << (8 - 8 * part)) >> 8);
  }

  static SPLICE_INLINE VecU32 add_products(VecU32 acc, VecU32 weights, VecU32 inputs) {
    return add_pair_products(acc, weights, inputs);
  }

  static SPLICE_INLINE Vec dequantize(const Problem& p, Index index, VecU32 acc, InputBlock block) {
    return to_float(acc) * load(p.scales + index) * block.scale;
  }
};

#ifdef SPLICE_HAS_BYTE_DOT
// 8-bit weights and symmetric inputs, four to a lane. VNNI needs one operand to be unsigned, so 128
// is added to each weight. The sums may wrap, but the corrected result is exact.
struct Int8ByteFormat : Int8Format {
  static constexpr int kParts = 1;

  static void quantize_row(const Problem& p, float* row, void* target, InputBlock* blocks) {
    *blocks = quantize_values(p, row, static_cast<std::int8_t*>(target));
  }

  static SPLICE_INLINE VecU32 extract_part(VecU32 words, int) { return words ^ 0x80808080; }

  static SPLICE_INLINE VecU32 add_products(VecU32 acc, VecU32 weights, VecU32 inputs) {
    return add_byte_products(acc, weights, inputs);
  }

  static SPLICE_INLINE Vec dequantize(const Problem& p, Index index, VecU32 acc, InputBlock block) {
    const std::uint32_t offset = 128 * static_cast<std::uint32_t>(block.sum);
    return Int8Format::dequantize(p, index, acc - offset, block);
  }
};
#else
using Int8ByteFormat = Int8Format;
#endif
