// Conversion of a quantised weight to the model's dtype, for a GEMM of another library.
#pragma once

#include "quantized_formats.h"

// Writes the weight of `p` to p.out, as [inputs, p.n]. It reads no other operand.
template <class T, class Format>
void dequantize_weight(const typename Format::Problem& p, int num_threads) {
  const BlockLayout layout = Format::get_layout(p);
  const Index num_words = layout.num_blocks * layout.block_words;
  const Index group_words = layout.group_blocks * layout.block_words;
  const Index num_groups = num_words / group_words;
  for_each_range(num_threads, num_words, 0, [&](Index word, Index end, float*) {
    for (; word < end; ++word) {
      const Index group = word / group_words;
      T* out = static_cast<T*>(p.out) + word * Format::kWordInputs * p.n;
      for (Index column = 0; column < p.n; column += kLanes) {
        const Index tile = column / kTileOutputs, lane = column % kTileOutputs;
        const auto* source =
            static_cast<const std::uint32_t*>(p.weight) + (tile * num_words + word) * kTileOutputs;
        prefetch(source, 2 * kLineBytes);
        const VecU32 words = load_as<VecU32>(source + lane);
        const Index index = (tile * num_groups + group) * kTileOutputs + lane;
        Vec values[Format::kWordInputs];
        SPLICE_UNROLL
        for (int i = 0; i < Format::kWordInputs; ++i) {
          const VecU32 pairs = Format::extract_part(words, i % Format::kParts);
          const VecI32 integers = (VecI32)(i < Format::kParts ? pairs << 16 : pairs) >> 16;
          // The product with one input of 1.
          values[i] = Format::dequantize(p, index, (VecU32)integers, {1.0f, 1});
        }
        SPLICE_UNROLL
        for (int i = 0; i < Format::kWordInputs; ++i) store(out + i * p.n + column, values[i]);
      }
    }
  });
}
