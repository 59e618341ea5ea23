// The kernels for any little-endian CPU, in the compiler's generic 128-bit vectors.
#include "prelude.h"

namespace splice {
namespace {

constexpr int kLanes = 4;
#include "kernels/vector_types.h"

SPLICE_INLINE Vec splat(float x) { return x - Vec{}; }
SPLICE_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
SPLICE_INLINE VecU32 widen(VecU16 x) { return __builtin_convertvector(x, VecU32); }
SPLICE_INLINE VecI32 widen_bytes(const std::uint8_t* x) { return VecI32{x[0], x[1], x[2], x[3]}; }

// Adds to each lane of `acc` the products of its two signed 16-bit integers in `a` and in `b`.
SPLICE_INLINE VecU32 add_pair_products(VecU32 acc, VecU32 a, VecU32 b) {
  const VecI32 low = ((VecI32)(a << 16) >> 16) * ((VecI32)(b << 16) >> 16);
  return acc + (VecU32)low + (VecU32)(((VecI32)a >> 16) * ((VecI32)b >> 16));
}

// The difference between float32's and float16's exponent biases, in float32's exponent field.
constexpr std::uint32_t kRebias = (127 - 15) << 23;

// Converts float16 to float32 with integer arithmetic.
SPLICE_INLINE Vec from_half(VecU16 x) {
  const VecU32 bits = widen(x);
  const VecI32 magnitude = (VecI32)(bits & 0x7fff);
  const VecU32 normal = ((VecU32)magnitude << 13) + kRebias;
  const VecU32 subnormal = (VecU32)(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
  VecU32 result = magnitude < 0x0400 ? subnormal : normal;
  result = magnitude >= 0x7c00 ? normal + kRebias : result;
  return (Vec)(result | (bits & 0x8000) << 16);
}

// Converts float32 to float16, rounding to nearest even.
SPLICE_INLINE VecU16 to_half(Vec x) {
  const VecU32 bits = (VecU32)x & 0x7fffffff;
  const Vec magnitude = (Vec)bits;
  const VecU32 normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
  // Floats near 0.5 are spaced like float16's subnormals, so the addition does the rounding.
  const VecU32 subnormal = (VecU32)(magnitude + 0.5f) - (VecU32)splat(0.5f);
  VecU32 result = magnitude < 0x1p-14f ? subnormal : normal;
  result = magnitude >= 65520.0f ? VecU32{} + 0x7c00 : result;
  result = x != x ? VecU32{} + 0x7e00 : result;
  return __builtin_convertvector(result | ((VecU32)x >> 16 & 0x8000), VecU16);
}

#include "kernels/all.h"

}  // namespace
}  // namespace splice

const splice::Kernels* splice::get_portable_kernels() { return kKernels; }
