// The kernel table of an instruction set that differs from another only in its quantised GEMMs.
#pragma once

#include "quantized_linear.h"

// Returns the table `base`, with the including file's quantised GEMMs.
inline std::array<Kernels, 3> replace_quantized_kernels(const Kernels* base) {
  const auto replace = [](Kernels kernels, auto element) {
    kernels.int4_linear = int4_linear<decltype(element)>;
    kernels.int8_linear = int8_linear<decltype(element)>;
    return kernels;
  };
  return {replace(base[0], float{}), replace(base[1], BFloat16{}), replace(base[2], Float16{})};
}
