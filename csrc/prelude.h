// The includes and macros that kernels/ needs. An isa_*.cpp includes this before it switches the
// target instruction set: the linker keeps one copy of each shared inline function, and that copy
// must run on any CPU.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <vector>

#include "attention_plan.h"
#include "problems.h"
#include "runtime.h"

#define SPLICE_INLINE inline __attribute__((always_inline))
// Accumulators stay in registers only if the loops over them are unrolled.
#define SPLICE_UNROLL _Pragma("GCC unroll 16")

#define SPLICE_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define SPLICE_BEGIN_TARGET(features) \
  SPLICE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define SPLICE_END_TARGET SPLICE_PRAGMA(clang attribute pop)
#else
#define SPLICE_BEGIN_TARGET(features) \
  SPLICE_PRAGMA(GCC push_options) SPLICE_PRAGMA(GCC target(features))
#define SPLICE_END_TARGET SPLICE_PRAGMA(GCC pop_options)
#endif
